"""The cheapest way from what is held to a release."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import PlacedFrame, Release, place_frames, source_of
from epaup.limits import LIMITS
from epaup_proto.v1.release_pb2 import Pointer, Recipe


@dataclass(frozen=True)
class Hop:
    """One recipe, and the release that it gives."""

    release: Release
    recipe: Recipe

    @property
    def source(self) -> Pointer | None:
        return source_of(self.recipe)


Cost = Callable[[Hop], int | None]
"""The bytes that a hop would fetch, or None if it cannot be taken."""


def plan_route(
    target: Release, held: Collection[str], cost: Cost, read_record: Callable[[Pointer], Release]
) -> list[Hop] | None:
    """The hops to take, in order.

    The search runs backwards, cheapest first, so it reads only the records that could help.
    """
    frontier = _Frontier(cost, holds_nothing=not held)
    frontier.add_ways_to(target, 0, [])
    seen = {target.pointer.record}
    while frontier:
        total, route = frontier.pop_cheapest()
        source = route[0].source
        if source is None or source.release in held:
            return route
        if source.record in seen or len(seen) >= LIMITS.route_records:
            continue
        seen.add(source.record)
        try:
            frontier.add_ways_to(read_record(source), total, route)
        except (NotFoundError, CorruptError):
            continue  # It is collected or damaged. Another route may not need it.
    return None


def split_route(route: Sequence[Hop]) -> list[list[Hop]]:
    """The runs of hops whose frames line up, and so can be decoded together."""
    runs = [[route[0]]]
    for hop in route[1:]:
        if _lines_up(runs[-1][-1], hop):
            runs[-1].append(hop)
        else:
            runs.append([hop])
    return runs


class _Frontier:
    """The routes found so far that end at the target, by their bytes."""

    def __init__(self, cost: Cost, *, holds_nothing: bool) -> None:
        self._cost = cost
        self._holds_nothing = holds_nothing
        self._heap: list[tuple[int, int, list[Hop]]] = []
        self._tie_breaker = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add_ways_to(self, release: Release, rest_bytes: int, rest: list[Hop]) -> None:
        """`rest` leads from this release to the target."""
        ways = []
        for recipe in release.record.recipes:
            hop = Hop(release, recipe)
            price = self._cost(hop)
            if price is not None:
                ways.append((price, hop))
        whole = [(price, hop) for price, hop in ways if hop.source is None]
        if whole and self._holds_nothing:
            ways = whole  # A chain of deltas could only end in another `full`.
        for price, hop in ways:
            heapq.heappush(self._heap, (price + rest_bytes, next(self._tie_breaker), [hop, *rest]))

    def pop_cheapest(self) -> tuple[int, list[Hop]]:
        total, _, route = heapq.heappop(self._heap)
        return total, route


def _lines_up(hop: Hop, delta: Hop) -> bool:
    """Whether each frame of the delta needs nothing but the frame in its own place."""
    if delta.recipe.embedding or len(hop.recipe.frames) != len(delta.recipe.frames):
        return False
    before = place_frames(hop.release, hop.recipe)
    after = place_frames(delta.release, delta.recipe)
    return all(map(_replaces, before, after))


def _replaces(old: PlacedFrame, new: PlacedFrame) -> bool:
    if (old.file.name, old.frame.size) != (new.file.name, new.frame.size):
        return False
    if new.frame.reference and old.frame.repeats and old.frame.repeats != new.frame.repeats:
        return False  # Only the last frame in a place has its repeats filled.
    spans = [(span.offset, span.size) for span in new.frame.reference]
    return not spans or spans == [(new.offset, new.frame.size)]
