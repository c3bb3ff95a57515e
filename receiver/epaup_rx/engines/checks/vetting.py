"""What is checked before an external engine sees a release, since none of them checks it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup import lora
from epaup.codec.expand import Embedding
from epaup.errors import BaseMismatchError, InputError, RefusedError
from epaup.formats.base_model import Matrix, check_base, within_rounding
from epaup.formats.safetensors import read_layout, read_tensors
from epaup.lora import CONFIG, WEIGHTS, compatibility
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.protocol import StoredRelease

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

_RIGHT_BASE = "run the engine on the model that the adapter was trained on"
_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class ServedBase:
    """As much as this machine can learn about the model that an engine runs."""

    names: tuple[str, ...]
    """What the engine calls it, the most telling first."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By module: (outputs, inputs), or (tokens, width) for an embedding."""
    complete: bool = False
    """Whether a module that `shapes` lacks is known not to exist."""
    weights: Mapping[str, Matrix] = field(default_factory=dict)

    @cached_property
    def embedding(self) -> Embedding | None:
        matrix = self.weights.get(f"{EMBEDDING}.weight")
        return None if matrix is None else Embedding(matrix)


@dataclass(frozen=True)
class Vetted:
    """A LoRA that fits the base, and what the engine needs done to it."""

    folder: Path
    config: lora.Config
    modules: list[lora.Module]
    verdict: compatibility.Verdict

    def tensors(self) -> dict[str, NDArray[Any]]:
        """Mapped anew for each caller, so that a loaded release holds no descriptor."""
        return read_tensors(self.folder / WEIGHTS)


def vet(release: StoredRelease, engine: str, base: ServedBase, allow_mismatch: bool) -> Vetted:
    """Refuse a release that the engine cannot run exactly, or that is for another model."""
    try:
        config = lora.read_config(release.path / CONFIG)
        tensors = read_layout(release.path / WEIGHTS).tensors
        modules = lora.modules(config, tensors)
        verdict = compatibility.verdict(engine, config, tensors, modules)
    except InputError as error:
        raise RefusedError(error.message, error.hint) from None
    if verdict.outcome == "refuses":
        raise RefusedError(
            f"{engine} cannot run {release.label}: {'; '.join(verdict.reasons)}",
            "serve it with `epaup-rx serve --model BASE`, or publish a plain LoRA",
        )
    vetted = Vetted(release.path, config, modules, verdict)
    _check_shapes(vetted, base)
    values = vetted.tensors()
    if bad := next((key for key, value in values.items() if not np.isfinite(value).all()), None):
        raise RefusedError(f"{release.label} has NaN or infinity in {bad}", "train it again")
    if not allow_mismatch:
        check_identity(release.base, base)
        for key in lora.other_tensors(tensors):
            _check_copy(key, values[key], base)
    return vetted


def _check_shapes(adapter: Vetted, base: ServedBase) -> None:
    for module in adapter.modules:
        found = base.shapes.get(module.name)
        expected = (module.outputs, module.inputs)
        if module.kind == "embedding" or adapter.config.get("fan_in_fan_out"):
            # GPT-2 stores its layers transposed, but not its head.
            expected = expected if module.name == HEAD else expected[::-1]
        if found is None and base.complete:
            raise RefusedError(
                f"the adapter has a LoRA on {module.name}, which {base.names[0]!r} lacks",
                _RIGHT_BASE,
            )
        if found not in (None, expected):
            raise RefusedError(
                f"the adapter's {module.name} is {expected}, but {found} in {base.names[0]!r}",
                _RIGHT_BASE,
            )


def check_identity(expected: Base, base: ServedBase) -> None:
    refusals = []
    for name in base.names:
        try:
            return check_base(expected, name, base.weights)
        except RefusedError as refusal:
            refusals.append(refusal)
    raise BaseMismatchError(refusals[0].message, refusals[0].hint)


def _check_copy(key: str, copy: NDArray[Any], base: ServedBase) -> None:
    """PEFT would load the saved matrix over the base's; these engines keep their own."""
    name = key.removeprefix(lora.PREFIX).removesuffix(compatibility.BASE_COPY)
    tied = base.weights.get(f"{EMBEDDING}.weight") if name == HEAD else None
    matrix = base.weights.get(f"{name}.weight", tied)
    if matrix is None:
        return
    if matrix.shape != copy.shape or not all(
        within_rounding(
            matrix.rows(start, start + _BLOCK_ROWS),
            copy[start : start + _BLOCK_ROWS].astype(np.float32),
        )
        for start in range(0, len(copy), _BLOCK_ROWS)
    ):
        raise RefusedError(
            f"the adapter carries its own {name}, which differs from that of {base.names[0]!r}",
            "serve it with `epaup-rx serve --model BASE`, or run the engine on the changed base",
        )
