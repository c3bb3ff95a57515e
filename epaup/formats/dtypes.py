"""The dtypes of a safetensors file, and reading their values as floats."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

PACKED = "F4"
"""Two values share each byte. As in torch, an element is such a pair, and is not a number."""

NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    PACKED: "float4_e2m1fn_x2",
}
"""What torch calls each of the format's dtypes. numpy agrees, but has no name for PACKED."""
WIDTHS = {code: {"16": 2, "32": 4, "64": 8}.get(code[-2:], 1) for code in NAMES}
"""The bytes in one element."""
FLOATS = frozenset(code for code in NAMES if code.startswith(("F", "BF")) and code != PACKED)
"""The dtypes whose elements are real floating-point numbers."""

_OPAQUE_BYTE = np.dtype("V1")
CODES = {name: code for code, name in NAMES.items()} | {_OPAQUE_BYTE.name: PACKED}
"""The format's code for a dtype's name in numpy or torch."""

_EXPONENT_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """Made when first asked for: shipping bytes as they are needs no ml_dtypes."""

    def __getitem__(self, code: str) -> np.dtype[Any]:
        if code == PACKED:
            return _OPAQUE_BYTE
        if code.startswith(("BF", "F8")):
            import ml_dtypes  # noqa: F401 (It teaches numpy the names.)
        return np.dtype(NAMES[code])

    def __iter__(self) -> Iterator[str]:
        return iter(NAMES)

    def __len__(self) -> int:
        return len(NAMES)


DTYPES = _Dtypes()
"""numpy's dtype for each code."""


def widen(
    values: NDArray[Any], dtype: DTypeLike = np.float32, order: Literal["C", "K"] = "K"
) -> NDArray[Any]:
    """Floats as `dtype`. It is the array itself if that needs no change."""
    if values.dtype.type.__name__ == "bfloat16":  # By name, so that ml_dtypes need not load.
        values = from_bfloat16(values, order)
    return values.astype(dtype, order=order, copy=False)


def from_bfloat16(array: NDArray[Any], order: Literal["C", "K"] = "K") -> NDArray[np.float32]:
    """It is the top half of a float32. This is several times faster than ml_dtypes' cast."""
    bits = array.view(np.uint16).astype(np.uint32, order=order)
    return np.left_shift(bits, 16, out=bits).view(np.float32)


def first_non_finite(values: NDArray[Any]) -> int | None:
    """The flat index of the first NaN or infinity, if there is one."""
    return first_non_finite_in_bytes(values, CODES[values.dtype.name])


def first_non_finite_in_bytes(data: NDArray[Any], code: str) -> int | None:
    """The same for an array's bytes, read as the dtype `code`. bfloat16 needs no ml_dtypes."""
    if not data.size or not (code in FLOATS or code == "C64"):
        return None
    if code in _EXPONENT_BITS:
        return _first_with_all_bits(data.view(f"<u{WIDTHS[code]}"), _EXPONENT_BITS[code])
    finite = np.isfinite(data.view(DTYPES[code]))
    return None if finite.all() else int(finite.argmin())


def _first_with_all_bits(words: NDArray[Any], mask: int) -> int | None:
    """Many times faster than isfinite on 16-bit floats, and allocates nothing if all are finite."""
    # Read as unsigned, the negative values that are not finite are the largest. As signed, the
    # positive ones are.
    sign = 1 << (8 * words.itemsize - 1)
    if words.max() < sign | mask and words.view(f"<i{words.itemsize}").max() < mask:
        return None
    return int((words & mask).argmax())
