"""The rows of a CSV or TSV file, with each cell as it was typed."""

import csv
import functools
import importlib.util
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.read.text import field_name

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # No text file has one.
_TITLE_ROWS = 20

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


@dataclass(frozen=True)
class Table:
    label: str
    header: list[str]
    header_line: int
    body: Sequence[str]
    """The lines below the header."""
    delimiter: str
    is_spaced: bool
    """Whether the header has a space after a delimiter, as a file typed by hand may."""

    def rows(self, *, quoted: bool) -> Iterator[Row]:
        """Without `quoted`, a quote is a character like any other."""
        reader = _private_csv().reader(
            self.body,
            delimiter=self.delimiter,
            skipinitialspace=self.is_spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        line = self.header_line + 1
        try:
            for cells in reader:
                yield line, cells
                line = self.header_line + reader.line_num + 1
        except _private_csv().Error:
            raise InputError(
                f"{self.label}, line {line} opens a quote that never closes, or has text after one",
                'put quotes around the whole cell, and write a quote inside it as ""',
            ) from None

    def unquoted_rows(self) -> list[Row]:
        """A TSV has no quoting, but spreadsheets add it. Where that matters, the user must say."""
        as_typed = list(self.rows(quoted=False))
        try:
            as_quoted = list(self.rows(quoted=True))
        except InputError:
            return as_typed
        for typed, quoted in zip(as_typed, as_quoted, strict=False):
            if typed != quoted:
                raise InputError(
                    f"{self.label}, line {typed[0]} has a cell in quotes, which may or may not "
                    "be part of its text",
                    "if a spreadsheet or pandas added them, rename the file to .csv; "
                    "if they are text, save it as .jsonl",
                )
        return as_typed


def find_table(text: str, label: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The header is the first line in which some delimiter parts known names."""
    lines = io.StringIO(text).readlines()
    for number, line in enumerate(lines[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            reader = _private_csv().reader([line], delimiter=delimiter, skipinitialspace=True)
            header = [field_name(cell) for cell in next(reader)]
            if is_header(header):
                used = delimiter if len(header) > 1 else _NO_DELIMITER
                return Table(label, header, number, lines[number:], used, f"{used} " in line)
    return None


@functools.cache
def _private_csv() -> Any:
    """Our own instance of the standard reader. Its limit on a cell is one for each instance."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(LIMITS.training_bytes)
    return module
