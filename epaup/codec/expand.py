"""A tensor as coefficients of the base model's input embedding E, exact on every machine.

A `vocab` adapter's U is E A R: V x r values that follow from d x r coefficients A and the SVD's
r x r rotation R. The signed U is by definition what `expand` gives, so no bit of it may depend on
the order in which a BLAS adds. Each product is therefore taken between integers so small that
every partial sum is exact in float64.

The payload is little-endian: d, r and c as uint32, then A (d x r) and R (r x c) as float32.
"""

import hashlib
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from epaup.codec.entropy import Payload
from epaup.errors import CorruptError
from epaup.formats.base_model import Matrix
from epaup.limits import LIMITS
from epaup.system.parallel import in_order

Floats = NDArray[np.float32]
Integers = NDArray[np.float64]

_HEADER = struct.Struct("<3I")
_BLOCK_VALUES = 1 << 18  # A block and its float64 copy stay in the processor's cache.
_TILE_ROWS = 16
_TILE_PRODUCTS = 1 << 18  # OpenBLAS starts threads for a larger product.
_LOWEST_EXPONENT = -100  # Keeps the scale of a row of tiny values within float32.


class Embedding:
    """The V x d input embedding, read a block of rows at a time."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self._digest = ""

    @property
    def digest(self) -> str:
        """Names E by its shape and values, whatever dtype holds them."""
        if not self._digest:
            self._scan(lambda rows, block: None)
        return self._digest

    def times(self, coefficients: Floats) -> Floats:
        """E @ coefficients, (V, d) by (d, r)."""
        right = _FixedPoint(coefficients)
        product = np.empty((self.matrix.shape[0], coefficients.shape[1]), np.float32)

        def multiply(rows: slice, block: Floats) -> None:
            product[rows] = right.after(block)

        self._scan(multiply)
        return product

    def _scan(self, visit: Callable[[slice, Floats], None]) -> None:
        """Visit each run of rows, several at once. The pass gives the digest for almost nothing."""
        count, width = self.matrix.shape
        step = max(1, _BLOCK_VALUES // width)

        def read(start: int) -> memoryview:
            rows = slice(start, min(start + step, count))
            block = np.ascontiguousarray(self.matrix.rows(rows.start, rows.stop), "<f4")
            visit(rows, block)
            return block.data

        # The digest only chooses a route, and the file's own digest judges the result.
        # So a hash that is ten times as fast is enough for the values.
        values = xxhash.xxh3_128()
        in_order(read, range(0, count, step), values.update)
        shape = struct.pack("<2Q", count, width)
        self._digest = hashlib.sha256(shape + values.digest()).hexdigest()


@dataclass(frozen=True, eq=False)
class Expansion:
    """The float32 tensor (E @ coefficients) @ rotation, for the E of that digest."""

    embedding: str
    coefficients: Floats
    rotation: Floats


def exact_product(left: Floats, right: Floats) -> Floats:
    """left @ right, rounded in the same way by every machine."""
    return _FixedPoint(right).after(left)


def expand(embedding: Embedding, coefficients: Floats, rotation: Floats) -> Floats:
    return exact_product(embedding.times(coefficients), rotation)


def encode(expansion: Expansion) -> bytes:
    factors = (expansion.coefficients, expansion.rotation)
    header = _HEADER.pack(*expansion.coefficients.shape, expansion.rotation.shape[1])
    return header + b"".join(factor.astype("<f4").tobytes() for factor in factors)


def decode(payload: Payload, size: int, embedding: Embedding) -> NDArray[np.uint8]:
    """The `size` bytes of the tensor that `encode` described."""
    count, width = embedding.matrix.shape
    header = bytes(payload[: _HEADER.size]).ljust(_HEADER.size, b"\0")
    found, rank, columns = _HEADER.unpack(header)
    if (
        found != width
        or not 0 < columns <= rank
        or size != 4 * count * columns
        or 4 * count * rank > LIMITS.frame_bytes
        or len(payload) != _HEADER.size + 4 * rank * (width + columns)
    ):
        raise CorruptError(
            f"an expand frame of {len(payload):,} bytes does not give {size:,} bytes "
            f"from a {count:,} x {width:,} embedding",
            "publish the adapter again",
        )
    values = np.frombuffer(payload, "<f4", offset=_HEADER.size)
    if not np.isfinite(values).all():
        raise CorruptError("an expand frame holds NaN or infinity", "publish the adapter again")
    coefficients, rotation = np.split(values, [width * rank])
    tensor = expand(embedding, coefficients.reshape(width, rank), rotation.reshape(rank, columns))
    return tensor.astype("<f4", copy=False).reshape(-1).view(np.uint8)


class _FixedPoint:
    """The right side of a product, as integers and a power of two for each column."""

    def __init__(self, right: Floats) -> None:
        # A sum of n products of two such integers stays within float64's 53 bits.
        self._bits = min(24, (53 - (len(right) - 1).bit_length()) // 2)
        integers, steps = self._round(right.T)
        self._integers = np.ascontiguousarray(integers.T)
        self._steps = steps.T

    def after(self, left: Floats) -> Floats:
        """left @ right."""
        integers, steps = self._round(left)
        with np.errstate(over="ignore", invalid="ignore"):  # Whoever signs refuses the non-finite.
            product = _tiled_product(integers, self._integers)
            return (product * steps * self._steps).astype(np.float32)

    def _round(self, rows: Floats) -> tuple[Integers, NDArray[np.float64]]:
        """Each row as integers, and the step that they count."""
        largest = np.maximum(rows.max(1, keepdims=True), -rows.min(1, keepdims=True))
        shift = self._bits - np.maximum(np.frexp(largest)[1], _LOWEST_EXPONENT)
        scaled = rows * np.ldexp(np.float32(1), shift)
        return np.rint(scaled, out=scaled).astype(np.float64), np.ldexp(1.0, -shift)


def _tiled_product(left: Integers, right: Integers) -> Integers:
    """left @ right, (m, n) by (n, r), in tiles that a BLAS computes on the calling thread.

    On such thin products its own threads only wait for each other: 20 times slower on a busy
    machine. The sums are exact, so tiles change no bit.
    """
    inner, columns = right.shape
    depth = max(1, _TILE_PRODUCTS // (_TILE_ROWS * columns))
    tiled = len(left) - len(left) % _TILE_ROWS
    tiles = left[:tiled].reshape(-1, _TILE_ROWS, inner)
    # Adding to +0 settles the sign of a zero sum, which does depend on the BLAS.
    product = np.zeros((len(left), columns))
    for start in range(0, inner, depth):
        part = slice(start, start + depth)
        product[:tiled] += (tiles[:, :, part] @ right[part]).reshape(tiled, columns)
        product[tiled:] += left[tiled:, part] @ right[part]
    return product
