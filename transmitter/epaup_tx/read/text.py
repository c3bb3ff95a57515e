"""A user's files of text and records: training data, and the prompts of `--check`."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.formats.conversation import (
    MESSAGES_HINT,
    Message,
    Template,
    decoded,
    read_messages,
    without_nulls,
)
from epaup.limits import check_limit
from epaup_tx.read.files import refuse_pointer

SYSTEM_FIELDS = ("system", "system_prompt")
CHAT_FIELDS = ("messages", "conversations", "conversation")

_MAIN_PROMPTS = ("prompt", "instruction", "question", "input")
_PROMPT_PARTS = (*_MAIN_PROMPTS, "context")
# As ShareGPT, LLaMA-Factory, Gemini and OpenAI's older files name them.
_KEYS = {"from": "role", "value": "content", "function_call": "tool_calls"}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
}
_RECORD_START = re.compile(r"[^\s\ufeff]")  # Files that were joined have a BOM at each seam.
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path, limit: int) -> str:
    """A user's file of at most `limit` bytes, which must be UTF-8."""
    check_limit(f"bytes in {path}", path.stat().st_size, limit)
    refuse_pointer(path)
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


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Say which record an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error.message}", error.hint) from None


def field_name(name: str) -> str:
    return name.strip().lower()


def fields_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """A table saved as JSON has null in each column that a record does not use."""
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if value not in (None, "", [], {}):
            if fields.get(field_name(name), "") != "":
                raise InputError(f"two fields are named {field_name(name)!r}", "rename one of them")
            fields[field_name(name)] = value
        fields.setdefault(field_name(name), "")
    return fields


def prompt_fields(names: Collection[str]) -> list[str]:
    """Those of a record's fields that make up its prompt, in the order that they are joined."""
    for rival in ("instruction", "question"):
        if "prompt" in names and rival in names:
            raise InputError(
                f"there are both prompt and {rival}, and one may repeat the other",
                "remove one of them; for training, --columns chooses",
            )
    found = [name for name in _PROMPT_PARTS if name in names]
    if "text" in names and not set(found) & set(_MAIN_PROMPTS):
        found.append("text")
    return [name for name in SYSTEM_FIELDS if name in names] + found


def checked_text(name: str, value: Any) -> str:
    """A field's text. A number is taken as it was typed."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{name} must be text, not {value!r:.60}", "put it in quotes")
    text = str(value)
    if _SURROGATE.search(text):
        raise InputError(f"{name} holds half of a \\u surrogate pair", "remove it")
    return text


def join_prompt(names: Sequence[str], fields: Mapping[str, Any], between: str = "\n\n") -> str:
    parts = [checked_text(name, fields[name]) for name in names]
    return between.join(part for part in parts if part)


def chat_messages(value: Any) -> list[Message]:
    """From a list of messages or just one, in OpenAI's form or ShareGPT's."""
    listed = decoded("messages", value)
    listed = listed if isinstance(listed, list) else [listed]
    messages = read_messages([_as_openai(each) for each in listed])
    checked_text("a message", json.dumps(messages, ensure_ascii=False))
    return messages


def with_system(messages: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    """The record's system prompt opens a chat that has none of its own."""
    system = join_prompt([name for name in SYSTEM_FIELDS if name in fields], fields)
    if not system or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def template_of(tokenizer: Any, tools: Any = None) -> Template:
    try:
        return Template.run_by(tokenizer, tokenizer.get_chat_template(tools=tools))
    except ValueError:
        raise InputError(
            "this is a chat, but the base model has no chat template",
            "use an instruction-tuned base, or give plain text",
        ) from None


def _as_openai(given: Any) -> dict[str, Any]:
    fields = given if isinstance(given, dict) else {}
    message = {_KEYS.get(key, key): value for key, value in without_nulls(fields).items()}
    if "role" not in message or not (
        message.keys() & {"content", "tool_calls"} or "content" in fields
    ):
        raise InputError("each message needs a role and text as content", MESSAGES_HINT)
    parts = message["content"] if isinstance(message.get("content"), list) else []
    if any(type(part) is dict and 0 in (part.get("train"), part.get("weight")) for part in parts):
        raise InputError("a part of a message cannot be left unlearned", "mark the whole message")
    role = field_name(checked_text("role", message["role"]))
    if role == "function_call":
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    if isinstance(message.get("content"), int | float):
        message["content"] = checked_text("content", message["content"])
    return message | {"role": _ROLES.get(role, role)}


def _constant(text: str) -> float | None:
    return None if text == "NaN" else _TypedNumber(text)


class _TypedNumber(float):
    """A number whose text is as it was typed, so that 1.50 is not learned as 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text
