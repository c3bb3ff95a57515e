"""Training examples from JSON Lines, CSV, TSV and plain text."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.method.training.records import Example, RecordReader
from epaup_tx.method.training.tables import find_table
from epaup_tx.read.text import field_name, fields_of, json_records, read_text, reading

log = logging.getLogger("epaup.train")

_JSON, _TABLES, _PLAIN = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md")

Record = tuple[str, dict[str, Any]]
"""Its place in the file, and its fields."""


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

    table = find_table(text, label, lambda header: bool(picked(header)))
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
