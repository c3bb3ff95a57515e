"""What a release records of its base: a few values of each weight, its config and its revision.

They travel as one file of the release, which is the same at every step and so costs a delta
nothing. The manifest repeats a few of them, for a check before anything is fetched.
"""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from epaup.base.config import Settings, effective_config
from epaup.base.view import BaseView, describe_visible
from epaup.errors import InputError
from epaup.formats.base_model import Matrix, within_rounding
from epaup.formats.model_names import IN_A_LAYER, portable_name, split_revision
from epaup.formats.release import parse
from epaup.limits import LIMITS, check_limit
from epaup_proto.v1.release_pb2 import Base, Fingerprint, WeightSample

FINGERPRINT_FILE = "base_model.fingerprint"
WINDOW = 256
"""The first columns of a row, among which values are chosen."""

_SMALLEST, _LARGEST = 6, 2
_MOST_EXPERTS, _MOST_SAMPLES = 8, 8192
# Of a row's typical value. Merging an adapter and unmerging it again leaves less than this.
_NOISE = 2**-13
_EXPERT = re.compile(r"(.*\.(?:local_)?experts\.(?:expert_)?)(\d+)\.")

T = TypeVar("T")


@dataclass(frozen=True)
class BaseIdentity:
    base: Base
    """For the manifest."""
    files: Mapping[str, bytes]
    """For the release: the fingerprint, or nothing if only a name was at hand."""


@dataclass(frozen=True)
class TrainedOn:
    """A release's base, as a receiver reads it."""

    manifest_base: bytes
    fingerprint: bytes | None
    """None until the release has been fetched."""

    @staticmethod
    def of(base: Base, folder: Path | None = None) -> TrainedOn:
        content = None
        if folder:
            path = folder / FINGERPRINT_FILE
            size = path.stat().st_size if path.is_file() else 0
            check_limit(f"bytes in {FINGERPRINT_FILE}", size, LIMITS.config_bytes)
            content = path.read_bytes() if size else b""
        return TrainedOn(base.SerializeToString(), content)

    @property
    def settings(self) -> Settings:
        text = read_fingerprint(self.fingerprint or b"").config
        try:
            return msgspec.json.decode(text or "{}", type=Settings)
        except msgspec.DecodeError as error:
            message = f"the config in {FINGERPRINT_FILE} cannot be read: {error}"
            raise InputError(message, "publish the adapter again without that file") from None


def identify_saved(name: str, fingerprint: bytes = b"") -> BaseIdentity:
    """A base by its folder or Hub id. Nothing is downloaded.

    `fingerprint` is the file of a release that is being published again. It is kept, since it
    says what the adapter was trained on.
    """
    if fingerprint:
        return _identity(name, read_fingerprint(fingerprint))
    return _identify_visible(describe_visible(name))


def identify(base: BaseView, rest: Mapping[str, Matrix]) -> BaseIdentity:
    """`rest` are weights from files for those that `base` lacks."""
    name = base.names[0]
    samples = _sample_all(base.weights)
    as_in_files = {} if base.files else compare(describe_visible(name), samples)
    changed = next((weight for weight, is_same in as_in_files.items() if not is_same), "")
    if not changed:  # Or else the files are of another model, or of another revision.
        samples = sorted([*samples, *_sample_all(rest)], key=lambda sample: sample.tensor)
    settings = effective_config(base.config)
    fingerprint = Fingerprint(
        samples=_spread(samples, _MOST_SAMPLES),
        config=json.dumps(settings, sort_keys=True, separators=(",", ":")) if settings else "",
        revision=split_revision(name)[1] or "",
        rescaled_by=base.rescaled_by,
        changed=changed,
    )
    return _identity(name, fingerprint)


def read_fingerprint(content: bytes) -> Fingerprint:
    check_limit(f"bytes in {FINGERPRINT_FILE}", len(content), LIMITS.config_bytes)
    fingerprint = parse(Fingerprint, content)
    check_limit(f"samples in {FINGERPRINT_FILE}", len(fingerprint.samples), _MOST_SAMPLES)
    return fingerprint


def sampled_rows(weights: Mapping[str, Matrix]) -> dict[str, int]:
    """The weights that a fingerprint samples, each with the one row that it reads."""
    names = _spread(_with_few_experts(weights), _MOST_SAMPLES)
    return {name: weights[name].shape[0] // 3 for name in names}


def compare(base: BaseView, samples: Iterable[WeightSample]) -> dict[str, bool]:
    """For each of the base's weights that was sampled, whether it has those values."""
    agrees: dict[str, bool] = {}
    for sample in samples:
        name = base.weight_names.find(sample.tensor)
        if name:  # A draft head's layers can have the names of the model's own, so one is enough.
            agrees[name] = agrees.get(name, False) or _agrees(sample, base.weights[name])
    return agrees


@functools.lru_cache(maxsize=4)  # Each step of a training run has the same base.
def _identify_visible(base: BaseView) -> BaseIdentity:
    return identify(base, {})


def _identity(name: str, fingerprint: Fingerprint) -> BaseIdentity:
    # Those outside the layers survive every kind of quantisation.
    inner = [sample for sample in fingerprint.samples if IN_A_LAYER.search(sample.tensor)]
    outer = [sample for sample in fingerprint.samples if not IN_A_LAYER.search(sample.tensor)]
    if fingerprint.rescaled_by:
        inner = []
    base = Base(name=portable_name(name), samples=[*_spread(outer, 2), *_spread(inner, 2)])
    content = fingerprint.SerializeToString(deterministic=True)
    return BaseIdentity(base, {FINGERPRINT_FILE: content} if content else {})


def _sample_all(weights: Mapping[str, Matrix]) -> list[WeightSample]:
    samples = [_sample(name, weights[name], row) for name, row in sampled_rows(weights).items()]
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


def _sample(name: str, matrix: Matrix, row: int) -> WeightSample:
    """Values near zero are rounded finely, so they show a small update. Large ones show a scale."""
    values = matrix.rows(row, row + 1)[0, :WINDOW]
    by_size = np.argsort(np.abs(values), kind="stable")
    by_size = by_size[np.abs(values[by_size]) <= np.finfo(np.float16).max]
    positions = np.union1d(by_size[:_SMALLEST], by_size[-_LARGEST:])
    return WeightSample(
        tensor=name,
        row=row,
        columns=matrix.shape[1],
        values=values[positions].tolist(),
        positions=positions.tolist(),
    )


def _agrees(sample: WeightSample, matrix: Matrix) -> bool:
    rows, columns = matrix.shape
    positions = list(sample.positions or range(len(sample.values)))
    fits = columns == sample.columns and sample.row < rows
    if not fits or len(positions) != len(sample.values) or max(positions, default=0) >= columns:
        return False
    row = matrix.rows(sample.row, sample.row + 1)[0]
    typical = float(np.median(np.abs(row[:WINDOW])))
    return within_rounding(row[positions], sample.values, _NOISE * typical)


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most so many, evenly spaced from the first to the last."""
    if len(items) <= most:
        return items
    return [items[n * (len(items) - 1) // (most - 1)] for n in range(most)]
