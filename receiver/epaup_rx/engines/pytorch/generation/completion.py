"""A request's prompts in, its choices out, a token at a time."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from epaup.errors import InputError
from epaup.formats.chat import as_token_ids
from epaup.formats.conversation import text_of
from epaup_rx.engines.pytorch.generation.generate import (
    NextToken,
    adapter_option,
    base_of,
    generate,
    new_generator,
)
from epaup_rx.engines.pytorch.generation.request import Request
from epaup_rx.engines.pytorch.generation.vocabulary import Vocabulary

_CONTEXT_TOKENS = 4

_USUAL_CONTEXT = 4096
# Far above any tokenizer's average, so that a huge prompt is refused without tokenizing it.
_CHARACTERS_PER_TOKEN = 32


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
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str, last: bool) -> str:
        text = self._held + text
        places = [text.index(stop) for stop in self._stops if stop in text]
        if places:
            self.found = True
            return text[: min(places)]
        cut = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


@dataclass(frozen=True)
class ChoiceDelta:
    """What one token adds to one choice."""

    choice: int
    step: NextToken
    text: str
    finish_reason: str | None


def with_prompt(model: Any, vocabulary: Vocabulary, chat: Request) -> Request:
    """A chat, with its messages written out as the prompt."""
    characters = sum(len(text_of(message)) + 1 for message in chat.messages)
    _check_length(
        max(len(chat.messages), characters // _CHARACTERS_PER_TOKEN), context_length(model)
    )
    return replace(chat, prompts=[vocabulary.render(chat.messages, chat.variables)])


class Completion:
    """Raises InputError, before any token is made, for a request that this model cannot take."""

    def __init__(self, model: Any, vocabulary: Vocabulary, request: Request) -> None:
        base = base_of(model)
        generates = hasattr(base, "can_generate") and base.can_generate()
        needs_task = adapter_option(model, "n_tasks") or adapter_option(model, "num_tasks")
        if not generates or needs_task:
            raise InputError(
                f"a {type(base).__name__} with this adapter cannot complete text alone",
                "run it through the SDK, as `adapter.model`",
            )
        self._model = model
        self._request = request
        self.tokenizer = vocabulary.require_tokenizer()
        self._ends = vocabulary.end_tokens | as_token_ids(base.generation_config.eos_token_id)
        self._seq2seq = base.config.is_encoder_decoder
        self._size = base.config.get_text_config().vocab_size
        self._context = context_length(model)
        self.prompts = [self._encode(prompt) for prompt in request.prompts]
        if any(token >= self._size for token in request.sampling.logit_bias):
            raise InputError(f"logit_bias names a token outside this model's {self._size:,}")

    def deltas(self) -> Iterator[ChoiceDelta]:
        generator = new_generator(self._request.sampling.seed)
        n = self._request.n
        for choice in range(len(self.prompts) * n):
            yield from self._choice(choice, self.prompts[choice // n], generator)

    def _choice(
        self, index: int, prompt: list[int], draws: torch.Generator
    ) -> Iterator[ChoiceDelta]:
        request = self._request
        continues = not (request.messages or self._seq2seq)
        words = Detokenizer(self.tokenizer, prompt if continues else [])
        stops = StopFinder(request.stop)
        most = request.max_tokens or self._room(prompt)
        for count, step in enumerate(generate(self._model, prompt, request.sampling, draws), 1):
            ended = step.token in self._ends
            last = ended or count == most
            text = "" if ended else words.add(step.token)
            if last:
                text += words.rest()
            text = stops.add(text, last)
            reason = None
            if ended or stops.found:
                reason = "stop"
            elif last:
                reason = "length"
            yield ChoiceDelta(index, step, text, reason)
            if reason:
                return

    def _room(self, prompt: list[int]) -> int:
        return self._context - (1 if self._seq2seq else len(prompt))

    def _encode(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            _check_length(len(prompt) // _CHARACTERS_PER_TOKEN, self._context)
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise InputError("the prompt holds half of a surrogate pair") from None
            # A chat template has written the special tokens already.
            special = not self._request.messages
            prompt = self.tokenizer.encode(prompt, add_special_tokens=special, verbose=False)
        tokens = [int(token) for token in prompt or as_token_ids(self.tokenizer.bos_token_id)]
        _check_length(len(tokens), self._context)
        if not tokens:
            raise InputError("the prompt is empty")
        if not 0 <= min(tokens) <= max(tokens) < self._size:
            raise InputError(f"the prompt has a token outside this model's {self._size:,}")
        wanted = self._request.max_tokens or 1
        if wanted > self._room(tokens):
            raise InputError(
                f"{len(tokens):,} tokens of prompt and {wanted:,} of answer are more than "
                f"this model's context of {self._context:,}",
                "shorten the prompt, or lower max_tokens",
            )
        return tokens


def context_length(model: Any) -> int:
    """The most tokens that a prompt and its answer can have together."""
    config = base_of(model).config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
    return int(positions - (adapter_option(model, "num_virtual_tokens") or 0))


def _check_length(tokens: int, context: int) -> None:
    if tokens > context:
        raise InputError(
            f"the prompt is longer than this model's context of {context:,} tokens", "shorten it"
        )
