import contextlib
import sys
import time
from pathlib import Path

from click import command, option

from epaup.cli.command import PATH, collect_garbage_as_usual
from epaup.cli.terminal import count, print_json, printable, progress_bar
from epaup.errors import InputError
from epaup_tx.cli.options import (
    name_option,
    signing_options,
)
from epaup_tx.cli.publish import print_published
from epaup_tx.defaults import REPLAY_WEIGHT

_QUIET_SECONDS = 30


@command()
@option(
    "--base", required=True, metavar="MODEL", help="A causal language model: a folder or a Hub id."
)
@option(
    "--data",
    type=PATH,
    required=True,
    metavar="FILE",
    help="JSON Lines, JSON, CSV, TSV or plain text.",
)
@option("--out", type=PATH, required=True, metavar="DIR", help="The folder for the adapter.")
@option(
    "--columns",
    default="",
    metavar="A,B",
    help="Columns or fields: the last is learned, the others are its prompt.",
)
@option("--form", metavar="KIND", help="attention, vocab or both. Default: attention.")
@option("--rank", type=int, metavar="R", help="The rank of each update. Default: 8.")
@option(
    "--k", type=int, metavar="N", help="The embedding's directions to write in. Default: a quarter."
)
@option("--targets", metavar="A,B", help="The layers to adapt. Default: all linear ones.")
@option(
    "--replay",
    type=float,
    metavar="WEIGHT",
    help=f"How firmly to keep the base's behaviour on ordinary text. Default: {REPLAY_WEIGHT:g}.",
)
@option(
    "--guard",
    type=int,
    metavar="N",
    help="In place of replay, leave this many directions of ordinary text alone, such as 64.",
)
@option("--rcra", default=0.0, metavar="ALPHA", help="The weight of the coordinate loss.")
@option("--steps", type=int, metavar="N", help="Default: one epoch, and at least 50.")
@option("--epochs", type=float, metavar="N", help="Passes over the data, in place of steps.")
@option("--batch-size", default=8, metavar="N", help="Examples in a step.")
@option("--lr", default=1e-3, metavar="RATE", help="The peak learning rate.")
@option("--max-length", default=1024, metavar="N", help="Tokens in an example at most.")
@option("--held-out", default=0.1, metavar="SHARE", help="Kept out of training, to measure loss.")
@option("--device", metavar="NAME", help="Default: cuda if there is one.")
@option("--seed", default=0, metavar="N", help="For the first values and the order of examples.")
@option("--resume", is_flag=True, help="Train on from the adapter in DIR.")
@option("--overwrite", is_flag=True, help="Replace the adapter in DIR.")
@option("--publish", is_flag=True, help="Publish it once it is saved.")
@name_option
@signing_options
def train(
    base: str,
    data: Path,
    out: Path,
    columns: str,
    form: str | None,
    rank: int | None,
    k: int | None,
    targets: str | None,
    replay: float | None,
    guard: int | None,
    rcra: float,
    steps: int | None,
    epochs: float | None,
    batch_size: int,
    lr: float,
    max_length: int,
    held_out: float,
    device: str | None,
    seed: int,
    resume: bool,
    overwrite: bool,
    publish: bool,
    name: str | None,
    reason: str,
    wait: bool,
    timeout: float,
    key: Path | None,
    invite: Path | None,
    as_json: bool,
) -> None:
    """Train an E-PAUP adapter on a file of examples."""
    from epaup.names import check_name
    from epaup.trust.labels import check_text
    from epaup_tx.method.training.job import Job
    from epaup_tx.method.training.run import run_job
    from epaup_tx.publisher import Publisher

    collect_garbage_as_usual()
    if (name or wait or reason) and not publish:
        raise InputError("--name, --wait and --reason are about publishing", "add --publish")
    name = name if name is None else check_name(name)
    check_text("the reason", reason)
    layers = None if targets is None else _names(targets)
    settings = {"form": form, "rank": rank, "k": k, "targets": layers, "guard": guard}
    job = Job(
        base=base,
        data=data,
        out=out,
        settings={key: value for key, value in settings.items() if value is not None},
        columns=_names(columns),
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        rate=lr,
        replay=replay,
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
            trained = run_job(job, progress if sys.stderr.isatty() else _ProgressLog())
        if not as_json:
            print(f"saved {printable(str(trained.path))}: {trained.parameters:,} parameters")
            print(f"  {count(trained.steps, 'step')} on {count(trained.examples, 'example')}")
            if trained.held_out:
                losses = f"{trained.loss_before:.3f} -> {trained.loss_after:.3f}"
                print(f"  held-out loss {losses} on {count(trained.held_out, 'sequence')}")
        with progress_bar() as progress:
            published = publisher and publisher.publish(
                out, name, reason=reason, wait=wait, timeout=timeout, progress=progress
            )
    if as_json:
        print_json({**vars(trained), "published": published})
    elif published:
        print_published(published)


class _ProgressLog:
    """Off a terminal: a line for each stage and each tenth of training, and none long overdue."""

    def __init__(self) -> None:
        self._last, self._time = ("", 0), 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        stage, has_loss, _ = task.partition(", loss")
        reached = (stage, 10 * done // total if has_loss else 0)
        if reached != self._last or time.monotonic() - self._time > _QUIET_SECONDS:
            self._last, self._time = reached, time.monotonic()
            counted = f": {done:,} of {total:,}" if done else ""
            print(f"{time.strftime('%H:%M:%S')} {task}{counted}", file=sys.stderr)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
