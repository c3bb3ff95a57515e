"""What a release records of its base: a few values from every kind of weight in every layer.

They travel as one file of the release, which is the same at every step and so costs a delta
nothing. The manifest repeats a few of them, for a check before anything is fetched.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from epaup.formats.base_model import Matrix, SavedModel
from epaup.formats.base_weights import IN_A_LAYER, live_weights, plain_name, saved_weights
from epaup.formats.messages import parse
from epaup.formats.model_names import WeightNames, portable_name
from epaup.formats.saved_names import as_saved
from epaup.limits import LIMITS, check_limit
from epaup_proto.v1.release_pb2 import Base, Fingerprint, WeightSample

FINGERPRINT_FILE = "base_model.fingerprint"
WINDOW = 256
"""The first columns of a row, among which values are chosen."""

_SMALLEST, _LARGEST = 6, 2
_MOST_EXPERTS, _MOST_SAMPLES = 8, 8192
_EXPERT = re.compile(r"(.*\.(?:local_)?experts\.(?:expert_)?)(\d+)\.")

T = TypeVar("T")


@dataclass(frozen=True)
class BaseIdentity:
    base: Base
    """For the manifest."""
    files: Mapping[str, bytes]
    """For the release: the fingerprint, or nothing if no weights were at hand."""


def identify_saved(name: str, fingerprint: bytes = b"") -> BaseIdentity:
    """A base by its folder or Hub id. Nothing is downloaded.

    `fingerprint` is the file of a release that is being published again. It is kept, since it
    says what the adapter was trained on.
    """
    if fingerprint:
        return _identity(name, read_fingerprint(fingerprint))
    saved = SavedModel.visible(name)
    return _identify_saved(name, saved) if saved else _identity(name, [])


def identify_live(
    model: Any,
    name: str,
    adapter_keys: Iterable[str] = (),
    gathered: Mapping[str, Matrix] | None = None,
) -> BaseIdentity:
    """The base inside a model, as it is in memory. With sharded weights, call it on rank 0.

    `adapter_keys` are the tensors that ship: a weight among them is the adapter's, not the base's.
    `gathered` are those that FSDP1 or ZeRO-3 has spread over the ranks, by their plain names.
    What else cannot be read, such as a 4-bit weight, is taken from the files of `name`.
    """
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    saved = SavedModel.visible(name)
    weights = live_weights(model, saved) | dict(gathered or {})
    shipped = {plain_name(key).removeprefix("base_model.model.") for key in adapter_keys}
    for first, *others in _names_of_each_weight(model):
        # Files hold a tied weight once, and an adapter that brings it replaces all of its uses.
        if shipped.intersection(others):
            shipped.add(first)
        for other in others:
            weights.pop(other, None)
    replaced = as_saved(model, {own: weights[own] for own in shipped & weights.keys()})
    weights = as_saved(model, weights)
    if saved:
        weights = _completed(weights, saved)
    names = WeightNames(weights)
    for own in (*shipped, *replaced):
        weights.pop(names.find(own) or "", None)
    return _identity(name, _sample_all(weights))


def read_fingerprint(content: bytes) -> Sequence[WeightSample]:
    check_limit(f"bytes in {FINGERPRINT_FILE}", len(content), LIMITS.config_bytes)
    samples = parse(Fingerprint, content).samples
    check_limit(f"samples in {FINGERPRINT_FILE}", len(samples), _MOST_SAMPLES)
    return samples


@functools.lru_cache(maxsize=4)  # Each step of a training run has the same base.
def _identify_saved(name: str, saved: SavedModel) -> BaseIdentity:
    return _identity(name, _sample_all(saved_weights(saved)))


def _names_of_each_weight(model: Any) -> Iterable[list[str]]:
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if plain_name(name) not in names[id(weight)]:
            names[id(weight)].append(plain_name(name))
    return names.values()


def _completed(live: dict[str, Matrix], saved: SavedModel) -> dict[str, Matrix]:
    """The live weights, under their names in the files, and the files' own for the rest."""
    weights = saved_weights(saved)
    for name, matrix in live.items():
        stored = saved.tensor(name)
        if stored:
            weights[stored.entry.name] = matrix
        elif "pooler" not in name.split("."):  # One that the files lack was made at random.
            weights[name] = matrix
    return weights


def _identity(name: str, samples: Sequence[WeightSample]) -> BaseIdentity:
    # Those outside the layers survive every kind of quantisation.
    inner = [sample for sample in samples if IN_A_LAYER.search(sample.tensor)]
    outer = [sample for sample in samples if not IN_A_LAYER.search(sample.tensor)]
    base = Base(name=portable_name(name), samples=[*_spread(outer, 2), *_spread(inner, 2)])
    if not samples:
        return BaseIdentity(base, {})
    content = Fingerprint(samples=samples).SerializeToString(deterministic=True)
    return BaseIdentity(base, {FINGERPRINT_FILE: content})


def _sample_all(weights: Mapping[str, Matrix]) -> list[WeightSample]:
    names = _spread(_with_few_experts(weights), _MOST_SAMPLES)
    samples = [_sample(name, weights[name]) for name in names]
    return [sample for sample in samples if sample.values]


def _with_few_experts(names: Iterable[str]) -> list[str]:
    """Every name outside the experts, and those of a few experts in each layer, sorted."""
    kept = []
    layers: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        match = _EXPERT.match(name)
        if match:
            layers[match[1]][int(match[2])].append(name)
        else:
            kept.append(name)
    for experts in layers.values():
        for number in _spread(sorted(experts), _MOST_EXPERTS):
            kept += experts[number]
    return sorted(kept)


def _sample(name: str, matrix: Matrix) -> WeightSample:
    """Values near zero are rounded finely, so they show a small update. Large ones show a scale."""
    rows, columns = matrix.shape
    row = rows // 3
    values = matrix.rows(row, row + 1)[0, :WINDOW]
    by_size = np.argsort(np.abs(values), kind="stable")
    by_size = by_size[np.abs(values[by_size]) <= np.finfo(np.float16).max]
    positions = np.union1d(by_size[:_SMALLEST], by_size[-_LARGEST:])
    return WeightSample(
        tensor=name,
        row=row,
        columns=columns,
        values=values[positions].tolist(),
        positions=positions.tolist(),
    )


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most so many, evenly spaced from the first to the last."""
    if len(items) <= most:
        return items
    return [items[n * (len(items) - 1) // (most - 1)] for n in range(most)]
