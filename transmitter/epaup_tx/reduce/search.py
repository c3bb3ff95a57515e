"""From a budget to the adapter that meets it. Every bound is checked on the stored values."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from epaup.codec.grid import Grid
from epaup.errors import InputError
from epaup.formats.base_model import Matrix, SavedModel
from epaup.formats.dtypes import first_non_finite
from epaup.formats.safetensors import read_tensors
from epaup.lora import PREFIX, Module
from epaup.system.parallel import map_in_order
from epaup.system.progress import Progress, format_bytes
from epaup_tx.linalg.products import mix
from epaup_tx.linalg.rounding import cast_error, sample_layers
from epaup_tx.linalg.svd import Array
from epaup_tx.pack.packer import as_shipped, full_size
from epaup_tx.read.adapter import Adapter, FileData
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.draft import Draft, Factors
from epaup_tx.reduce.original import OpenLora, Original
from epaup_tx.reduce.plan import AIM, Plan, Planner
from epaup_tx.reduce.track import Tracker
from epaup_tx.reduce.updates import not_finite, updates_of

_NEAR = 0.9  # The share of the room under a bound that is near enough to stop at.
_COMPARED_ROWS = 4096
_ATTEMPTS = 8
_ATTEMPTS_ONCE_MET = 3
# Under --max-size alone, a version that travels as changes may lose this much more.
_TRACKING_ALLOWANCE = 1.2
# Allowances for a record: its signature and base, each file, and each frame in two recipes.
_RECORD_BYTES, _FILE_BYTES, _FRAME_BYTES = 1800, 450, 120


def meet_budget(
    adapter: Adapter,
    budget: Budget,
    previous: Mapping[str, FileData],
    grids: Mapping[str, Grid],
    progress: Progress,
) -> Adapter:
    if budget == Budget(dtype=budget.dtype):
        return _cast(OpenLora(adapter, budget), measure_all=False)
    size_alone = budget == Budget(max_size=budget.max_size)
    if size_alone and _fits(adapter, budget):
        return adapter
    original = Original(adapter, budget, progress)
    if not budget.quantises:
        return _unquantised(original)
    _drop_copies_of_base(original)
    if budget.max_error is None and not size_alone:
        plain = _unquantised(original)
        if _fits(plain, budget):
            return plain
    return _GridSearch(original, previous, grids).run() or _last_resort(original)


def _unquantised(original: Original) -> Adapter:
    """The update projected, cut to its rank and cast, as the budget asks."""
    if original.targets is original.originals and original.max_rank == original.full_rank:
        return _cast(original, measure_all=True)
    replace = functools.partial(_truncated, original)
    draft = Draft(original, original.max_rank, replace, "factoring", {})
    return draft.adapter([*_projection(original), f"factored by SVD at rank {draft.rank}"])


def _truncated(original: Original, index: int, a: Array, b: Array) -> Factors:
    spectrum = original.spectra[index]
    rank = original.max_rank
    roots = np.sqrt(spectrum.values[:rank])[:, None]
    to_a = spectrum.to_a[:rank] * roots
    to_b = spectrum.to_b[:rank] * roots / original.scale
    return Factors(mix(to_a, a), mix(to_b, b))


class _GridSearch:
    """Looks for steps to round with: the last release's if they still serve, or else new ones."""

    def __init__(
        self, original: Original, previous: Mapping[str, FileData], grids: Mapping[str, Grid]
    ) -> None:
        self._original = original
        self._budget = original.budget
        self._planner = Planner(original)
        self._tracker = Tracker.after(previous, grids, original)
        self._most_loss = 1.0
        if self._budget.max_error is not None:
            self._most_loss = self._budget.max_error**2 - original.loss_tolerance

    def run(self) -> Adapter | None:
        if not self._planner.least_loss <= self._most_loss:
            return None
        if self._tracker and self._tracker.same_source:
            same = self._accepted(self._tracker.unchanged())
            if same:
                return same
        if self._budget.max_error is not None:
            return self._smallest_within_error()
        return self._closest_within_size()

    def _smallest_within_error(self) -> Adapter | None:
        least = self._planner.least_loss
        plan = self._planner.within("loss", least + AIM * (self._most_loss - least))
        followed = self._followed(self._most_loss, plan)
        if followed:
            return followed
        found = self._refine(plan, "loss", least, self._most_loss, lambda draft: draft.loss)
        return self._accepted(found[0]) if found else None

    def _closest_within_size(self) -> Adapter | None:
        empty = self._planner.draft(self._planner.within("size", 0))
        fixed = self._wire_size(empty)
        room = (self._budget.max_bytes or 0) - fixed
        if room < 0:
            return None
        plan = self._planner.within("size", AIM * room)
        found = self._refine(plan, "size", 0, room, lambda draft: self._wire_size(draft) - fixed)
        if found is None:
            return None
        draft, plan = found
        if draft.loss >= 1:
            return None
        allowed = min(_TRACKING_ALLOWANCE * draft.loss, self._most_loss)
        return self._followed(allowed, plan) or self._adapter(draft)

    def _refine(
        self, plan: Plan, measure: str, least: float, limit: float, value: Callable[[Draft], float]
    ) -> tuple[Draft, Plan] | None:
        """Round, measure, and correct the prediction by what it missed. Once is usually enough."""
        best = None
        highest = -math.inf
        misses = 0
        goal = least + AIM * (limit - least)
        near_enough = least + _NEAR * (limit - least)
        asked = goal
        for attempt in range(1, _ATTEMPTS + 1):
            draft = self._planner.draft(plan)
            if not math.isfinite(draft.loss):
                break
            found = value(draft)
            if highest < found <= limit:
                best = (draft, plan)
                highest = found
            if best and (highest >= near_enough or attempt >= _ATTEMPTS_ONCE_MET):
                break
            if found > limit:
                misses += 1
                asked = min(asked, getattr(plan, measure))
            # Each further miss corrects harder, but never straight to the most extreme plan.
            corrected = asked + (goal - found) * 2 ** max(0, misses - 1)
            asked = max(corrected, least + (asked - least) / 4)
            plan = self._planner.within(measure, asked)
        return best

    def _followed(self, most_loss: float, fresh: Plan) -> Adapter | None:
        return self._accepted(self._tracker.follow(most_loss, fresh)) if self._tracker else None

    def _accepted(self, draft: Draft | None) -> Adapter | None:
        if draft is None or not draft.loss <= self._most_loss:
            return None
        adapter = self._adapter(draft)
        return adapter if _fits(adapter, self._budget) else None

    def _wire_size(self, draft: Draft) -> int:
        return wire_size(self._adapter(draft))

    def _adapter(self, draft: Draft) -> Adapter:
        change = f"factored by SVD and quantised, at rank {draft.rank}"
        return draft.adapter([*_projection(self._original), change])


def _last_resort(original: Original) -> Adapter:
    """No grid meets the budget. Either the values as they are do, or nothing does."""
    budget, plain = original.budget, _unquantised(original)
    if budget.max_error is not None and plain.error > budget.max_error:
        raise InputError(
            f"the error is {plain.error:.3g} before any quantisation, over --max-error "
            f"{budget.max_error:g}",
            "raise --max-error, or relax --rank, --dtype or --project",
        )
    if _fits(plain, budget):
        return plain
    size = format_bytes(budget.max_bytes or 0)
    if budget.max_error is not None:
        raise InputError(
            f"the adapter does not fit in {size} with an error of at most {budget.max_error:g}",
            "raise one of the two; `epaup-tx inspect` shows size against error",
        )
    planner = Planner(original)
    empty = planner.draft(planner.within("size", 0)).adapter([])
    raise InputError(
        f"nothing of the update fits in {size}: the config, the tensors' names and what is not "
        f"low-rank take {format_bytes(wire_size(empty))}",
        "raise --max-size",
    )


def wire_size(adapter: Adapter) -> int:
    """No less than a receiver that holds nothing fetches: the `full` blob, and its record."""
    sizes = as_shipped(adapter).sizes.values()
    listed = sum(_FILE_BYTES + _FRAME_BYTES * (size >> 20) for size in sizes)
    return full_size(adapter) + _RECORD_BYTES + sum(map(len, adapter.changes)) + listed


def _fits(adapter: Adapter, budget: Budget) -> bool:
    return budget.max_bytes is None or wire_size(adapter) <= budget.max_bytes


def _projection(original: Original) -> list[str]:
    if not original.budget.project:
        return []
    kept = sum(spectrum.energy for spectrum in original.spectra) / (original.energy or 1)
    return [
        f"projected onto the embedding's top {original.budget.project} directions, "
        f"keeping {kept:.1%} of the energy"
    ]


def _drop_copies_of_base(original: Original) -> None:
    for key, name in copies_of_base(
        original.adapter.base, original.modules, original.others
    ).items():
        del original.others[key]
        original.notes.append(f"left out the copy of the base's {name}")


def copies_of_base(
    base_name: str, modules: Sequence[Module], arrays: Mapping[str, Array]
) -> dict[str, str]:
    """The tensors that only repeat a layer of the base, and each one's layer.

    PEFT saves the whole matrix under an adapted embedding or head, changed or not.
    """
    keys = {f"{PREFIX}{module.name}.base_layer.weight": module.name for module in modules}
    saved = {key: name for key, name in keys.items() if key in arrays}
    base = SavedModel.visible(base_name) if saved else None
    if base is None:
        return {}
    stored = {name: base.weight(name) for name in saved.values()}
    copies = {}
    for key, name in saved.items():
        # A tied head is stored once, as the embedding.
        candidates = [stored[name]] if stored[name] else list(stored.values())
        if any(weight and _is_copy(arrays[key], weight) for weight in candidates):
            copies[key] = name
    return copies


def _is_copy(array: Array, weight: Matrix) -> bool:
    if weight.shape != array.shape:
        return False
    for start in range(0, len(array), _COMPARED_ROWS):
        end = start + _COMPARED_ROWS
        if not np.array_equal(weight.rows(start, end), array[start:end].astype(np.float32)):
            return False
    return True


def _cast(opened: OpenLora, *, measure_all: bool) -> Adapter:
    """The error is that of a sample of the layers, unless a bound depends on it."""
    keys = [key for module in opened.modules for key in (module.a, module.b)]
    dtype = opened.dtype(opened.originals[0])
    if not opened.budget.dtype or all(opened.arrays[key].dtype == dtype for key in keys):
        return opened.adapter

    weights = opened.blank_weights({key: (dtype, opened.arrays[key].shape) for key in keys}, {})
    places = read_tensors(weights)

    def round_factor(key: str) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            places[key][...] = opened.arrays[key]
        return places[key]

    factors = dict(zip(keys, map_in_order(round_factor, keys, len(opened.weights)), strict=True))
    if all(first_non_finite(factor) is None for factor in factors.values()):
        loss = opened.with_earlier_loss(_error(opened, factors, measure_all) ** 2)
    else:
        _refuse_non_finite(opened)
        loss = math.inf
    return opened.replaced(weights, loss, opened.config_text, [])


def _error(opened: OpenLora, factors: dict[str, Array], measure_all: bool) -> float:
    pairs = list(zip(opened.originals, updates_of(opened.modules, factors), strict=True))
    if not measure_all:
        pairs = [pairs[index] for index in sample_layers(len(pairs))]
    return cast_error((old.a, old.b, new.a, new.b, old.scale) for old, new in pairs)


def _refuse_non_finite(opened: OpenLora) -> None:
    for update in opened.originals:
        if first_non_finite(update.a) is not None or first_non_finite(update.b) is not None:
            raise not_finite(update)
