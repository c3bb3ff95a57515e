"""`epaup-tx extract`."""

from pathlib import Path
from typing import Annotated

import typer

from epaup.progress import format_bytes
from epaup.terminal import JsonOption, print_json, printable, progress_bar


def extract(
    base: Annotated[str, typer.Option(metavar="MODEL", help="The base: a folder or Hub id.")],
    tuned: Annotated[str, typer.Option(metavar="MODEL", help="The model tuned from it.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the adapter.")],
    rank: Annotated[
        int | None, typer.Option(help="The highest rank. [default: 64, or what a budget needs]")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The relative error allowed, as in 0.1.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Bytes on the wire, as in 20MB.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16, float16 or float32. [default: the tuned model's]")
    ] = None,
    low_rank_only: Annotated[
        bool,
        typer.Option(
            "--low-rank-only", help="Leave out changed norms and biases, which most engines refuse."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Turn a full fine-tune into an adapter."""
    from epaup_tx import extract as extraction
    from epaup_tx.factor import Budget

    budget = Budget(rank=rank, max_error=max_error, max_size=max_size, dtype=dtype)
    with progress_bar() as progress:
        made = extraction.extract(
            base, tuned, out, budget, carry=not low_rank_only, progress=progress
        )
    if as_json:
        print_json(made)
        return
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
