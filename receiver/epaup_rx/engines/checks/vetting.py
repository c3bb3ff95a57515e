"""What is checked before an external engine sees a release, since none of them checks it.

The base and the values are checked for every release. What follows from the config and the
header is checked once, and remembered for the steps that come after.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from epaup import lora
from epaup.base.fingerprint import TrainedOn
from epaup.base.fit import check_same_base, fit
from epaup.base.view import EMBEDDING, HEAD, BaseView
from epaup.errors import InputError, RefusedError
from epaup.formats.base_model import Matrix, within_rounding
from epaup.formats.dtypes import first_non_finite
from epaup.formats.safetensors import read_layout, read_tensors
from epaup.limits import LIMITS, check_limit
from epaup.lora import CONFIG, WEIGHTS, Module
from epaup.lora.compatibility import BASE_COPY
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.checks.structure import (
    Contents,
    EngineNeeds,
    Structure,
    check_structure,
    read_contents,
)
from epaup_rx.engines.checks.values import Values, summarise
from epaup_rx.engines.convert.low_rank import LowRank, Updates
from epaup_rx.engines.protocol import StoredRelease

_BLOCK_ROWS = 1024
_REMEMBERED = 8


@dataclass(frozen=True)
class Vetted:
    """A release that fits the base, and that the engine can run exactly."""

    release: StoredRelease
    structure: Structure
    values: Values

    def updates(self) -> Updates:
        """Mapped anew for each caller, so that a loaded release holds no descriptor."""
        tensors = read_tensors(self.release.path / WEIGHTS)
        updates = {}
        for module in self.structure.modules:
            a, b = tensors[module.a], tensors[module.b]
            is_embedding = module.kind == "embedding"
            updates[module.name] = LowRank(a, b, module.scale, module.experts, is_embedding)
        like = updates[self.structure.modules[0].name]
        for name, (outputs, inputs) in self.structure.zeros.items():
            updates[name] = like.zeros(outputs, inputs)
        return updates

    def trained(self, kinds: Iterable[str]) -> list[str]:
        """Those of these kinds of module in which the adapter changes something."""
        kinds = list(kinds)
        if not kinds:
            return []
        tensors = read_tensors(self.release.path / WEIGHTS)
        modules = self.structure.kinds
        return [kind for kind in kinds if any(_is_trained(m, tensors) for m in modules[kind])]


class Vetter:
    """Checks releases for one engine and one base. Any thread may call it."""

    def __init__(self, engine: EngineNeeds, base: BaseView, allow_base_mismatch: bool) -> None:
        self._engine = engine.kind
        self._base = base
        self._checks_base = not allow_base_mismatch
        self._contents = lru_cache(_REMEMBERED)(read_contents)
        self._structure = lru_cache(_REMEMBERED)(partial(check_structure, engine, base))
        self._true_copies: set[tuple[str, bytes]] = set()

    def check_base(self, base: Base) -> None:
        if self._checks_base:
            fit(self._base, None, TrainedOn.of(base))

    def vet(self, release: StoredRelease) -> Vetted:
        """Raises RefusedError for a release that is for another model, or cannot run exactly."""
        try:
            return self._vet(release)
        except InputError as error:
            raise RefusedError(error.message, error.hint) from None

    def _vet(self, release: StoredRelease) -> Vetted:
        config, weights = release.path / CONFIG, release.path / WEIGHTS
        if not (config.is_file() and weights.is_file()):
            raise self._cannot_run(release, [f"it has no {CONFIG} with an {WEIGHTS}"])
        if (release.path / "modules.json").exists():
            raise self._cannot_run(release, ["it has sentence-transformers modules of its own"])
        check_limit(f"bytes in {CONFIG}", config.stat().st_size, LIMITS.config_bytes)
        contents = self._contents(config.read_bytes(), read_layout(weights))
        if self._checks_base:
            check_same_base(self._base, contents.adapted, TrainedOn.of(release.base, release.path))
        tensors = {}
        if contents.in_towers or contents.base_copies:
            tensors = read_tensors(weights)
        structure = self._structure(contents, _untrained_towers(contents, tensors))
        if structure.verdict.outcome == "refuses":
            raise self._cannot_run(release, structure.verdict.reasons)
        values = summarise(weights, structure.spans)
        if not math.isfinite(values.peak):
            raise _not_finite(release)
        if self._checks_base:
            for key in contents.base_copies:
                self._check_copy(key, tensors[key])
        return Vetted(release, structure, values)

    def _cannot_run(self, release: StoredRelease, reasons: Sequence[str]) -> RefusedError:
        return RefusedError(
            f"{self._engine} cannot run {release.label}: {'; '.join(reasons)}",
            "serve it with `epaup-rx serve --model BASE`, or publish a plain LoRA",
        )

    def _check_copy(self, key: str, copy: NDArray[Any]) -> None:
        """PEFT would load the saved matrix over the base's. These engines keep their own."""
        name = key.removeprefix(lora.PREFIX).removesuffix(BASE_COPY)
        matrix = self._base.weight(name)
        if matrix is None and name.endswith(HEAD):
            matrix = self._base.weight(EMBEDDING)
        if matrix is None:
            return
        identity = (key, blake3(copy.reshape(-1).view(np.uint8).data).digest())
        if identity not in self._true_copies and not _is_same(matrix, copy):
            raise RefusedError(
                f"the adapter carries its own {name}, "
                f"which differs from that of {self._base.names[0]!r}",
                "serve it with `epaup-rx serve --model BASE`, or run the engine on the changed base",
            )
        self._true_copies.add(identity)


def _untrained_towers(contents: Contents, tensors: dict[str, NDArray[Any]]) -> frozenset[str]:
    """Targets such as q_proj also match a vision tower, which training on text leaves at zero."""
    untrained = [each for each in contents.in_towers if not _is_trained(each, tensors)]
    if len(untrained) == len(contents.adapted.modules):
        return frozenset()  # An engine cannot load an adapter with no modules.
    return frozenset(module.name for module in untrained)


def _is_trained(module: Module, tensors: dict[str, NDArray[Any]]) -> bool:
    return bool(tensors[module.b].any() and tensors[module.a].any())


def _not_finite(release: StoredRelease) -> RefusedError:
    tensors = read_tensors(release.path / WEIGHTS)
    key = next(key for key, values in tensors.items() if first_non_finite(values) is not None)
    return RefusedError(f"{release.label} has NaN or infinity in {key}", "train it again")


def _is_same(matrix: Matrix, copy: NDArray[Any]) -> bool:
    if matrix.shape != copy.shape:
        return False
    for start in range(0, len(copy), _BLOCK_ROWS):
        stop = start + _BLOCK_ROWS
        if not within_rounding(matrix.rows(start, stop), copy[start:stop].astype(np.float32)):
            return False
    return True
