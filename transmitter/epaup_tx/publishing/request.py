"""What a caller asks of `publish` or `submit`, checked before any work is done."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from epaup.errors import InputError
from epaup.names import check_name
from epaup.system.progress import Progress, silent
from epaup.trust.labels import Labels, check_labels, check_text
from epaup_tx.heads.commit import Rollout
from epaup_tx.reduce.budget import EXACT, Budget

if TYPE_CHECKING:
    from epaup_tx.heads.session import Session
    from epaup_tx.read.adapter import Adapter
    from epaup_tx.read.live.snapshot import Snapshot
    from epaup_tx.reduce.check import Check

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_DURATION = 3650 * 86400


@dataclass
class Request:
    """The arguments of `Publisher.publish` and `submit`, which describe them."""

    name: str | None = None
    base: str | None = None
    include: Sequence[str] = ()
    budget: Budget = EXACT
    check: Check | None = None
    canary: str | float | None = None
    of: str | None = None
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
        if self.of not in (None, "receivers", "requests"):
            raise InputError(f"a canary cannot be of {self.of!r}", "write receivers or requests")
        if self.of and self.canary is None:
            raise InputError(f"no share of {self.of} is given", "give it as --canary 10%")
        self.rollout = Rollout(
            canary_share=None if self.canary is None else parse_share(self.canary),
            canary_of_requests=self.of == "requests",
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


def parse_share(value: str | float) -> float:
    """ "10%", or 0.1. A bare 1 or more could mean either, and is refused."""
    text = str(value).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = 0
    if not 0 < share <= 1 or (share == 1 and not text.endswith("%")):
        raise InputError(f"{text!r} is not a share of the fleet", "write it as 10%")
    return share


def parse_duration(value: str | float) -> float:
    """Seconds, or a number and one of s, m, h and d."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhd]?)", str(value).strip().lower())
    seconds = float(found[1]) * _SECONDS[found[2]] if found else 0
    if not 1 <= seconds <= _LONGEST_DURATION:
        raise InputError(
            f"{value!r} is not a time from 1 s to 10 years", "write it as 90s, 15m, 12h or 7d"
        )
    return seconds
