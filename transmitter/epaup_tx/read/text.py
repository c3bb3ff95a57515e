"""A user's files of text and records: training data, and the prompts of `--check`."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import check_limit

SYSTEM_FIELDS = ("system", "system_prompt")
MESSAGES_HINT = 'write them as [{"role": "user", "content": "..."}, {"role": "assistant", ...}]'

_MAIN_PROMPTS = ("prompt", "instruction", "question", "input")
_PROMPT_PARTS = (*_MAIN_PROMPTS, "context")
_RECORD_START = re.compile(r"[^\s\ufeff]")  # Files that were joined have a BOM at each seam.
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path, limit: int) -> str:
    """A user's file of at most `limit` bytes, which must be UTF-8."""
    check_limit(f"bytes in {path}", path.stat().st_size, limit)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text: see byte {error.start:,}", "save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text", "save it as UTF-8")
    return text


def json_records(text: str, label: str) -> Iterator[tuple[str, Any]]:
    """Each record and its place. JSON Lines, indented records and one array all read alike."""
    # pandas writes NaN for an empty cell.
    decoder = json.JSONDecoder(parse_float=_TypedNumber, parse_constant=_constant)
    line = 1
    start = 0
    found = _RECORD_START.search(text)
    while found:
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{label}: the record that starts on line {line} is not valid JSON: {error}",
                "write one JSON object on each line",
            ) from None
        if isinstance(value, list):
            for number, record in enumerate(value, 1):
                yield f"{label}, line {line}, record {number}", record
        else:
            yield f"{label}, line {line}", value
        found = _RECORD_START.search(text, end)


def field_name(name: str) -> str:
    return name.strip().lower()


def fields_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """A table saved as JSON has null in each column that a record does not use."""
    return {field_name(name): "" if value is None else value for name, value in record.items()}


def prompt_fields(place: str, names: Collection[str]) -> list[str]:
    """Those of a record's fields that make up its prompt, in the order that they are joined."""
    for rival in ("instruction", "question"):
        if "prompt" in names and rival in names:
            raise InputError(
                f"{place} has both prompt and {rival}, and one may repeat the other",
                "remove one of them; for training, --columns chooses",
            )
    found = [name for name in _PROMPT_PARTS if name in names]
    if "text" in names and not set(found) & set(_MAIN_PROMPTS):
        found.append("text")
    return [name for name in SYSTEM_FIELDS if name in names] + found


def checked_text(place: str, name: str, value: Any) -> str:
    """A field's text. A number is taken as it was typed."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}", "put it in quotes")
    text = str(value)
    if _SURROGATE.search(text):
        raise InputError(f"{place}: {name} holds half of a \\u surrogate pair", "remove it")
    return text


def join_prompt(place: str, names: Sequence[str], fields: Mapping[str, Any]) -> str:
    parts = [checked_text(place, name, fields[name]) for name in names]
    return "\n\n".join(part for part in parts if part)


def chat_messages(place: str, value: Any, fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Messages with plain text as content, after the record's system prompt if it has one."""
    try:
        listed = json.loads(value) if isinstance(value, str) else value
        messages = [_message(place, message) for message in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(
            f"{place}: each message needs a role and text as content", MESSAGES_HINT
        ) from None
    system = join_prompt(place, [name for name in SYSTEM_FIELDS if name in fields], fields)
    opening = {"role": "system", "content": system}
    if system and messages[:1] != [opening]:
        messages.insert(0, opening)
    return messages


def _message(place: str, message: Mapping[str, Any]) -> dict[str, Any]:
    content = message.get("content") if message.get("tool_calls") else message["content"]
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    text = checked_text(place, "content", "" if content is None else content)
    return {**message, "role": field_name(message["role"]), "content": text}


def _constant(text: str) -> float | None:
    return None if text == "NaN" else _TypedNumber(text)


class _TypedNumber(float):
    """A number whose text is as it was typed, so that 1.50 is not learned as 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text
