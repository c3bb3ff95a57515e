"""Text to tokens and back, with the adapter's own tokenizer and chat template if it has them."""

import functools
import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from epaup.base import find_base
from epaup.errors import InputError, RefusedError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
)
_REMEMBERED, _CONTEXT_TOKENS = 4, 4


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Callable[[], Any]
    template: str | None = None
    """A chat template that came without a tokenizer."""
    end_tokens: frozenset[int] = frozenset()
    """Those that the adapter's generation_config.json adds to the base's."""


class Vocabularies:
    """The steps of a training run all bring the same tokenizer, which is loaded once."""

    def __init__(self, base: str, eager: bool) -> None:
        self._base = functools.cache(functools.partial(_base_tokenizer, base))
        self._known: deque[tuple[dict[str, bytes], Vocabulary]] = deque(maxlen=_REMEMBERED)
        if eager:
            self._base()

    def find(self, folder: Path) -> Vocabulary:
        present = {path.name for path in folder.iterdir()}
        files = {name: (folder / name).read_bytes() for name in _FILES if name in present}
        for known, vocabulary in self._known:
            if known == files:
                return vocabulary
        try:
            vocabulary = self._read(folder, files)
        except Exception as error:  # The tokenizers library raises a bare Exception.
            raise RefusedError(
                f"the adapter's tokenizer cannot be loaded: {' '.join(str(error).split()):.200}",
                "save the tokenizer again, or publish without its files",
            ) from error
        self._known.append((files, vocabulary))
        return vocabulary

    def _read(self, folder: Path, files: dict[str, bytes]) -> Vocabulary:
        ends = as_tokens(json.loads(files.get("generation_config.json", "{}")).get("eos_token_id"))
        if files.keys() & _VOCABULARY_FILES:
            own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return Vocabulary(lambda: own, None, ends)
        template = json.loads(files.get("tokenizer_config.json", "{}")).get("chat_template")
        if "chat_template.jinja" in files:
            template = files["chat_template.jinja"].decode("utf-8-sig")
        return Vocabulary(self._base, template if isinstance(template, str) else None, ends)


class Detokenizer:
    """Each token's text as it comes. A token's text depends on its neighbours."""

    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        self._window = list(before[-_CONTEXT_TOKENS:])
        self._shown = len(self._window)

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self.rest()
        # Half a character waits for its other bytes.
        if not text or text.endswith("\ufffd"):
            return ""
        del self._window[: self._shown]
        self._shown = len(self._window)
        return text

    def rest(self) -> str:
        shown = self._decode(self._window[: self._shown])
        return str(self._decode(self._window)[len(shown) :])


class StopFinder:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def add(self, text: str, last: bool) -> str:
        text = self._held + text
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(places)]
        open_from = (
            start
            for start in range(len(text))
            if not last and any(stop.startswith(text[start:]) for stop in self._stops)
        )
        cut = next(open_from, len(text))
        self._held = text[cut:]
        return text[:cut]


def as_tokens(value: Any) -> frozenset[int]:
    """A config's `eos_token_id`, which is nothing, one token or several."""
    values = value if isinstance(value, list) else [value]
    return frozenset(token for token in values if isinstance(token, int))


def require_tokenizer(vocabulary: Vocabulary) -> Any:
    if (tokenizer := vocabulary.tokenizer()) is None:
        raise InputError(
            "neither the adapter nor the base model has a tokenizer",
            "save one in the folder of either",
        )
    return tokenizer


def _base_tokenizer(name: str) -> Any:
    if not name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None
    # Given a folder with no vocabulary, transformers makes up an empty one.
    folder = find_base(name)
    if folder and not any((folder / file).is_file() for file in _VOCABULARY_FILES):
        return None
    return tokenizer
