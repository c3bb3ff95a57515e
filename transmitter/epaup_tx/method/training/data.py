"""Training examples from JSON Lines, CSV, TSV and plain text."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.method.training.tables import find_table
from epaup_tx.read.text import (
    MESSAGES_HINT,
    SYSTEM_FIELDS,
    chat_messages,
    checked_text,
    field_name,
    fields_of,
    join_prompt,
    json_records,
    prompt_fields,
    read_text,
)

_JSON, _TABLES, _PLAIN = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md")
_ANSWERS = ("completion", "response", "answer", "output")


@dataclass(frozen=True)
class Example:
    """`text` is learned as the continuation of `prompt`. A chat has only `messages`."""

    place: str
    text: str = ""
    prompt: str = ""
    messages: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class _Columns:
    """Picks the fields of a record: the last is learned, and those before it are its prompt."""

    asked: Sequence[str]
    """The user's own choice, if any."""

    @property
    def hint(self) -> str:
        if self.asked:
            return f"--columns asks for {', '.join(self.asked)}"
        return (
            "name them text, or prompt and completion, or messages; "
            "or choose them with --columns PROMPT,COMPLETION"
        )

    def pick(self, place: str, names: Collection[str]) -> list[str]:
        """Nothing, if these names make no example."""
        if self.asked:
            return list(self.asked) if set(self.asked) <= set(names) else []
        system = [name for name in SYSTEM_FIELDS if name in names]
        if "messages" in names:
            return [*system, "messages"]
        answers = [name for name in _ANSWERS if name in names]
        prompts = prompt_fields(place, names) if answers else []
        if prompts != system and answers:
            return [*prompts, answers[0]]
        return [*system, "text"] if "text" in names else []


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
    chosen = _Columns([field_name(column) for column in columns])
    if suffix in _PLAIN or not text.strip():
        examples = list(_paragraphs(text, str(path)))
    elif suffix in _JSON:
        examples = list(_from_json(text, str(path), chosen))
    else:
        examples = list(_from_table(text, str(path), chosen, quoted=suffix == ".csv"))
    if not examples:
        raise InputError(f"{path} holds no examples", "give a file with some text to learn")
    return examples


def _paragraphs(text: str, label: str) -> Iterator[Example]:
    trimmed = "\n".join(line.rstrip() for line in text.split("\n")).strip()
    for number, paragraph in enumerate(re.split(r"\n\n+", trimmed), 1):
        if paragraph:
            yield Example(f"{label}, paragraph {number}", paragraph)


def _from_json(text: str, label: str, columns: _Columns) -> Iterator[Example]:
    for place, record in json_records(text, label):
        if not isinstance(record, dict):
            raise InputError(f"{place} is not a JSON object", 'write it as {"text": "..."}')
        fields = fields_of(record)
        filled = [name for name, value in fields.items() if value != ""]
        names = columns.pick(place, filled) or columns.pick(place, fields)
        if not names:
            raise InputError(f"{place} has the fields {list(fields)!r:.200}", columns.hint)
        yield from _example(place, names, fields)


def _from_table(text: str, label: str, columns: _Columns, *, quoted: bool) -> Iterator[Example]:
    table = find_table(text, label, lambda header: bool(columns.pick(label, header)))
    if table is None:
        first = text.strip().partition("\n")[0].strip()
        raise InputError(
            f"{label} has no header of known columns: it starts {first!r:.100}", columns.hint
        )
    header = table.header
    names = columns.pick(label, header)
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
        yield from _example(place, names, dict(zip(header, cells, strict=False)))


def _example(place: str, names: Sequence[str], record: Mapping[str, Any]) -> Iterator[Example]:
    """The record's example, unless it is blank."""
    fields = {name: record[name] for name in names}
    turns = [value for name, value in fields.items() if name not in SYSTEM_FIELDS]
    if names[-1] == "messages":
        yield _chat(place, fields["messages"], fields)
    elif turns and all(isinstance(value, list) for value in turns):
        yield _chat(place, list(itertools.chain(*turns)), fields)
    else:
        prompt = join_prompt(place, names[:-1], fields)
        text = checked_text(place, names[-1], fields[names[-1]])
        if text.strip():
            yield Example(place, text, prompt)
        elif prompt.strip():
            raise InputError(f"{place} has an empty {names[-1]}", "fill it, or remove the example")


def _chat(place: str, turns: Any, fields: Mapping[str, Any]) -> Example:
    messages = chat_messages(place, turns, fields)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise InputError(f"{place} has no reply of the assistant to learn", MESSAGES_HINT)
    return Example(place, messages=messages)
