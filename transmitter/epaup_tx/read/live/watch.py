"""The base that a receiver needs, worked out anew from what the model holds at each step.

A trainer can write to a weight through `.data`, as PEFT does, which leaves no trace but in the
values. So each step copies the rows that the fingerprint samples, and is judged by them later.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from epaup import lora
from epaup.base.fingerprint import WINDOW, BaseIdentity, identify, sampled_rows
from epaup.base.loaded import describe_trained
from epaup.base.view import describe_visible
from epaup.codec.expand import Floats
from epaup.errors import InputError
from epaup.formats.model_names import plain_name
from epaup.formats.safetensors import read_layout, read_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS
from epaup_tx.linalg.rounding import sample_layers
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.layers import Layer
from epaup_tx.read.live.sharding import Weights
from epaup_tx.read.live.windows import EDGE_COLUMNS, Window, edge_rows, read_rows, share_rewritten

# Of what is taken out of a weight. It comes from an SVD, or from factors that were cast.
_UPDATE_ERROR = 2**-7


@dataclass
class History:
    """What earlier steps showed of one model's base. It outlasts their plans."""

    rows: dict[tuple[str, tuple[int, ...]], list[Floats]] = field(default_factory=dict)
    """By a weight's name and their shape: as they were first, and after the last real change."""
    largest_update: float = 0.0
    has_new_tokens: bool = False

    def note(self, key: str, rows: Floats) -> None:
        self.rows.setdefault((key, rows.shape), [])[1:] = [rows.copy()]


@dataclass(frozen=True)
class _Row:
    """A matrix of which only the sampled row is known."""

    shape: tuple[int, ...]
    values: Floats

    def rows(self, start: int, stop: int) -> Floats:
        return self.values


@dataclass(frozen=True)
class _Unread:
    """A live weight that only notes which row is asked of it. Files may split it into experts."""

    name: str
    shape: tuple[int, ...]
    asked: list[tuple[str, int]]

    def rows(self, start: int, stop: int) -> Floats:
        self.asked.append((self.name, start))
        return np.empty((0, 0), np.float32)


class _Spot(NamedTuple):
    """One row that the fingerprint samples."""

    key: str
    """The weight's name in files."""
    shape: tuple[int, ...]
    row_in_files: int
    row: int


class BaseWatch:
    """Made on rank 0. `identify` may be called by any thread, while training goes on."""

    def __init__(
        self, base: LiveBase, weights: Weights, shipped: Iterable[str], history: History
    ) -> None:
        self._history = history
        self._files = describe_visible(base.name).weights
        self._plain = {name: base.plain(name) for name in base.comparable()}
        self._dtypes = {name: base.described[name].dtype for name in self._plain}
        held = {name: weights.held(name, base.described[name]) for name in self._plain}
        asked: list[tuple[str, int]] = []
        unread = {
            self._plain[name]: _Unread(name, (part.rows, part.columns), asked)
            for name, part in held.items()
            if part.rows
        }
        own = [plain_name(key).removeprefix(PREFIX) for key in shipped]
        self._view, self._rest = describe_trained(base.model, base.name, unread, own)
        self._spots: dict[str, list[_Spot]] = defaultdict(list)
        for key, row_in_files in sampled_rows(self._view.weights).items():
            matrix = self._view.weights[key]
            matrix.rows(row_in_files, row_in_files + 1)
            name, row = asked.pop()
            self._spots[name].append(_Spot(key, matrix.shape, row_in_files, row))

        self.windows: list[Window] = []
        self._edges: set[Window] = set()
        vocabulary = base.vocabulary()
        self._is_vocabulary_adapted = any(".base_layer." in name for name in vocabulary)
        for name in sorted(self._spots, key=lambda name: str(self._dtypes[name])):
            part = held[name]
            rows = sorted({spot.row for spot in self._spots[name]})
            self.windows.append(Window(name, rows, min(WINDOW, part.width), part.columns))
            if name in vocabulary and part.rows > 1:
                rows = [row for edge in edge_rows(part.rows) for row in edge]
                self.windows.append(Window(name, rows, min(EDGE_COLUMNS, part.width), part.columns))
                self._edges.add(self.windows[-1])
        self._stored: dict[tuple[str, tuple[int, ...]], list[Floats]] = {}
        self._last: tuple[bytes, Mapping[str, Any], BaseIdentity] | None = None

    def identify(
        self,
        copied: list[Floats],
        config: Mapping[str, Any],
        layers: list[Layer],
        trained: Adapter,
        shipped: Adapter,
    ) -> BaseIdentity:
        """From the values in `windows`. `shipped` is what `trained` became, as a plain LoRA."""
        updates = _Updates(layers, trained, shipped)
        rows = {}
        for window, values in zip(self.windows, copied, strict=True):
            by_row = values.reshape(len(window.rows), -1)
            if window in self._edges:
                self._check_tokens(window, by_row)
                continue
            for spot in self._spots[window.name]:
                row = by_row[None, window.rows.index(spot.row)]
                if ".base_layer." in window.name:
                    row = self._unadapted(window.name, spot, row, updates)
                rows[spot.key] = _Row(spot.shape, row)
        content = b"".join(row.values.tobytes() for row in rows.values())
        last = self._last
        if last is None or last[0] != content or last[1] is not config:
            view = dataclasses.replace(self._view, config=config, weights=rows)
            last = self._last = content, config, identify(view, self._rest)
        return last[2]

    def _unadapted(self, name: str, spot: _Spot, held: Floats, updates: "_Updates") -> Floats:
        """A row without its update, and as it was if only rounding has moved it since."""
        row = updates.taken_out(self._plain[name], spot.row, held)
        history = self._history
        rounding = torch.finfo(self._dtypes[name]).eps
        error = 0 if row is held else _UPDATE_ERROR * _root_mean_square(row - held)
        span = range(spot.row_in_files, spot.row_in_files + 1)
        for known in self._known(spot.key, [span], row):
            if np.array_equal(known, row):
                return row
            history.largest_update = max(history.largest_update, updates.size)
            if _is_drift(row[0], known[0], history.largest_update, rounding, error):
                return known
        history.note(spot.key, row)
        return row

    def _check_tokens(self, window: Window, rows: Floats) -> None:
        """The fingerprint would miss a few rows. If most have changed, it has the last word."""
        key = self._spots[window.name][0].key
        for known in self._known(key, edge_rows(window.rows[-1] + 1), rows):
            share = share_rewritten(rows, known, self._is_vocabulary_adapted)
            if not share:
                return
            if share <= 0.5:
                self._history.has_new_tokens = True
                raise InputError(
                    f"some tokens' rows of the base's {key} were written since the last step, so "
                    "the embedding must be sent whole",
                    "publish again, and it will be; if the model is sharded, first unfreeze the "
                    "embedding on every rank",
                )
        self._history.note(key, rows)

    def _known(self, key: str, spans: list[range], like: Floats) -> list[Floats]:
        """What these rows are in the base's files, and what they have been in memory."""
        place = key, like.shape
        if place not in self._stored:
            matrix = self._files.get(key)
            fits = matrix and spans[-1].stop <= matrix.shape[0]
            self._stored[place] = (
                [read_rows(matrix, spans, like.shape[1])] if matrix and fits else []
            )
        known = [*self._stored[place], *self._history.rows.get(place, ())]
        return [each for each in known if each.shape == like.shape]


class _Updates:
    """Rows of scale · B A, from the adapter as it was trained and as it ships."""

    def __init__(self, layers: list[Layer], trained: Adapter, shipped: Adapter) -> None:
        self._trained, self._shipped = _Factors(trained), _Factors(shipped)
        is_residual = lora.rewrites_base(lora.read_config(trained.files[CONFIG]))
        self._layers = {
            f"{layer.name}.weight": layer for layer in layers if layer.is_merged or is_residual
        }

    @property
    def size(self) -> float:
        return self._trained.size

    def taken_out(self, name: str, row: int, values: Floats) -> Floats:
        """What the layer computes with, less what ships. That is the weight that a receiver needs."""
        layer = self._layers.get(name)
        if layer is None:
            return values
        if not layer.is_merged:
            values = values + self._trained.row(layer, row, values.size)
        return values - self._shipped.row(layer, row, values.size)


class _Factors:
    """An adapter's A and B. They are read only if they are needed."""

    def __init__(self, adapter: Adapter) -> None:
        self._files = adapter.files

    @functools.cached_property
    def size(self) -> float:
        """How large an update's values are, in the largest of a few layers. 0 if it is no LoRA."""
        modules = [module for module in self._modules.values() if np.isfinite(module.scale)]
        sizes = [0.0]
        for module in map(modules.__getitem__, sample_layers(len(modules))):
            a, b = self._matrices(module)
            b, a = b[:WINDOW, :: module.experts], a[: module.rank, :WINDOW]
            sizes.append(_root_mean_square(_product(b, a[: b.shape[1]], module.scale)))
        return max(size for size in sizes if np.isfinite(size))

    def row(self, layer: Layer, row: int, width: int) -> Floats:
        module = self._modules[layer.name]
        a, b = self._matrices(module)
        if layer.is_transposed or module.kind == "embedding":
            a, b = b.T, a.T
        return _product(b[row], a[:, :width], module.scale)

    def _matrices(self, module: lora.Module) -> tuple[Floats, Floats]:
        a, b = self._arrays[module.a], self._arrays[module.b]
        return a.reshape(len(a), -1), b.reshape(len(b), -1)

    @functools.cached_property
    def _modules(self) -> dict[str, lora.Module]:
        config, layout = lora.read_config(self._files[CONFIG]), read_layout(self._files[WEIGHTS])
        return {module.name: module for module in lora.modules(config, layout.tensors)}

    @functools.cached_property
    def _arrays(self) -> Mapping[str, Any]:
        return read_tensors(self._files[WEIGHTS])


def _product(left: Floats, right: Floats, scale: float) -> Floats:
    with np.errstate(all="ignore"):  # Packing refuses a NaN, by its tensor's name.
        return np.float32(scale) * (left.astype(np.float32) @ right.astype(np.float32))


def _is_drift(row: Floats, known: Floats, update: float, rounding: float, error: float) -> bool:
    """Whether merging and unmerging an update of that size, even many times, explains the change.

    Rounding moves large values by a step or so, up as often as down, and leaves small ones nearly
    where they were. An update that stays in the weight moves those by its full size. Each value may be off by
    `error` as well.
    """
    typical = _root_mean_square(known)
    update = update or typical / 32
    moved, steps = row - known, 2 * rounding * np.abs(known)
    smallest = np.argsort(np.abs(known))[: len(known) // 8 + 1]
    outwards = moved * np.sign(known)
    rescaling = max(np.median(outwards - steps), np.median(-outwards - steps))
    of_the_update = 16 * rounding * update + error
    return bool(
        np.median((np.abs(moved) - steps)[smallest]) <= of_the_update
        and rescaling <= rounding * update + error
        and _root_mean_square(moved) <= 2 * (rounding * typical + of_the_update)
    )


def _root_mean_square(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
