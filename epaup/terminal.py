"""What the two commands share: options, output, progress and the handling of errors."""

import contextlib
import dataclasses
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from epaup.errors import EpaupError, explain
from epaup.progress import Progress, silent
from epaup.progress import format_bytes as format_bytes

_USUAL_THRESHOLDS = gc.get_threshold()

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
MirrorOption = Annotated[
    str | None,
    typer.Option(
        envvar="EPAUP_MIRROR",
        metavar="URL",
        help="An HTTP cache or CDN to read blobs from. It is not trusted, and never sees the token.",
    ),
]
LogJsonOption = Annotated[
    bool, typer.Option("--log-json", envvar="EPAUP_LOG_JSON", help="Log one JSON object a line.")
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
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # We say what went wrong, once.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `finally` blocks run.
    gc.set_threshold(50_000)  # Imports make many objects, and no garbage.
    try:
        app()
    except (EpaupError, OSError) as failure:
        error = explain(failure)
        print(f"error: {printable(error.message)}", file=sys.stderr)
        if error.hint:
            print(f"  {printable(error.hint)}", file=sys.stderr)
        sys.exit(error.exit_code)
    finally:
        gc.freeze()  # Spares the exit a last walk over all of them.


def printable(text: str) -> str:
    """Text from files and peers, with its control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json(value: Any) -> None:
    """Print a dataclass, or any JSON value that holds some."""

    def plain(item: Any) -> Any:
        return str(item) if isinstance(item, Path) else dataclasses.asdict(item)

    print(json.dumps(value, default=plain), flush=True)


def report(value: Any, text: str, as_json: bool) -> None:
    """Print a result as JSON, or as its one line."""
    if as_json:
        print_json(value)
    else:
        print(printable(text))


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns that are never cut or wrapped, so that they can be piped."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n".join(table_lines(header, rows)))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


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


def become_daemon(as_json: bool = False) -> None:
    """Log one line an event, and collect garbage as often as a long life needs."""
    gc.set_threshold(*_USUAL_THRESHOLDS)
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonLine() if as_json else _TextLine("%(asctime)s %(levelname)s %(message)s")
    )
    logger = logging.getLogger("epaup")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def wait_for_stop() -> None:
    """Sleep until SIGTERM or Ctrl-C."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            signal.pause()


class _TextLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record).replace("\n  ", "; "))


class _JsonLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {"time": record.created, "level": record.levelname.lower(), "logger": record.name}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps({**event, "message": record.getMessage(), **trace})
