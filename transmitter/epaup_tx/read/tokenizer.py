"""A trainer's tokenizer, which ships with a live adapter if it is not the base's."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.formats.base_model import find_base
from epaup.formats.pretrained import load_pretrained
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import snapshot
from epaup_tx.read.saved.companions import companions


def is_tokenizer(candidate: Any) -> bool:
    """Or a processor that holds one."""
    return hasattr(_inner(candidate), "get_vocab")


def check_tokenizer(tokenizer: Any) -> None:
    if not is_tokenizer(tokenizer):
        raise InputError(
            f"a {type(tokenizer).__name__} is not a tokenizer",
            "give one of transformers' tokenizers, or a processor that has one",
        )


class SavedTokenizer:
    """A copy, so that another thread can ship it while the trainer uses its own."""

    def __init__(self, tokenizer: Any) -> None:
        self._original = tokenizer
        self._settings = _settings(tokenizer)
        self._vocabulary = _vocabulary(tokenizer)
        self._matches: dict[str, bool] = {}
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            self._files = {name: snapshot(data) for name, data in companions(Path(folder)).items()}

    def is_copy_of(self, tokenizer: Any) -> bool:
        return tokenizer is self._original and _settings(tokenizer) == self._settings

    def add_to(self, adapter: Adapter) -> Adapter:
        """The base's own is left out, since each step would have to hash its megabytes."""
        if adapter.base not in self._matches:
            self._matches[adapter.base] = self._is_that_of(adapter.base)
        if self._matches[adapter.base]:
            return adapter
        change = "added the tokenizer, since the base is not known to have the same"
        return dataclasses.replace(
            adapter, files={**adapter.files, **self._files}, changes=(*adapter.changes, change)
        )

    def _is_that_of(self, base: str) -> bool:
        folder = find_base(base)
        if folder is None:
            return False
        try:
            theirs = load_pretrained(type(self._original), str(folder), "")
        except InputError:
            return False
        return _settings(theirs) == self._settings and _vocabulary(theirs) == self._vocabulary


def _inner(tokenizer: Any) -> Any:
    return tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", None)


def _settings(tokenizer: Any) -> tuple[Any, ...]:
    """What trainers change that bears on an answer. Padding does not."""
    inner = _inner(tokenizer)
    template = getattr(tokenizer, "chat_template", None)
    return repr(template), inner.bos_token, inner.eos_token, len(inner.get_added_vocab())


def _vocabulary(tokenizer: Any) -> dict[str, int]:
    return dict(_inner(tokenizer).get_vocab())
