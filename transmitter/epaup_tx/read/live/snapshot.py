"""An adapter as it was at one moment, before the slow part of reading it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from epaup.errors import InputError
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    finish: Callable[[Progress], Adapter]
    """Any thread may call it, while training goes on."""
    is_cast: bool = False
    """A and B already have the dtype that was asked for."""
    is_gathered: bool = False
    """It was gathered from the shards of every rank, and only rank 0 holds it."""

    @staticmethod
    def of(adapter: Adapter) -> "Snapshot":
        return Snapshot(lambda _: adapter)

    @staticmethod
    def failed(error: Exception) -> "Snapshot":
        """For rank 0, once the others have gone on to wait for its result."""

        def finish(_: Progress) -> Adapter:
            raise error

        return Snapshot(finish, is_gathered=True)

    def run_once(self, call: Callable[[], T]) -> T:
        """Call where the snapshot is held. Every rank that helped to gather it gets the result."""
        if not self.is_gathered:
            return call()
        from epaup_tx.read.live.ranks import on_first_rank  # It imports torch.

        return on_first_rank(call)


ON_ANOTHER_RANK = Snapshot.failed(
    InputError("only rank 0 holds an adapter that was gathered", "read it there")
)
