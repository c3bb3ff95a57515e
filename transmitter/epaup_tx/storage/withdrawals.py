"""What a name's heads have undone, which each carries forward so that the newest is enough.

A signer puts it in the next head. The catalog works it out too, for heads that do not carry it:
those of formats 1 and 2, and those whose key has been revoked.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from epaup.limits import LIMITS
from epaup_proto.v1.transmitter_pb2 import Undone
from epaup_proto.v1.trust_pb2 import Action, Head, VersionRange

Span = tuple[int, int]
"""The first version and the last."""

FEW_SPANS = 32


@dataclass(frozen=True)
class Withdrawals:
    """trust.proto's Head explains the three."""

    spans: tuple[Span, ...] = ()
    deleted_at: int = 0
    retired_at: int = 0

    @classmethod
    def of(cls, *said: Head | Undone) -> "Withdrawals":
        """All that any of these has undone."""
        return cls(
            _joined((span.first, span.last) for one in said for span in one.withdrawn),
            max(one.deleted_at for one in said),
            max(one.retired_at for one in said),
        )

    def message(self) -> Undone:
        spans = [VersionRange(first=first, last=last) for first, last in self.spans]
        return Undone(withdrawn=spans, deleted_at=self.deleted_at, retired_at=self.retired_at)

    def covers(self, version: int) -> bool:
        is_undone = any(first <= version <= last for first, last in self.spans)
        return is_undone or version < self.deleted_at

    def after(self, previous: Head, head: Head) -> "Withdrawals":
        """What is undone once `head` has replaced `previous`. What it names never is."""
        if head.action == Action.ACTION_DELETE:
            return Withdrawals((), head.sequence, head.sequence)
        named = sorted({head.stable.version, head.canary.version, head.fallback.version} - {0})
        # Numbers are skipped when a catalog may have lost heads, and their versions with them.
        spans = [*self.spans, (previous.sequence + 1, head.sequence - 1)]
        if _goes_back(previous, head):
            spans.append((head.stable.version + 1, head.sequence - 1))
        oldest = min(named, default=head.sequence)
        deleted_at = min(self.deleted_at, oldest)
        spans = [(max(first, deleted_at), min(last, head.sequence - 1)) for first, last in spans]
        for version in named:
            spans = [part for span in spans for part in _around(span, version)]
        retired_at = min(self.retired_at, oldest) if named else head.sequence
        whole = Withdrawals(_joined(spans), deleted_at, retired_at)
        return whole.shortened(LIMITS.withdrawn, sparing=named)

    def shortened(self, most: int, sparing: Sequence[int]) -> "Withdrawals":
        """Withdraw what lies between the oldest spans too. `sparing` ascends."""
        excess = len(self.spans) - most
        spans = list(self.spans[:1])
        for first, last in self.spans[1:]:
            start, end = spans[-1]
            is_spared = bisect.bisect(sparing, end) < bisect.bisect_left(sparing, first)
            if excess > 0 and not is_spared:
                spans[-1] = start, last
                excess -= 1
            else:
                spans.append((first, last))
        return replace(self, spans=tuple(spans))


def _goes_back(previous: Head, head: Head) -> bool:
    """By a rollback, or by anything else that leaves a newer version for an older one."""
    if not head.HasField("stable"):
        return False
    if head.action == Action.ACTION_ROLLBACK:
        return True
    newest = max(head.stable.version, head.canary.version)
    return newest < max(previous.stable.version, previous.canary.version)


def _around(span: Span, version: int) -> list[Span]:
    first, last = span
    if first <= version <= last:
        return [(first, version - 1), (version + 1, last)]
    return [span]


def _joined(spans: Iterable[Span]) -> tuple[Span, ...]:
    """In order, with none empty and no two that touch."""
    joined: list[Span] = []
    for first, last in sorted(spans):
        if first > last:
            continue
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return tuple(joined)
