"""What the commands print: text, tables, JSON and progress."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from epaup.progress import Progress, silent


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


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = ""
) -> list[str]:
    """Aligned columns. In a pipe they are never wrapped, and on a terminal only if they must be."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    lines = [indent + "  ".join(map(str.ljust, row, widths)) for row in cells]
    lines = [line.rstrip() for line in lines]
    if max(map(len, lines)) <= room:
        return lines
    # The columns that fit stay aligned, and the others follow each row on lines of their own.
    ends = itertools.accumulate((width + 2 for width in widths), initial=len(indent) - 2)
    fitting = max(1, sum(end <= room for end in ends) - 1)
    lines = [indent + "  ".join(map(str.ljust, row[:fitting], widths)).rstrip() for row in cells]
    folded, margin = lines[:1], indent + "    "
    for line, row in zip(lines[1:], cells[1:], strict=True):
        rest = zip(header[fitting:], row[fitting:], strict=True)
        text = "; ".join(f"{title.lower()}: {cell}" for title, cell in rest if cell.strip("-"))
        folded += [
            line,
            *textwrap.wrap(text, room, initial_indent=margin, subsequent_indent=margin),
        ]
    return folded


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
