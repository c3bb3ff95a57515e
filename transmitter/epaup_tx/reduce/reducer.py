"""An adapter replaced by a nearby one that costs fewer bytes, within a budget."""

from pathlib import Path

from epaup.system.progress import Progress, silent
from epaup_tx.read.adapter import Adapter
from epaup_tx.reduce.budget import EXACT, Budget


def reduce_adapter(
    adapter: Adapter,
    budget: Budget = EXACT,
    previous: Path | None = None,
    progress: Progress = silent,
) -> Adapter:
    """Meet a budget. Given the last release's folder, stay near its codes if that is cheaper."""
    if budget == EXACT:
        return adapter
    from epaup_tx.reduce.search import reduce

    return reduce(adapter, budget, previous, progress)
