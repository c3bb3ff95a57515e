"""The prompts of `--check`: one on each line, as plain text or as JSON."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup_tx.read.text import read_text

_FIELDS = ("messages", "prompt", "instruction", "question", "input", "text")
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
    prompts = [
        Prompt(place, content if suffix == ".txt" else _content(place, content))
        for number, line in enumerate(text.split("\n"), 1)
        for place, content in [(f"{path}, line {number}", line.lstrip("\ufeff").strip())]
        if content
    ]
    if not prompts:
        raise InputError(f"{path} holds no prompts", "put one on each line")
    return prompts


def _content(place: str, line: str) -> str | list[dict[str, Any]]:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # Half of a surrogate pair is not text.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON: {error}", _EXAMPLE) from None
    given = record if isinstance(record, dict) else {"prompt": record}
    fields = {name.strip().lower(): value for name, value in given.items() if value}
    name = next((name for name in _FIELDS if name in fields), "")
    value = fields.get(name)
    if isinstance(value, str) and name != "messages":
        context = fields.get("input") or fields.get("context")
        return f"{value}\n\n{context}" if context and name in _FIELDS[2:4] else value
    if isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value):
        # The last reply, if the file has one, is the adapter's to give.
        return value[:-1] if len(value) > 1 and value[-1]["role"] == "assistant" else value
    raise InputError(f"{place} holds no prompt", _EXAMPLE)
