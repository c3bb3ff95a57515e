from pathlib import Path
from typing import Annotated, Any

from typer import Option

from epaup.terminal import InviteOption, JsonOption, count, print_json, printable, progress_bar
from epaup_tx.cli.options import Key, Timeout, Wait
from epaup_tx.cli.publish import print_published


def _option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


def train(
    base: Annotated[str, _option("MODEL", "A causal language model: a folder or a Hub id.")],
    data: Annotated[Path, _option("FILE", "JSON Lines, JSON, CSV, TSV or plain text.")],
    out: Annotated[Path, _option("DIR", "The folder for the adapter.")],
    columns: Annotated[
        str, _option("A,B", "Columns or fields: the last is learned, the others are its prompt.")
    ] = "",
    form: Annotated[str, _option("KIND", "attention, vocab or both.")] = "attention",
    rank: Annotated[int, _option("R", "The rank of each update.")] = 8,
    k: Annotated[
        int | None, _option("N", "The embedding's directions to write in. Default: a quarter.")
    ] = None,
    targets: Annotated[str, _option("A,B", "The layers to adapt. Default: all linear ones.")] = "",
    guard: Annotated[int, _option("N", "Directions of ordinary text to leave alone.")] = 64,
    rcra: Annotated[float, _option("ALPHA", "The weight of the coordinate loss.")] = 0.0,
    steps: Annotated[int | None, _option("N", "Default: one epoch, and at least 50.")] = None,
    epochs: Annotated[
        float | None, _option("N", "Passes over the data, in place of steps.")
    ] = None,
    batch_size: Annotated[int, _option("N", "Examples in a step.")] = 8,
    lr: Annotated[float, _option("RATE", "The peak learning rate.")] = 1e-3,
    max_length: Annotated[int, _option("N", "Tokens in an example at most.")] = 1024,
    held_out: Annotated[float, _option("SHARE", "Kept out of training, to measure loss.")] = 0.1,
    device: Annotated[str | None, _option("NAME", "Default: cuda if there is one.")] = None,
    seed: Annotated[int, _option("N", "For the first values and the order of examples.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Train on from the adapter in DIR.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the adapter in DIR.")] = False,
    publish: Annotated[bool, Option("--publish", help="Publish it once it is saved.")] = False,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="To publish as. Default: the folder's.")
    ] = None,
    wait: Wait = False,
    timeout: Timeout = 60,
    key: Key = None,
    invite: InviteOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train an E-PAUP adapter on a file of examples."""
    import contextlib

    from epaup.errors import InputError
    from epaup.names import check_name
    from epaup_tx.method.job import Job
    from epaup_tx.method.settings import Settings
    from epaup_tx.publisher import Publisher

    if (name or wait) and not publish:
        raise InputError("--name and --wait are about publishing", "add --publish")
    name = name if name is None else check_name(name)
    job = Job(
        base=base,
        data=data,
        out=out,
        settings=Settings(form, rank, k, _names(targets), guard=guard),  # type: ignore[arg-type]
        columns=_names(columns),
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        rate=lr,
        rcra=rcra,
        max_length=max_length,
        held_out=held_out,
        device=device,
        seed=seed,
        resume=resume,
        overwrite=overwrite,
    )
    with Publisher(invite=invite, key=key) if publish else contextlib.nullcontext() as publisher:
        with progress_bar() as progress:
            trained = job.run(progress)
        if not as_json:
            print(f"saved {printable(str(trained.path))}: {trained.parameters:,} parameters")
            print(f"  {count(trained.steps, 'step')} on {count(trained.examples, 'example')}")
            if trained.held_out:
                losses = f"{trained.loss_before:.3f} -> {trained.loss_after:.3f}"
                print(f"  held-out loss {losses} on {count(trained.held_out, 'sequence')}")
        with progress_bar() as progress:
            published = publisher and publisher.publish(
                out, name, wait=wait, timeout=timeout, progress=progress
            )
    if as_json:
        print_json({**vars(trained), "published": published})
    elif published:
        print_published(published)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
