"""Training examples from JSON Lines, CSV, TSV and plain text."""

import csv
import functools
import importlib.util
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.method.training.records import Example, RecordReader
from epaup_tx.read.text import field_name, fields_of, json_records, read_text, reading

log = logging.getLogger("epaup.train")

_JSON, _TABLES, _PLAIN = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md")

Record = tuple[str, dict[str, Any]]
"""Its place in the file, and its fields."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # No text file has one.
_TITLE_ROWS = 20

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


def read_examples(path: Path, columns: Sequence[str] = ()) -> list[Example]:
    """Read a file in the format that its suffix names. `columns` overrides the usual names."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}", "give the training data with --data")
    if suffix not in (*_JSON, *_TABLES, *_PLAIN):
        raise InputError(
            f"the format of {path} cannot be told from its name",
            "use a .jsonl, .json, .csv, .tsv or .txt file",
        )
    text = read_text(path, LIMITS.training_bytes)
    reader = RecordReader([field_name(column) for column in columns])
    if suffix in _PLAIN and columns:
        raise InputError(f"{path} is plain text, which has no columns", "leave out --columns")
    if suffix in _PLAIN or not text.strip():
        examples = list(_paragraphs(text, str(path)))
    elif suffix in _JSON:
        examples = reader.examples(list(_from_json(text, str(path))))
    else:
        records = _from_table(text, str(path), reader, quoted=suffix == ".csv")
        examples = reader.examples(list(records))
    if reader.ignored:
        log.warning("%s: these fields are ignored: %.500s", path, sorted(reader.ignored))
    if reader.unwanted:
        log.warning("%s: records left out for their label or weight: %d", path, reader.unwanted)
    if not examples:
        raise InputError(f"{path} holds no examples", "give a file with some text to learn")
    return examples


def _paragraphs(text: str, label: str) -> Iterator[Example]:
    trimmed = "\n".join(line.rstrip() for line in text.split("\n")).strip()
    for number, paragraph in enumerate(re.split(r"\n\n+", trimmed), 1):
        if paragraph:
            yield Example(f"{label}, paragraph {number}", paragraph)


def _from_json(text: str, label: str) -> Iterator[Record]:
    for place, record in json_records(text, label):
        if not isinstance(record, dict):
            raise InputError(f"{place} is not a JSON object", 'write it as {"text": "..."}')
        with reading(place):
            fields = fields_of(record)
        yield place, fields


def _from_table(text: str, label: str, reader: RecordReader, *, quoted: bool) -> Iterator[Record]:
    def picked(header: list[str]) -> list[str]:
        with reading(label):
            return reader.pick(header)

    table = _find_table(text, label, lambda header: bool(picked(header)))
    if table is None:
        first = text.strip().partition("\n")[0].strip()
        raise InputError(
            f"{label} has no header of known columns: it starts {first!r:.100}", reader.hint
        )
    header = table.header
    names = picked(header)
    for name in names:
        if header.count(name) > 1:
            raise InputError(f"{label} has two columns named {name!r}", "rename one of them")
    fewest_cells = 1 + max(header.index(name) for name in names)
    for line, cells in table.rows(quoted=True) if quoted else table.unquoted_rows():
        place = f"{label}, line {line}"
        trimmed = [field_name(cell) for cell in cells]
        # Files that were joined repeat their header.
        if not any(trimmed) or trimmed == header:
            continue
        if any(trimmed[len(header) :]) or len(cells) < fewest_cells:
            raise InputError(
                f"{place} has {len(cells)} cells, but the header has {len(header)}",
                f"fill each column; text that holds {table.delimiter!r} needs quotes, in a .csv",
            )
        yield place, fields_of(dict(zip(header, cells, strict=False)))


@dataclass(frozen=True)
class _Table:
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


def _find_table(text: str, label: str, is_header: Callable[[list[str]], bool]) -> _Table | None:
    """The header is the first line in which some delimiter parts known names."""
    lines = io.StringIO(text).readlines()
    for number, line in enumerate(lines[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            reader = _private_csv().reader([line], delimiter=delimiter, skipinitialspace=True)
            header = [field_name(cell) for cell in next(reader)]
            if is_header(header):
                used = delimiter if len(header) > 1 else _NO_DELIMITER
                return _Table(label, header, number, lines[number:], used, f"{used} " in line)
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
