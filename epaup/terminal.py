"""What the two commands share: options, output, progress and the handling of errors."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from epaup.errors import EpaupError, explain
from epaup.progress import Progress, silent

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
InviteOption = Annotated[
    Path | None,
    typer.Option(
        "--invite",
        envvar="EPAUP_INVITE_FILE",
        metavar="FILE",
        help="A file with the string from `epaup-tx invite`. EPAUP_INVITE may hold the string.",
    ),
]


def new_app(summary: str) -> typer.Typer:
    # Plain help: rich takes longer to import than the rest of `--help` takes to run.
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run(app: typer.Typer) -> None:
    """Run a command line, turning our errors into a message and an exit code."""
    try:
        app()
    except (EpaupError, OSError) as failure:
        error = explain(failure)
        print(f"error: {printable(error.message)}", file=sys.stderr)
        if error.hint:
            print(f"  {printable(error.hint)}", file=sys.stderr)
        sys.exit(error.exit_code)


def printable(text: str) -> str:
    """Text from files and peers, with its control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json(value: Any) -> None:
    """Print a dataclass, or any JSON value that holds some."""

    def plain(item: Any) -> Any:
        return str(item) if isinstance(item, Path) else dataclasses.asdict(item)

    print(json.dumps(value, default=plain))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut or wrapped, so that they can be piped."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def format_bytes(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """Progress on a terminal's standard error. Quiet when that is piped."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        line = bar.add_task("", visible=False)

        def show(task: str, done: int, total: int) -> None:
            bar.update(line, description=task, completed=done, total=total, visible=True)

        yield show


def log_to_stderr() -> None:
    """A daemon's log: one line an event."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("epaup")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record).replace("\n  ", "; "))
