"""From a budget to the adapter that meets it. Every bound is checked on the stored values."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from epaup.errors import InputError
from epaup.lora import PREFIX
from epaup.system.progress import Progress, format_bytes
from epaup_tx.linalg.svd import Array
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import SavedModel
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.original import Draft, Factors, Original
from epaup_tx.reduce.plan import Plan, Planner
from epaup_tx.reduce.track import Tracker

# Of the room under a bound: what to aim for, and what is near enough to stop at.
_AIM, _NEAR = 0.97, 0.9
_ATTEMPTS, _POLISHING = 8, 3
# Under --max-size alone, a version that travels as changes may lose this much more.
_TRACKING_ALLOWANCE = 1.2
# Allowances for a record: its signature and base, each file, and each frame in two recipes.
_RECORD_BYTES, _FILE_BYTES, _FRAME_BYTES = 1800, 450, 120


def reduce(adapter: Adapter, budget: Budget, previous: Path | None, progress: Progress) -> Adapter:
    size_alone = budget == Budget(max_size=budget.max_size)
    if size_alone and _fits(adapter, budget):
        return adapter
    source = Original(adapter, budget, progress)
    if not budget.quantises:
        return _unquantised(source)
    _drop_copies_of_base(source)
    if budget.max_error is None and not size_alone and _fits(plain := _unquantised(source), budget):
        return plain
    return _quantised(source, previous) or _last_resort(source)


def _unquantised(source: Original) -> Adapter:
    """The update projected, cut to its rank and cast, as the budget asks."""
    if source.targets is source.originals and source.max_rank == source.full_rank:
        return source.cast()

    def truncated(index: int, a: Array, b: Array) -> Factors:
        spectrum, rank = source.spectra[index], source.max_rank
        roots = np.sqrt(spectrum.values[:rank])[:, None]
        to_a, to_b = spectrum.to_a[:rank] * roots, spectrum.to_b[:rank] * roots / source.scale
        return Factors(to_a.astype(a.dtype) @ a, to_b.astype(b.dtype) @ b)

    draft = source.draft(source.max_rank, truncated, "factoring")
    return source.finish(draft, [*_projection(source), f"factored by SVD at rank {draft.rank}"], {})


def _quantised(source: Original, previous: Path | None) -> Adapter | None:
    budget, metadata, planner = source.budget, source.metadata, Planner(source)
    tracker = Tracker.after(previous, source, metadata)

    def finish(draft: Draft) -> Adapter:
        change = f"factored by SVD and quantised, at rank {draft.rank}"
        return source.finish(draft, [*_projection(source), change], metadata)

    def accepted(draft: Draft | None) -> Adapter | None:
        if draft is None or not draft.loss <= bound:
            return None
        return adapter if _fits(adapter := finish(draft), budget) else None

    bound = 1.0 if budget.max_error is None else budget.max_error**2 - source.doubt
    if not planner.least_loss <= bound:
        return None
    if tracker and tracker.same_source and (same := accepted(tracker.unchanged())):
        return same
    if budget.max_error is not None:
        floor = planner.least_loss
        plan = planner.within("loss", floor + _AIM * (bound - floor))
        if tracker and (followed := accepted(tracker.follow(bound, plan))):
            return followed
        found = _search(planner, plan, "loss", floor, bound, lambda draft: draft.loss)
        return accepted(found[0] if found else None)
    fixed = wire_size(finish(planner.draft(planner.within("size", 0))))
    if (room := (budget.max_bytes or 0) - fixed) < 0:
        return None
    plan = planner.within("size", _AIM * room)
    found = _search(planner, plan, "size", 0, room, lambda d: wire_size(finish(d)) - fixed)
    if not found or found[0].loss >= 1:
        return None
    allowed = min(_TRACKING_ALLOWANCE * found[0].loss, bound)
    return accepted(tracker.follow(allowed, found[1]) if tracker else None) or finish(found[0])


def _search(
    planner: Planner,
    plan: Plan,
    measure: str,
    floor: float,
    limit: float,
    value: Callable[[Draft], float],
) -> tuple[Draft, Plan] | None:
    """Round, measure, and correct the prediction by what it missed. Once is usually enough."""
    best, highest, misses = None, -math.inf, 0
    aim = goal = floor + _AIM * (limit - floor)
    for attempt in range(1, _ATTEMPTS + 1):
        draft = planner.draft(plan)
        if not math.isfinite(draft.loss):
            break
        found = value(draft)
        if highest < found <= limit:
            best, highest = (draft, plan), found
        if best and (highest >= floor + _NEAR * (limit - floor) or attempt >= _POLISHING):
            break
        if found > limit:
            misses += 1
            aim = min(aim, getattr(plan, measure))
        # Each further miss corrects harder, but never straight to the most extreme plan.
        aim = max(aim + (goal - found) * 2 ** max(0, misses - 1), floor + (aim - floor) / 4)
        plan = planner.within(measure, aim)
    return best


def _last_resort(source: Original) -> Adapter:
    """No grid meets the budget. Either the values as they are do, or nothing does."""
    budget, plain = source.budget, _unquantised(source)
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
    planner = Planner(source)
    empty = source.finish(planner.draft(planner.within("size", 0)), [], source.metadata)
    raise InputError(
        f"nothing of the update fits in {size}: the config, the tensors' names and what is not "
        f"low-rank take {format_bytes(wire_size(empty))}",
        "raise --max-size",
    )


def wire_size(adapter: Adapter) -> int:
    """No less than a receiver that holds nothing fetches: the `full` blob, and its record."""
    listed = sum(_FILE_BYTES + _FRAME_BYTES * (size >> 20) for size in adapter.sizes.values())
    return full_size(adapter) + _RECORD_BYTES + sum(map(len, adapter.changes)) + listed


def _fits(adapter: Adapter, budget: Budget) -> bool:
    return budget.max_bytes is None or wire_size(adapter) <= budget.max_bytes


def _projection(source: Original) -> list[str]:
    if not source.budget.project:
        return []
    kept = sum(spectrum.energy for spectrum in source.spectra) / (source.energy or 1)
    return [
        f"projected onto the embedding's top {source.budget.project} directions, "
        f"keeping {kept:.1%} of the energy"
    ]


def _drop_copies_of_base(source: Original) -> None:
    """PEFT saves the whole matrix under an adapted embedding or head, changed or not."""
    keys = {f"{PREFIX}{module.name}.base_layer.weight": module.name for module in source.modules}
    copies = {key: name for key, name in keys.items() if key in source.others}
    if not copies or not (base := SavedModel.visible(source.adapter.base)):
        return
    # A tied head is stored once, as the embedding.
    weights = [weight for name in copies.values() if (weight := base.weight(name))]
    for key, name in copies.items():
        copy, own = source.others[key], base.weight(name)
        for weight in [own] if own else weights:
            if weight.shape == copy.shape and all(
                np.array_equal(weight.rows(row, row + 4096), copy[row : row + 4096].astype("f4"))
                for row in range(0, len(copy), 4096)
            ):
                del source.others[key]
                source.notes.append(f"left out the copy of the base's {name}")
                break
