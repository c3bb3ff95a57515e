"""A full fine-tune as an adapter: the lowest rank, and then the fewest bytes, within a budget."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from epaup.errors import InputError, require_extra
from epaup.formats.base_model import SavedModel, download_base
from epaup.formats.safetensors import FileData
from epaup.lora import CONFIG, read_config
from epaup.system.home import given_path
from epaup.system.progress import Progress, silent
from epaup_tx.extract.difference import Difference
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import check_base_name
from epaup_tx.read.files import snapshot, write_folder
from epaup_tx.read.saved.companions import companions
from epaup_tx.reduce.budget import EXACT, Budget
from epaup_tx.reduce.reducer import reduce_adapter

DEFAULT_RANK = 64
MAX_RANK = 512
_SHARE_FOR_THE_RANK = 0.7
"""Of the error allowed. Rounding needs the rest."""
_ATTEMPTS = 4


@dataclass(frozen=True)
class Extracted:
    folder: Path
    rank: int
    layers: int
    error: float
    """Relative Frobenius error of all changes but those carried, which are exact."""
    size_bytes: int
    wire_bytes: int
    carried: tuple[str, ...]
    """Changed tensors that are not low-rank, and are in the adapter whole."""
    left_out: tuple[str, ...]
    """Changed tensors that are not in the adapter. They count in `error`."""


def extract(
    base: str | os.PathLike[str],
    tuned: str | os.PathLike[str],
    out: str | os.PathLike[str],
    budget: Budget = EXACT,
    *,
    carry: bool = True,
    progress: Progress = silent,
) -> Extracted:
    """Write the difference of two models as a stock PEFT LoRA. Both are folders or Hub ids.

    Without `carry`, changes that are not low-rank are left out, so that every engine serves it.
    """
    require_extra("peft", "extract")
    out = given_path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already", "give --out a new or empty folder")
    name = check_base_name(os.fspath(base))
    if Path(name).is_dir():
        name = str(Path(name).resolve())
    before = SavedModel.at(download_base(name))
    after = SavedModel.at(download_base(check_base_name(os.fspath(tuned), "tuned")))
    start = Adapter(_changed_companions(before, after), name)
    difference = Difference(before, after, carry, progress)
    adapter = _at_enough_rank(difference, budget, start)
    if budget.quantises or budget.project:
        adapter = _reduced(adapter, difference, budget, progress)
    write_folder(out, adapter.files)
    return Extracted(
        folder=out,
        rank=read_config(adapter.files[CONFIG])["r"],
        layers=len(difference.factored),
        error=adapter.error,
        size_bytes=sum(adapter.sizes.values()),
        wire_bytes=full_size(adapter),
        carried=tuple(parameter.full_name for parameter in difference.carried),
        left_out=tuple(parameter.full_name for parameter in difference.left_out),
    )


def _changed_companions(base: SavedModel, tuned: SavedModel) -> dict[str, FileData]:
    """The tuned model's tokenizer and the like, unless all of it is the base's own."""
    ours, theirs = companions(tuned.folder), companions(base.folder)
    if all(snapshot(file) == snapshot(theirs.get(name, b"")) for name, file in ours.items()):
        return {}
    return ours


def _at_enough_rank(difference: Difference, budget: Budget, start: Adapter) -> Adapter:
    """At the rank that was asked for, or else doubled from the default as the budget needs."""
    shapes = [parameter.tuned.shape for parameter in difference.factored]
    full_rank = max(map(min, shapes), default=1)
    if budget.rank:
        return difference.at_rank(min(budget.rank, full_rank), budget.dtype, start)
    highest = min(MAX_RANK, full_rank)
    rank = DEFAULT_RANK
    bytes_per_rank = sum(map(sum, shapes)) / 4  # Once quantised, a value costs about two bits.
    while rank < highest and rank * bytes_per_rank < (budget.max_bytes or 0):
        rank *= 2
    while True:
        adapter = difference.at_rank(min(rank, highest), budget.dtype, start)
        if rank >= highest or budget.max_error is None:
            return adapter
        if adapter.error <= _SHARE_FOR_THE_RANK * budget.max_error:
            return adapter
        del adapter  # So that two are never held at once.
        rank *= 2


def _reduced(
    adapter: Adapter, difference: Difference, budget: Budget, progress: Progress
) -> Adapter:
    bound = budget.max_error
    for _ in range(_ATTEMPTS):
        reduced = reduce_adapter(adapter, budget, None, progress)
        error = difference.error_of(reduced)
        if bound is None or error <= bound:
            return dataclasses.replace(reduced, error=error)
        # The errors of truncation and of rounding were not quite orthogonal.
        budget = dataclasses.replace(budget, max_error=reduced.error * (bound / error) ** 2)
    raise InputError(f"the error stays at {error:.3g}, over {bound:g}", "raise --max-error")
