"""An adapter replaced by a nearby one that costs fewer bytes, within a budget."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from epaup.system.progress import Progress, silent
from epaup_tx.read.adapter import Adapter, FileData
from epaup_tx.reduce.budget import EXACT, Budget

if TYPE_CHECKING:
    from epaup.codec.grid import Grid


def reduce_adapter(
    adapter: Adapter,
    budget: Budget = EXACT,
    previous: Mapping[str, FileData] | None = None,
    progress: Progress = silent,
    grids: "Mapping[str, Grid] | None" = None,
) -> Adapter:
    """Meet a budget. Given the last release's files, stay near its codes if that is cheaper.

    `grids` are that release's, if they were kept. Otherwise they are found from its values.
    """
    if budget == EXACT:
        return adapter
    from epaup_tx.reduce.search import meet_budget  # It imports numpy.

    return meet_budget(adapter, budget, previous or {}, grids or {}, progress)
