"""Training examples from JSON Lines, CSV and plain text."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.read.text import read_text


@dataclass(frozen=True)
class Example:
    """`text` is learned as the continuation of `prompt`. A chat has only `messages`."""

    place: str
    text: str = ""
    prompt: str = ""
    messages: Sequence[Mapping[str, Any]] = ()


Columns = tuple[str, ...]

# The last column is learned, and those before it are its prompt. The first that fits wins.
_PROMPTS = ("prompt", "instruction", "question", "input")
_ANSWERS = ("completion", "response", "answer", "output")
_LAYOUTS: tuple[Columns, ...] = (
    ("messages",),
    *itertools.product(("instruction", "question"), ("input", "context"), _ANSWERS),
    *itertools.product((*_PROMPTS, "text"), _ANSWERS),
    ("text",),
)
_DELIMITERS, _TITLE_ROWS = ",;\t|", 20
_NAME_COLUMNS = (
    "name them text, or prompt and completion, or messages; "
    "or choose them with --columns PROMPT,COMPLETION"
)


def read_examples(path: Path, columns: Sequence[str] = ()) -> list[Example]:
    """Read a file in the format that its suffix names. `columns` overrides the usual names."""
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv}
    reader = {**readers, ".txt": _plain, ".md": _plain}.get(path.suffix.lower())
    if not path.is_file():
        raise InputError(f"there is no file {path}", "give the training data with --data")
    if reader is None:
        raise InputError(
            f"the format of {path} cannot be told from its name",
            "use a .jsonl, .json, .csv, .tsv or .txt file",
        )
    text = read_text(path, LIMITS.training_bytes)
    layouts = (tuple(map(_key, columns)),) if columns else _LAYOUTS
    if not text.strip() or not (examples := list(reader(text, str(path), layouts))):
        raise InputError(f"{path} holds no examples", "give a file with some text to learn")
    return examples


def _plain(text: str, label: str, layouts: Sequence[Columns]) -> Iterator[Example]:
    paragraphs = re.split(r"\n\n+", "\n".join(line.rstrip() for line in text.split("\n")).strip())
    for number, paragraph in enumerate(filter(None, paragraphs), 1):
        yield Example(f"{label}, paragraph {number}", paragraph)


def _json(text: str, label: str, layouts: Sequence[Columns]) -> Iterator[Example]:
    """Values one after another, so JSON Lines, indented records and one array all read alike."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while found := gap.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{label}: the record that starts on line {line} is not valid JSON: {error}",
                "write one JSON object on each line",
            ) from None
        records = value if isinstance(value, list) else [value]
        for number, record in enumerate(records, 1):
            place = f"{label}, line {line}" + (f", record {number}" if records is value else "")
            if not isinstance(record, dict):
                raise InputError(f"{place} is not a JSON object", 'write it as {"text": "..."}')
            # A table saved as JSON has null in each column that a record does not use.
            fields = {_key(name): "" if item is None else item for name, item in record.items()}
            filled = [name for name, item in fields.items() if item != ""]
            if not (layout := _layout(filled, layouts) or _layout(list(fields), layouts)):
                raise InputError(f"{place} has the fields {list(fields)!r:.200}", _hint(layouts))
            yield from _example(place, layout, [fields[name] for name in layout])


def _csv(text: str, label: str, layouts: Sequence[Columns]) -> Iterator[Example]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    skipped, delimiter, header, layout = _header(lines, label, layouts)
    if repeated := [name for name in layout if header.count(name) > 1]:
        raise InputError(f"{label} has two columns named {repeated[0]!r}", "rename one of them")
    # Spaces after a closing quote are harmless, so the reader is lenient. A quote that never
    # closes would swallow the rest of the file, so an empty line is put last to show it.
    rows = csv.reader([*lines[skipped:], "\n", "\n"], delimiter=delimiter, skipinitialspace=True)
    line = skipped + 1
    for row in rows:
        place, line = f"{label}, line {line}", skipped + rows.line_num + 1
        cells = [cell.strip() for cell in row]
        if row and line > len(lines) + 2:
            raise InputError(f"{place} opens a quote that never closes", 'write a quote as ""')
        if not any(cells) or [_key(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]) or len(cells) <= max(map(header.index, layout)):
            raise InputError(
                f"{place} has {len(cells)} cells, but the header has {len(header)}",
                f"fill each column, and put quotes around text that holds {delimiter!r}",
            )
        yield from _example(place, layout, [cells[header.index(name)] for name in layout])


def _header(
    lines: Sequence[str], label: str, layouts: Sequence[Columns]
) -> tuple[int, str, list[str], Columns]:
    """The header is the first line in which some delimiter parts known names."""
    for number, line in enumerate(lines[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [_key(cell) for cell in cells]
            if layout := _layout(header, layouts):
                return number, delimiter, header, layout
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"{label} has no header of known columns: it starts {first!r:.100}", _hint(layouts)
    )


def _example(place: str, layout: Columns, values: Sequence[Any]) -> Iterator[Example]:
    if len(values) == 1 and (layout == ("messages",) or isinstance(values[0], list)):
        yield Example(place, messages=_messages(place, values[0]))
    elif all(isinstance(value, list) for value in values):
        yield Example(place, messages=_messages(place, list(itertools.chain(*values))))
    else:
        *prompts, text = map(_text, itertools.repeat(place), layout, values)
        prompt = "\n\n".join(filter(None, prompts))
        if text.strip():
            yield Example(place, text, prompt)
        elif prompt.strip():
            raise InputError(f"{place} has an empty {layout[-1]}", "fill it, or remove the example")


def _text(place: str, name: str, value: Any) -> str:
    if type(value) not in (str, int, float):
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}", "put it in quotes")
    if re.search("[\ud800-\udfff]", text := str(value)):
        raise InputError(f"{place}: {name} holds half of a \\u surrogate pair", "remove it")
    return text


def _messages(place: str, value: Any) -> list[dict[str, Any]]:
    hint = 'write them as [{"role": "user", "content": "..."}, {"role": "assistant", ...}]'
    try:
        listed = json.loads(value) if isinstance(value, str) else value
        messages = [{**message, "role": _key(message["role"])} for message in listed]
        for message in messages:
            content = message.get("content") if message.get("tool_calls") else message["content"]
            if isinstance(content, list):
                content = "".join(part["text"] for part in content)
            message["content"] = _text(place, "content", "" if content is None else content)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{place}: each message needs a role and text as content", hint) from None
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise InputError(f"{place} has no reply of the assistant to learn", hint)
    return messages


def _layout(names: Sequence[str], layouts: Sequence[Columns]) -> Columns:
    return next((layout for layout in layouts if all(name in names for name in layout)), ())


def _hint(layouts: Sequence[Columns]) -> str:
    return _NAME_COLUMNS if layouts is _LAYOUTS else f"--columns asks for {', '.join(layouts[0])}"


def _key(name: str) -> str:
    return name.strip().lower()
