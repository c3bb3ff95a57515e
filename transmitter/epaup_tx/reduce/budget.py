"""What a user allows to be changed, and the bounds that the result must meet."""

import numbers
from dataclasses import dataclass

from epaup.errors import InputError
from epaup.limits import parse_size

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), "float32"),
}


@dataclass(frozen=True)
class Budget:
    """With nothing set, the adapter ships as it is."""

    project: int | None = None
    """Project each update onto this many of the embedding's leading directions."""
    rank: int | None = None
    """The highest rank of any layer."""
    max_error: float | None = None
    """The relative Frobenius error of all updates together, as they are finally stored."""
    max_size: int | str | None = None
    """Bytes on the wire for a receiver that holds nothing, as a number or as in "2MB"."""
    dtype: str | None = None
    """bfloat16, float16 or float32, for the factors A and B."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_size", self.max_bytes)
        counts = {"project": self.project, "rank": self.rank, "max-size": self.max_size}
        for flag, count in counts.items():
            if count is not None and not (isinstance(count, numbers.Integral) and int(count) > 0):
                raise InputError(f"--{flag} must be a positive whole number, not {count!r}")
        error = self.max_error
        if error is not None and not (isinstance(error, numbers.Real) and 0 <= float(error) < 1):
            raise InputError(
                f"--max-error must be at least 0 and under 1, not {error!r}",
                "it is a share of the update: 0.01 is 1%",
            )
        if self.dtype is not None:
            name = _DTYPES.get(str(self.dtype).lower().removeprefix("torch."))
            if name is None:
                raise InputError(
                    f"--dtype must be bfloat16, float16 or float32, not {self.dtype!r}"
                )
            object.__setattr__(self, "dtype", name)

    @property
    def max_bytes(self) -> int | None:
        if not isinstance(self.max_size, str):
            return self.max_size
        return parse_size("--max-size", self.max_size)

    @property
    def quantises(self) -> bool:
        return self.max_error is not None or self.max_size is not None


EXACT = Budget()
