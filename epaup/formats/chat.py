"""The chat template and end tokens in a model's or an adapter's folder, however they were saved."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from epaup.errors import InputError
from epaup.limits import LIMITS, check_limit

CHAT_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
"""Patterns for everything that `read_chat_format` reads."""

_SPECIAL_TOKENS = ("bos_token", "eos_token")
_SAVE_AGAIN = "save the tokenizer again, or publish without that file"


@dataclass(frozen=True)
class ChatFormat:
    """Each part is empty if the folder does not give it."""

    templates: Mapping[str, str] = field(default_factory=dict)
    """By name. Chats use "default", or "tool_use" if there is one and they have tools."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """The text of "bos_token" and "eos_token", which a template may insert."""
    end_tokens: frozenset[int] = frozenset()
    """Those of generation_config.json. The tokenizer's "eos_token" ends an answer too."""


def read_chat_format(folder: Path) -> ChatFormat:
    """Raises InputError for a file that cannot be read. No template is run."""
    tokenizer = _read_json(folder / "tokenizer_config.json")
    named_tokens = _read_json(folder / "special_tokens_map.json") | tokenizer
    special_tokens = {}
    for name in _SPECIAL_TOKENS:
        token = named_tokens.get(name)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            special_tokens[name] = token
    ends = _read_json(folder / "generation_config.json").get("eos_token_id")
    return ChatFormat(_templates(folder, tokenizer), special_tokens, as_token_ids(ends))


def as_token_ids(value: Any) -> frozenset[int]:
    """A config's `eos_token_id`, which is nothing, one token or several."""
    values = value if isinstance(value, list) else [value]
    return frozenset(token for token in values if type(token) is int)


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """Only this much is decoded. The vocabulary beside it is many megabytes."""

    added_tokens: list[_AddedToken] = []


def special_token_id(folder: Path, text: str) -> int | None:
    """The id of a special token, if the folder's tokenizer files give it."""
    listed = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if isinstance(listed, dict):
        for number, token in listed.items():
            if number.isdecimal() and isinstance(token, dict) and token.get("content") == text:
                return int(number)
    path = folder / "tokenizer.json"
    if not path.is_file():
        return None
    try:
        added = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile).added_tokens
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path.name} cannot be read: {error}", _SAVE_AGAIN) from None
    return next((token.id for token in added if token.content == text), None)


def _templates(folder: Path, tokenizer: dict[str, Any]) -> dict[str, str]:
    """From the first place that has any, in the order in which transformers looks."""
    legacy = _by_name(_read_json(folder / "chat_template.json"))
    if legacy:
        return legacy
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: _read_text(path) for name, path in files.items()}
    return _by_name(_read_json(folder / "processor_config.json")) or _by_name(tokenizer)


def _by_name(config: dict[str, Any]) -> dict[str, str]:
    """A config holds one template, a table of them, or a list of names and templates."""
    found = config.get("chat_template")
    if isinstance(found, list):
        entries = [entry for entry in found if isinstance(entry, dict)]
        found = {str(entry.get("name")): entry.get("template") for entry in entries}
    if not isinstance(found, dict):
        found = {"default": found}
    return {name: text for name, text in found.items() if text and isinstance(text, str)}


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(_read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON: {error}", _SAVE_AGAIN) from None
    if not isinstance(content, dict):
        raise InputError(f"{path.name} must hold one JSON object", _SAVE_AGAIN)
    return content


def _read_text(path: Path) -> str:
    check_limit(f"bytes in {path.name}", path.stat().st_size, LIMITS.config_bytes)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text", "save it as UTF-8") from None
