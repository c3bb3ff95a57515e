"""What a caller asks of `publish` or `submit`, checked before any work is done."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from epaup.names import check_name
from epaup.system.progress import Progress, silent
from epaup.trust.labels import Labels, check_labels, check_text
from epaup_tx.heads.commit import Rollout
from epaup_tx.heads.units import parse_duration, parse_share
from epaup_tx.reduce.budget import EXACT, Budget

if TYPE_CHECKING:
    from epaup_tx.heads.session import Session
    from epaup_tx.read.adapter import Adapter
    from epaup_tx.read.live.snapshot import Snapshot
    from epaup_tx.reduce.check import Check


@dataclass
class Request:
    """The arguments of `Publisher.publish` and `submit`, which describe them."""

    name: str | None = None
    base: str | None = None
    include: Sequence[str] = ()
    budget: Budget = EXACT
    check: Check | None = None
    canary: str | float | None = None
    expires: str | float | None = None
    labels: Labels | None = None
    reason: str = ""
    wait: bool = False
    timeout: float = 60
    progress: Progress = silent
    quick_signature: bool = False
    rollout: Rollout = field(init=False)
    began: float = field(init=False, default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name)
        self.rollout = Rollout(
            canary_share=None if self.canary is None else parse_share(self.canary),
            lifetime=None if self.expires is None else parse_duration(self.expires),
            labels=check_labels(self.labels),
            reason=check_text("the reason", self.reason),
        )

    @property
    def plain_cast(self) -> str | None:
        """The dtype, if a cast is all that is asked and no check needs the values before it."""
        if self.check or self.budget != Budget(dtype=self.budget.dtype):
            return None
        return self.budget.dtype

    def name_for(self, snapshot: Snapshot) -> str:
        if self.name is not None:
            return self.name
        from epaup_tx.heads.naming import default_name  # It imports numpy.

        return default_name(snapshot.finish(self.progress))

    def check_default_name(self, session: Session, adapter: Adapter) -> None:
        """A name that was made, not given, must not replace another folder's adapter."""
        if self.name is None:
            from epaup_tx.heads.naming import check_default_name

            check_default_name(session, adapter)
