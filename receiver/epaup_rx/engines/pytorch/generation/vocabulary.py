"""A version's tokenizer, chat template and end tokens: the adapter's own, or else the base's."""

import contextlib
import functools
import json
import operator
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from epaup.errors import InputError, RefusedError
from epaup.formats.base_model import find_base
from epaup_rx.engines.pytorch.generation.pipeline import risky_steps
from epaup_rx.engines.pytorch.generation.request import Messages
from epaup_rx.engines.pytorch.generation.templates import Renderer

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
_REMEMBERED = 4
_GREETING = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Callable[[], Any]
    template: str | None
    """The adapter's own, which only `renderer` may run."""
    end_tokens: frozenset[int]
    """Those that the adapter's generation_config.json adds to the base's."""
    renderer: Renderer

    def require_tokenizer(self) -> Any:
        if (tokenizer := self.tokenizer()) is None:
            raise InputError(
                "neither the adapter nor the base model has a tokenizer",
                "save one in the folder of either",
            )
        return tokenizer

    def render(self, messages: Messages) -> str:
        """A chat as a prompt. With a `template`, call it on the renderer's thread."""
        tokenizer = self.require_tokenizer()
        if self.template:
            return self.renderer.render(self.template, messages, tokenizer.special_tokens_map)
        if not (template := _default_template(tokenizer)):
            raise InputError(
                "neither the adapter nor the base model has a chat template",
                "use /v1/completions, or publish the adapter with a chat_template.jinja",
            )
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        try:
            return str(tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template may fail in any way that Python can.
            raise InputError(f"the chat template refuses these messages: {error}") from error


class Vocabularies:
    """The steps of a training run all bring the same tokenizer, which is loaded once."""

    def __init__(self, base: str, eager: bool) -> None:
        self._base = functools.cache(functools.partial(_base_tokenizer, base))
        self._base_steps = functools.cache(lambda: _steps_of(self._base(), find_base(base)))
        self._known: deque[tuple[dict[str, bytes], Vocabulary]] = deque(maxlen=_REMEMBERED)
        self._base_template = _default_template(self._base()) if eager else None
        self._renderer = Renderer()
        self.of_base = Vocabulary(self._base, None, frozenset(), self._renderer)

    def find(self, folder: Path) -> Vocabulary:
        present = {path.name for path in folder.iterdir()}
        files = {name: (folder / name).read_bytes() for name in _FILES if name in present}
        for known, vocabulary in list(self._known):
            if known == files:
                return vocabulary
        try:
            vocabulary = self._read(folder, files)
        except RefusedError:
            raise
        except Exception as error:  # The tokenizers library raises a bare Exception.
            raise RefusedError(
                f"the adapter's tokenizer cannot be loaded: {' '.join(str(error).split()):.200}",
                "save the tokenizer again, or publish without its files",
            ) from error
        if vocabulary.template:
            # It may rightly turn down a bare greeting, but not pass a limit.
            with contextlib.suppress(InputError):
                self._renderer.thread.submit(vocabulary.render, _GREETING).result()
        self._known.append((files, vocabulary))
        return vocabulary

    def close(self) -> None:
        self._renderer.close()

    def _read(self, folder: Path, files: dict[str, bytes]) -> Vocabulary:
        ends = as_tokens(json.loads(files.get("generation_config.json", "{}")).get("eos_token_id"))
        if files.keys() & _VOCABULARY_FILES:
            self._check_steps(folder)
            own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            template = _default_template(own)
            # Most are the base's, saved with its tokenizer, and need not queue for the renderer.
            template = None if template == self._base_template else template
            return Vocabulary(lambda: own, template, ends, self._renderer)
        template = json.loads(files.get("tokenizer_config.json", "{}")).get("chat_template")
        if "chat_template.jinja" in files:
            template = files["chat_template.jinja"].decode("utf-8-sig")
        template = template if isinstance(template, str) else None
        return Vocabulary(self._base, template, ends, self._renderer)

    def _check_steps(self, folder: Path) -> None:
        """Before it is loaded, since loading runs them on the added tokens."""
        if not (steps := _steps_of(None, folder)) or self._base() is None:
            return
        if foreign := steps - self._base_steps():
            raise RefusedError(
                f"the adapter's tokenizer has a step that the base's lacks: {min(foreign):.200}",
                "start from the base's tokenizer and only add tokens, or publish without its files",
            )


def as_tokens(value: Any) -> frozenset[int]:
    """A config's `eos_token_id`, which is nothing, one token or several."""
    values = value if isinstance(value, list) else [value]
    return frozenset(token for token in values if isinstance(token, int))


def _steps_of(loaded: Any, folder: Path | None) -> Counter[str]:
    """Of a tokenizer as it was saved, and as transformers has rebuilt it."""
    texts = [path.read_bytes() for path in folder.glob("tokenizer*.json")] if folder else []
    if backend := getattr(loaded, "backend_tokenizer", None):
        texts.append(backend.to_str())
    return functools.reduce(operator.or_, (risky_steps(json.loads(t)) for t in texts), Counter())


def _default_template(tokenizer: Any) -> str | None:
    template = getattr(tokenizer, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    return template if isinstance(template, str) else None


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
