"""The prompts of `--check`: one on each line, as plain text or as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.read.text import (
    CHAT_FIELDS,
    SYSTEM_FIELDS,
    chat_messages,
    fields_of,
    join_prompt,
    json_records,
    prompt_fields,
    read_text,
    reading,
    with_system,
)

_EXAMPLE = 'write each line as {"prompt": "..."}, or {"messages": [{"role": ..., "content": ...}]}'


@dataclass(frozen=True)
class Prompt:
    place: str
    content: str | list[dict[str, Any]]
    """Text, or a chat that is waiting for its next reply."""


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}", "give --check a file of prompts")
    if suffix not in (".txt", ".jsonl", ".ndjson"):
        raise InputError(f"{path} is not a .txt or .jsonl file", "put one prompt on each line")
    text = read_text(path, LIMITS.config_bytes)
    if suffix == ".txt":
        prompts = list(_lines(text, str(path)))
    else:
        prompts = []
        for place, record in json_records(text, str(path)):
            with reading(place):
                prompts.append(Prompt(place, _content(record)))
    if not prompts:
        raise InputError(f"{path} holds no prompts", "put one on each line")
    return prompts


def _lines(text: str, label: str) -> Iterator[Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        content = line.lstrip("\ufeff").strip()
        if content:
            yield Prompt(f"{label}, line {number}", content)


def _content(record: Any) -> str | list[dict[str, Any]]:
    fields = fields_of(record if isinstance(record, dict) else {"prompt": record})
    filled = {name: value for name, value in fields.items() if value != ""}
    chat = next((filled[name] for name in CHAT_FIELDS if name in filled), None)
    if isinstance(filled.get("prompt"), list):
        chat = chat or filled["prompt"]
    if chat:
        messages = with_system(chat_messages(chat), filled)
        # The last reply, if the file has one, is the adapter's to give.
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages
    names = prompt_fields(filled)
    if set(names) <= set(SYSTEM_FIELDS):
        raise InputError("the record holds no prompt", _EXAMPLE)
    return join_prompt(names, filled)
