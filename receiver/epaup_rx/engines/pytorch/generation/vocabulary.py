"""A version's tokenizer, chat template and end tokens: the adapter's own, or else the base's."""

import contextlib
import fnmatch
import functools
import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from epaup.errors import InputError, RefusedError
from epaup.formats.base_model import find_base
from epaup.formats.chat import CHAT_FILES, ChatFormat, as_token_ids, read_chat_format
from epaup.formats.conversation import GREETING, Message, Template
from epaup.formats.pretrained import load_pretrained
from epaup_rx.engines.pytorch.generation.templates import Renderer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_FILES = (*_VOCABULARY_FILES, "merges.txt", "added_tokens.json", *CHAT_FILES)
_REMEMBERED = 4
_SAVE_AGAIN = "save the tokenizer again, or publish without its files"

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class BaseVocabulary:
    """Each part is read when it is first needed, since a caller with a module may need none."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self._name:
            return None
        try:
            tokenizer = load_pretrained(AutoTokenizer, self._name, "")
        except InputError:
            return None
        # Given a folder with no vocabulary, transformers makes up an empty one.
        folder = find_base(self._name)
        return None if folder and not _has_vocabulary(folder) else tokenizer

    @functools.cached_property
    def template(self) -> str | None:
        template = getattr(self.tokenizer, "chat_template", None)
        if isinstance(template, dict):
            template = template.get("default")
        folder = find_base(self._name)
        if not template and folder:  # A multimodal model keeps it with its processor.
            template = read_chat_format(folder).templates.get("default")
        return template

    @functools.cached_property
    def steps(self) -> Counter[str]:
        """Of its tokenizer as it was saved, and as transformers has rebuilt it."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        steps = _risky_steps(json.loads(backend.to_str())) if backend else Counter()
        folder = find_base(self._name)
        return steps | _saved_steps(folder) if folder else steps


@dataclass(frozen=True)
class Vocabulary:
    base: BaseVocabulary
    renderer: Renderer
    chat: ChatFormat
    """What the adapter's folder says."""
    own_tokenizer: Any = None
    template: str | None = None
    """The adapter's own, which only `renderer` may run."""

    def require_tokenizer(self) -> Any:
        tokenizer = self.base.tokenizer if self.own_tokenizer is None else self.own_tokenizer
        if tokenizer is None:
            raise InputError(
                "neither the adapter nor the base model has a tokenizer",
                "save one in the folder of either",
            )
        return tokenizer

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """Beside those of the base's generation config."""
        tokenizer = self.require_tokenizer()
        ends = self.chat.end_tokens | as_token_ids(tokenizer.eos_token_id)
        named = [self.chat.special_tokens.get("eos_token")]
        if self.own_tokenizer is not None and not self.template:
            named.append(getattr(self.base.tokenizer, "eos_token", None))
        for text in filter(None, named):
            token = tokenizer.convert_tokens_to_ids(text)
            # A text that the tokenizer lacks becomes its unknown token.
            if token is not None and tokenizer.convert_ids_to_tokens(token) == text:
                ends |= {token}
        return ends

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """A chat as a prompt. With a `template`, call it on the renderer's thread."""
        variables = {**self.chat.special_tokens, **variables}
        return self._template.render(messages, variables, opened=True)

    @functools.cached_property
    def _template(self) -> Template:
        tokenizer = self.require_tokenizer()
        if source := self.template:
            tokens = tokenizer.special_tokens_map
            return Template(
                source, lambda chat, given: self.renderer.render(source, chat, tokens | given)
            )
        if not self.base.template:
            raise InputError(
                "neither the adapter nor the base model has a chat template",
                "use /v1/completions, or publish the adapter with a chat_template.jinja",
            )
        return Template.run_by(tokenizer, self.base.template)


class Vocabularies:
    """The steps of a training run all bring the same tokenizer, which is loaded once."""

    def __init__(self, base: str, eager: bool) -> None:
        self._base = BaseVocabulary(base)
        self._base_template = self._base.template if eager else None
        self._known: deque[tuple[dict[Path, bytes], Vocabulary]] = deque(maxlen=_REMEMBERED)
        self._renderer = Renderer()
        self.of_base = Vocabulary(self._base, self._renderer, ChatFormat())

    def find(self, folder: Path) -> Vocabulary:
        files = _tokenizer_files(folder)
        for known, vocabulary in list(self._known):
            if known == files:
                return vocabulary
        vocabulary = self._read(folder)
        if vocabulary.template:
            # It may rightly turn down a bare greeting, but not pass a limit.
            with contextlib.suppress(InputError):
                self._renderer.thread.submit(vocabulary.render, GREETING, {}).result()
        self._known.append((files, vocabulary))
        return vocabulary

    def close(self) -> None:
        self._renderer.close()

    def _read(self, folder: Path) -> Vocabulary:
        try:
            chat = read_chat_format(folder)
            tokenizer = self._load_tokenizer(folder) if _has_vocabulary(folder) else None
        except (InputError, ValueError, TypeError, LookupError, AttributeError) as error:
            reason = " ".join(str(error.__cause__ or error).split())
            message = f"the adapter's tokenizer cannot be loaded: {reason:.200}"
            raise RefusedError(message, _SAVE_AGAIN) from error
        template = chat.templates.get("default")
        # Most are the base's, saved with its tokenizer, and need not queue for the renderer.
        if template == self._base_template:
            template = None
        return Vocabulary(self._base, self._renderer, chat, tokenizer, template)

    def _load_tokenizer(self, folder: Path) -> Any:
        # Checked first, since loading runs the steps on the added tokens.
        steps = _saved_steps(folder)
        if steps and self._base.tokenizer is not None and steps - self._base.steps:
            foreign = min(steps - self._base.steps)
            raise RefusedError(
                f"the adapter's tokenizer has a step that the base's lacks: {foreign:.200}",
                "start from the base's tokenizer and only add tokens, or publish without its files",
            )
        return load_pretrained(AutoTokenizer, str(folder), _SAVE_AGAIN)


def _tokenizer_files(folder: Path) -> dict[Path, bytes]:
    names = (path.relative_to(folder) for path in folder.rglob("*"))
    return {name: (folder / name).read_bytes() for name in names if _is_tokenizer_file(name)}


def _is_tokenizer_file(name: Path) -> bool:
    return any(fnmatch.fnmatchcase(name.as_posix(), pattern) for pattern in _FILES)


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def _saved_steps(folder: Path) -> Counter[str]:
    steps: Counter[str] = Counter()
    for path in folder.glob("tokenizer*.json"):
        steps |= _risky_steps(json.loads(path.read_bytes()))
    return steps


def _risky_steps(tokenizer: Mapping[str, Any]) -> Counter[str]:
    """Each step that rewrites by a pattern or a table, or repeats a kind, in a form to compare.

    A regular expression can backtrack for hours, and forty steps that each double the text fill any
    machine. They run inside the receiver, so an adapter may bring only those that the base has too.
    """
    risky: Counter[str] = Counter()
    for stage in _STAGES:
        kinds = set()
        for step in _flatten(tokenizer.get(stage)):
            kind = step.get("type")
            if not _swaps_a_character(step) and (
                kind in kinds or not kind or step.keys() & {"pattern", "precompiled_charsmap"}
            ):
                rule = [step.get(key) for key in ("pattern", "content", "precompiled_charsmap")]
                risky[f"{stage} {kind} {json.dumps(rule)}"] += 1
            kinds.add(kind)
    return risky


def _flatten(step: Any) -> Iterator[Mapping[str, Any]]:
    if step is None:
        return
    # The library reads a sequence by its list's name, with or without a `type`.
    lists = step.keys() & {"normalizers", "pretokenizers", "processors", "decoders"}
    for name in lists:
        for inner in step[name]:
            yield from _flatten(inner)
    if step.get("type") != "Sequence":
        yield step


def _swaps_a_character(step: Mapping[str, Any]) -> bool:
    """As for SentencePiece's spaces, which versions of transformers write in different ways."""
    found = step.get("pattern", {}).get("String", "")
    return step.get("type") == "Replace" and len(found) == 1 and len(step["content"]) <= 1
