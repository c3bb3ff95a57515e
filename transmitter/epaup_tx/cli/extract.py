from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from click import command, option

from epaup.cli.command import PATH, json_option
from epaup.cli.terminal import print_json, printable, progress_bar
from epaup.system.progress import format_bytes

if TYPE_CHECKING:
    from epaup_tx.extract import Extracted


@command()
@option("--base", required=True, metavar="MODEL", help="The base: a folder or Hub id.")
@option("--tuned", required=True, metavar="MODEL", help="The model tuned from it.")
@option("--out", type=PATH, required=True, metavar="DIR", help="A new folder for the adapter.")
@option(
    "--rank", type=int, metavar="R", help="The highest rank. Default: 64, or what a budget needs."
)
@option("--max-error", type=float, metavar="E", help="The relative error allowed: 0.1.")
@option("--max-size", metavar="SIZE", help="Bytes on the wire: 20MB.")
@option("--dtype", metavar="TYPE", help="bfloat16, float16 or float32. Default: the tuned model's.")
@option(
    "--low-rank-only",
    is_flag=True,
    help="Leave out changed norms and biases, which most engines refuse.",
)
@json_option
def extract(
    base: str,
    tuned: str,
    out: Path,
    rank: int | None,
    max_error: float | None,
    max_size: str | None,
    dtype: str | None,
    low_rank_only: bool,
    as_json: bool,
) -> None:
    """Turn a full fine-tune into an adapter."""
    from epaup_tx.extract import extraction
    from epaup_tx.reduce.budget import Budget

    budget = Budget(rank=rank, max_error=max_error, max_size=max_size, dtype=dtype)
    with progress_bar() as progress:
        made = extraction.extract(
            base, tuned, out, budget, carry=not low_rank_only, progress=progress
        )
    if as_json:
        print_json(made)
    else:
        _print_extracted(made)


def _print_extracted(made: Extracted) -> None:
    print(
        f"{printable(str(made.folder))}: {made.layers} layers at rank {made.rank}, error "
        f"{made.error:.3g}, {format_bytes(made.size_bytes)} "
        f"({format_bytes(made.wire_bytes)} on the wire)"
    )
    for what, names in (("carried whole", made.carried), ("left out", made.left_out)):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            print(printable(f"  {what}: {', '.join(names[:3])}{more}"))
    if made.carried:
        print("  only the PyTorch engine serves what is carried; see --low-rank-only")
