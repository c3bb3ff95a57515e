"""What the commands print: text, tables, JSON and progress."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from epaup.system.progress import Progress, silent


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
    """One line in a pipe. On a terminal, as many as it needs, broken at spaces."""
    return _fill(printable(text).split(" "), indent, hanging)


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = ""
) -> list[str]:
    """Aligned columns. In a pipe they are never wrapped, and on a terminal only if they must be."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def aligned(row: list[str]) -> str:
        return indent + "  ".join(map(_pad, row, widths)).rstrip()

    lines, room = list(map(aligned, cells)), _room()
    if max(map(_width, lines)) <= room:
        return lines
    # The columns that fit stay aligned, and the others follow each row on lines of their own.
    ends = itertools.accumulate((width + 2 for width in widths), initial=len(indent) - 2)
    fitting = max(1, sum(end <= room for end in ends) - 1)
    lines, margin = [aligned(cells[0][:fitting])], indent + "    "
    for row in cells[1:]:
        rest = zip(header[fitting:], row[fitting:], strict=True)
        fields = [f"{title.lower()}: {cell}" for title, cell in rest if cell.strip("-")]
        pieces = []
        for field in [f"{field};" for field in fields[:-1]] + fields[-1:]:
            pieces += [field] if _width(margin + field) <= room else field.split(" ")
        lines += [aligned(row[:fitting]), *_fill(pieces, margin, margin)]
    return lines


def _fill(pieces: Iterable[str], indent: str, hanging: str) -> list[str]:
    """Lines that break only between pieces, so that a path or a digest can still be copied."""
    lines: list[str] = []
    room = _room()
    for piece in pieces:
        if lines and _width(f"{lines[-1]} {piece}") <= room:
            lines[-1] += f" {piece}"
        else:
            lines.append((hanging if lines else indent) + piece)
    return lines


def _room() -> int:
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else sys.maxsize


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """In a terminal's columns, of which an East Asian character takes two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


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
