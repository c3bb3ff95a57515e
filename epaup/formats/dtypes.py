"""The dtypes of a safetensors file, and reading their values as floats."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
"""What numpy and torch call each of the format's dtypes."""
WIDTHS = {code: {"16": 2, "32": 4, "64": 8}.get(code[-2:], 1) for code in NAMES}
CODES = {name: code for code, name in NAMES.items()}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """Made when first asked for: shipping bytes as they are needs no ml_dtypes."""

    def __getitem__(self, code: str) -> np.dtype[Any]:
        if code.startswith(("BF", "F8")):
            import ml_dtypes  # noqa: F401 (It teaches numpy the names.)
        return np.dtype(NAMES[code])

    def __iter__(self) -> Iterator[str]:
        return iter(NAMES)

    def __len__(self) -> int:
        return len(NAMES)


DTYPES = _Dtypes()
_EXPONENT_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}


def as_floats(raw: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        return from_bfloat16(raw)
    return raw.view(DTYPES[dtype]).astype(np.float32, copy=False)


def from_bfloat16(array: NDArray[Any], order: Literal["C", "K"] = "K") -> NDArray[np.float32]:
    """It is the top half of a float32. This is several times faster than ml_dtypes' cast."""
    bits = array.view(np.uint16).astype(np.uint32, order=order)
    return np.left_shift(bits, 16, out=bits).view(np.float32)


def first_non_finite(values: NDArray[Any]) -> int | None:
    """The flat index of the first NaN or infinity, if there is one."""
    code = CODES[values.dtype.name]
    if not values.size or not code.startswith(("F", "BF")):
        return None
    if mask := _EXPONENT_BITS.get(code):
        return _first_with_all_bits(values.view(f"<u{values.itemsize}"), mask)
    finite = np.isfinite(values)
    return None if finite.all() else int(finite.argmin())


def _first_with_all_bits(words: NDArray[Any], mask: int) -> int | None:
    # Many times faster than isfinite on 16-bit floats.
    masked = words & mask
    return int(masked.argmax()) if masked.max() == mask else None
