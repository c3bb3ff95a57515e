"""What the commands print: text, tables, JSON and progress."""

import contextlib
import dataclasses
import io
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from epaup.system.progress import Progress, silent

_GAP = "  "
_UNLIMITED = 1 << 30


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


def wrapped(text: str, indent: str = "", hanging: str = "  ") -> list[str]:
    """One line in a pipe. On a terminal it breaks at spaces, so that a path can still be copied."""
    return textwrap.wrap(
        printable(text),
        _screen_width(),
        initial_indent=indent,
        subsequent_indent=hanging,
        break_long_words=False,
        break_on_hyphens=False,
    ) or [indent]


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = ""
) -> list[str]:
    """Aligned columns. In a pipe they are never wrapped, and on a terminal only if they must be."""
    cells = [list(header)]
    cells += [[printable(str(cell)) for cell in row] for row in rows]
    room = _screen_width() - len(indent)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    fits = sum(widths) + len(_GAP) * (len(widths) - 1) <= room
    # rich takes longer to import than most verbs take to run.
    if fits and all(cell.isascii() for row in cells for cell in row):
        lines = [_GAP.join(map(str.ljust, row, widths)) for row in cells]
    else:
        lines = _lines_by_rich(cells, room)
    return [indent + line.rstrip() for line in lines]


def _lines_by_rich(cells: Sequence[Sequence[str]], width: int) -> list[str]:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(Text(title), overflow="fold") for title in cells[0]]
    table = Table(*columns, box=None, pad_edge=False)
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    Console(file=output, width=width, color_system=None).print(table)
    return output.getvalue().splitlines()


def _screen_width() -> int:
    if sys.stdout and sys.stdout.isatty():
        return shutil.get_terminal_size().columns
    return _UNLIMITED


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n".join(table_lines(header, rows)))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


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
    screen = console.Console(stderr=True)
    # What is printed meanwhile goes above the bar, unless it is for a pipe.
    with progress.Progress(
        *columns, console=screen, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        line = bar.add_task("", visible=False)

        def show(task: str, done: int, total: int) -> None:
            bar.update(line, description=task, completed=done, total=total, visible=True)

        yield show
