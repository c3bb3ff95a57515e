"""An adapter replaced by a nearby one that costs fewer bytes, within a budget."""

from pathlib import Path

from epaup.progress import Progress, silent
from epaup_tx.adapter import Adapter
from epaup_tx.factor.budget import EXACT, Budget

__all__ = ["EXACT", "Budget", "factor"]


def factor(
    adapter: Adapter,
    budget: Budget = EXACT,
    previous: Path | None = None,
    progress: Progress = silent,
) -> Adapter:
    """Meet a budget. Given the last release's folder, stay near its codes if that is cheaper."""
    if budget == EXACT:
        return adapter
    from epaup_tx.factor.reduce import reduce

    return reduce(adapter, budget, previous, progress)
