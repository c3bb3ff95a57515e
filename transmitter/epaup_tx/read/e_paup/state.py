"""An E-PAUP adapter's trained coefficients and frozen bases, and the file that holds them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from epaup.codec.expand import Floats
from epaup.errors import InputError
from epaup.formats.safetensors import read_floats, read_layout
from epaup.limits import LIMITS, check_limit
from epaup.lora import WEIGHTS
from epaup.system.disk import write_file
from epaup_tx.read.e_paup.settings import FACTORS, Settings, checksum

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")

BASIS, EMBEDDING = "basis", "embedding"

_FORMAT = 1
_SAVE_AGAIN = "save the adapter again"


class Side(NamedTuple):
    """How one factor of a layer's update follows from its coefficients: names of frozen tensors."""

    basis: str = ""
    guard: str = ""


class Table(NamedTuple):
    """The base's input embedding: where it is, and enough to know it again after rounding."""

    module: str
    rows: int
    middle_row: Sequence[float]


@dataclass(frozen=True)
class State(Generic[T]):
    """It holds torch's tensors in training, and numpy's in publishing, which needs no torch."""

    settings: Settings
    base: str
    table: Table
    targets: Sequence[str]
    """As `target_modules` of a LoRA config."""
    transposed: bool
    """As `fan_in_fan_out`."""
    sides: Mapping[str, Side]
    """By "MODULE.left" and "MODULE.right", like the coefficients."""
    coefficients: Mapping[str, T]
    frozen: Mapping[str, T]

    @property
    def modules(self) -> list[str]:
        return [key.removesuffix(".left") for key in self.sides if key.endswith(".left")]

    def converted(self, convert: Callable[[T], U]) -> State[U]:
        coefficients = {key: convert(tensor) for key, tensor in self.coefficients.items()}
        frozen = {key: convert(tensor) for key, tensor in self.frozen.items()}
        fields: dict[str, Any] = {**vars(self), "coefficients": coefficients, "frozen": frozen}
        return State(**fields)


def guarded(factor: Any, guard: Any) -> Any:
    """(I − N Nᵀ) F, (n, r): a factor made blind to the guarded directions N."""
    return factor - guard @ (guard.T @ factor)


def write_state(folder: Path, state: State[Tensor]) -> None:
    """Write the factors, naming the LoRA file that they were saved beside."""
    import safetensors.torch

    described = {
        "format": _FORMAT,
        "settings": dataclasses.asdict(state.settings),
        "base": state.base,
        "table": state.table,
        "targets": state.targets,
        "transposed": state.transposed,
        "sides": state.sides,
    }
    beside = checksum(folder / WEIGHTS) if (folder / WEIGHTS).is_file() else ""
    guards = {key: tensor.bfloat16() for key, tensor in state.frozen.items() if key != BASIS}
    stored = {**state.frozen, **guards, **state.coefficients}
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in stored.items()}
    data = safetensors.torch.save(tensors, {"epaup": json.dumps(described), "beside": beside})
    write_file(folder / FACTORS, data, mode=0o644)


def read_state(folder: Path) -> State[Floats]:
    path = folder / FACTORS
    check_limit(f"bytes in {path}", path.stat().st_size, LIMITS.release_bytes)
    data = path.read_bytes()  # Not mapped: a trainer may write the folder again meanwhile.
    metadata = read_layout(data, str(path)).metadata
    try:
        described = json.loads(metadata["epaup"])
        if described["format"] != _FORMAT:
            raise InputError(f"{path} has format {described['format']!r}", "upgrade epaup")
        tensors = read_floats(data)
        sides = {key: Side(*side) for key, side in described["sides"].items()}
        module, rows, middle_row = described["table"]
        state = State(
            Settings(**described["settings"]),
            str(described["base"]),
            Table(str(module), int(rows), [float(value) for value in middle_row]),
            [str(target) for target in described["targets"]],
            bool(described["transposed"]),
            sides,
            {key: tensors.pop(key) for key in sides},
            tensors,
        )
        _check_shapes(state)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is not a whole E-PAUP adapter ({type(error).__name__}: {error})", _SAVE_AGAIN
        ) from None
    return state


def _check_shapes(state: State[Floats]) -> None:
    shapes = {key: tensor.shape for key, tensor in state.frozen.items()}
    shapes[EMBEDDING] = state.table.rows, len(state.table.middle_row)
    if not state.modules:
        raise ValueError("it adapts no layer")
    for key in (f"{module}.{side}" for module in state.modules for side in ("left", "right")):
        coefficients = state.coefficients[key]
        side = state.sides[key]
        if coefficients.shape[1:] != (state.settings.rank,) or not len(coefficients):
            raise ValueError(f"{key} has the shape {list(coefficients.shape)}")
        if EMBEDDING in side and (side.guard or key.endswith(".right")):
            raise ValueError(f"{key} cannot use the embedding")
        size = len(coefficients)
        if side.basis:
            size, taken = shapes[side.basis]
            if taken != len(coefficients):
                raise ValueError(f"{key} does not fit {side.basis}")
        if side.guard and (len(shapes[side.guard]) != 2 or shapes[side.guard][0] != size):
            raise ValueError(f"{key} does not fit {side.guard}")
