"""The name of an adapter's base, and whether that base has a row for each of its tokens."""

import json
import os
import re
from pathlib import Path

from epaup.base.completeness import SAVE_EMBEDDINGS, base_rows, whole_matrices
from epaup.base.view import describe_visible
from epaup.errors import InputError
from epaup.formats.base_model import SavedModel
from epaup.formats.model_names import HUB_ID, at_revision
from epaup.formats.safetensors import FileData, read_layout
from epaup.lora import WEIGHTS, Config
from epaup_tx.read.adapter import Adapter

# tokenizer.json lists its added tokens before its vocabulary, which can take 30 MB.
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*')
_OPENING_BYTES = 4 << 20


def base_name(config: Config, given: str | None) -> str:
    """The one that the user gave, or else the config's, at the revision that PEFT would load."""
    own = config.get("base_model_name_or_path") or ""
    return given if given and given != own else at_revision(own, config.get("revision"))


def check_base_name(name: str, role: str = "base") -> str:
    """Refuse a `--base` that can be neither a model's folder nor a Hub id."""
    name = os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
    if SavedModel.visible(name):
        return name
    if HUB_ID.fullmatch(name) and not Path(name.partition("/")[0]).exists():
        return name
    problem = "has no config.json" if name and os.path.lexists(name) else "does not exist"
    raise InputError(
        f"the {role} model {name!r} {problem}", "give a model's folder, or its Hub id as org/name"
    )


def check_tokenizer(adapter: Adapter) -> None:
    """Refuse a tokenizer with new tokens for which no embedding has a row."""
    tokenizer, base = adapter.files.get("tokenizer.json"), describe_visible(adapter.base)
    if not (tokenizer and base.files and base.files.tensors and base_rows(base)):
        return
    whole = whole_matrices(read_layout(adapter.files[WEIGHTS]).tensors)
    rows = max([base_rows(base), *whole.values()])
    beyond = {token: number for token, number in _added_tokens(tokenizer) if number >= rows}
    # Some bases have such tokens of their own, and padding is often added but never looked up.
    if beyond and (base.files.folder / "tokenizer.json").is_file():
        own = dict(_added_tokens(base.files.folder / "tokenizer.json"))
        beyond = {token: number for token, number in beyond.items() if token not in own}
    for token, number in beyond.items():
        if "pad" not in token.lower():
            raise InputError(
                f"the tokenizer gives {token!r} the id {number:,}, but the embedding has only "
                f"{rows:,} rows: the grown vocabulary was not saved",
                SAVE_EMBEDDINGS,
            )


def _added_tokens(file: FileData) -> list[tuple[str, int]]:
    """Each added token and its id. A file that says otherwise is its own loader's to judge."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            file = opened.read(_OPENING_BYTES)
    text = bytes(file[:_OPENING_BYTES]).decode(errors="replace")
    start = _ADDED_TOKENS.search(text)
    if not start:
        return []
    try:
        tokens, _ = json.JSONDecoder().raw_decode(text, start.end())
        return [(str(token["content"]), int(token["id"])) for token in tokens]
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        return []
