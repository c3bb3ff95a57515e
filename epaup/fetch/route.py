"""The cheapest way from what is held to a release."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import Release, source_of
from epaup.limits import LIMITS
from epaup_proto.v1.release_pb2 import Pointer, Recipe


@dataclass(frozen=True)
class Hop:
    release: Release
    recipe: Recipe


def plan_route(
    target: Release,
    held: Collection[str],
    cost: Callable[[Hop], int | None],
    look_up: Callable[[Pointer], Release],
) -> list[Hop] | None:
    """The steps to take, in order. `cost` is a step's bytes, or None if it cannot be taken.

    The search runs backwards, cheapest first, so it looks up only the records that could help.
    """
    tie = itertools.count()
    frontier: list[tuple[int, int, list[Hop]]] = []
    seen = {target.pointer.record}

    def extend(release: Release, so_far: int, later: list[Hop]) -> None:
        steps = [Hop(release, recipe) for recipe in release.record.recipes]
        priced = [(price, step) for step in steps if (price := cost(step)) is not None]
        # With nothing held, a chain of deltas could only end in another `full`.
        whole = [entry for entry in priced if source_of(entry[1].recipe) is None]
        for price, step in whole if whole and not held else priced:
            heapq.heappush(frontier, (so_far + price, next(tie), [step, *later]))

    extend(target, 0, [])
    while frontier:
        so_far, _, route = heapq.heappop(frontier)
        source = source_of(route[0].recipe)
        if source is None or source.release in held:
            return route
        if source.record not in seen and len(seen) < LIMITS.route_records:
            seen.add(source.record)
            try:
                extend(look_up(source), so_far, route)
            except (NotFoundError, CorruptError):
                continue  # Collected or damaged. Another route may not need it.
    return None
