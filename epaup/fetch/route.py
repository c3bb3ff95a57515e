"""The cheapest way from what is held to a release."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import PlacedFrame, Release, blob_id, blob_size, place_frames, source_of
from epaup.limits import LIMITS
from epaup_proto.v1.release_pb2 import Pointer, Recipe


@dataclass(frozen=True)
class Hop:
    """One recipe or whole copy, and the release that it gives."""

    release: Release
    recipe: Recipe
    """Empty for a whole copy."""
    copy_bytes: int = 0

    @property
    def blob(self) -> str:
        return self.release.digest if self.copy_bytes else blob_id(self.recipe)

    @property
    def size(self) -> int:
        return self.copy_bytes or blob_size(self.recipe)

    @property
    def source(self) -> Pointer | None:
        return source_of(self.recipe)


Ways = Callable[[Release], list[tuple[int, Hop]]]
"""The hops to a release that can be taken, each after the bytes that it would fetch."""


def plan_route(
    target: Release, held: Collection[str], ways: Ways, read_record: Callable[[Pointer], Release]
) -> list[Hop] | None:
    """The hops to take, in order.

    The search runs backwards, cheapest first, so it reads only the records that could help.
    """
    frontier = _Frontier(ways, holds_nothing=not held)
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

    def __init__(self, ways: Ways, *, holds_nothing: bool) -> None:
        self._ways = ways
        self._holds_nothing = holds_nothing
        self._heap: list[tuple[int, int, list[Hop]]] = []
        self._tie_breaker = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add_ways_to(self, release: Release, rest_bytes: int, rest: list[Hop]) -> None:
        """`rest` leads from this release to the target."""
        ways = self._ways(release)
        if self._holds_nothing and any(h.source is None and not h.copy_bytes for _, h in ways):
            # A chain of deltas could only end in another `full`.
            ways = [(price, hop) for price, hop in ways if hop.source is None]
        for price, hop in ways:
            heapq.heappush(self._heap, (price + rest_bytes, next(self._tie_breaker), [hop, *rest]))

    def pop_cheapest(self) -> tuple[int, list[Hop]]:
        total, _, route = heapq.heappop(self._heap)
        return total, route


def _lines_up(hop: Hop, delta: Hop) -> bool:
    """Whether each frame of the delta needs nothing but the frame in its own place."""
    if (
        hop.copy_bytes
        or delta.recipe.embedding
        or len(hop.recipe.frames) != len(delta.recipe.frames)
    ):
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
