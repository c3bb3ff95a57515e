"""An adapter replaced by a nearby one that costs fewer bytes, within a budget."""

from collections.abc import Mapping

from epaup.system.progress import Progress, silent
from epaup_tx.read.adapter import Adapter, FileData
from epaup_tx.reduce.budget import EXACT, Budget


def reduce_adapter(
    adapter: Adapter,
    budget: Budget = EXACT,
    previous: Mapping[str, FileData] | None = None,
    progress: Progress = silent,
) -> Adapter:
    """Meet a budget. Given the last release's files, stay near its codes if that is cheaper."""
    if budget == EXACT:
        return adapter
    from epaup_tx.reduce.search import meet_budget  # It imports numpy.

    return meet_budget(adapter, budget, previous or {}, progress)
