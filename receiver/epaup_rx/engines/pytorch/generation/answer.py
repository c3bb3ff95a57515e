"""A completion as OpenAI's responses, whole or streamed."""

import asyncio
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeVar

from epaup.errors import InputError
from epaup_rx.engines.protocol import Answer, Endpoint, error_body
from epaup_rx.engines.pytorch.generation.completion import ChoiceDelta, Completion, with_prompt
from epaup_rx.engines.pytorch.generation.request import Request, parse
from epaup_rx.engines.pytorch.generation.vocabulary import Vocabulary

T = TypeVar("T")


async def respond(
    model: Any,
    vocabulary: Vocabulary,
    label: str,
    endpoint: Endpoint,
    body: dict[str, Any],
    worker: Executor,
) -> Answer:
    try:
        request = parse(endpoint, body)
        if request.messages:
            thread = vocabulary.renderer.thread if vocabulary.template else worker
            request = await _run(thread, lambda: with_prompt(model, vocabulary, request))
        completion = await _run(worker, lambda: Completion(model, vocabulary, request))
    except InputError as error:
        return Answer(400, "application/json", _once(error_body(400, error)))
    writer = _Writer(label, request, completion)
    deltas = _deltas(completion, request, worker)
    if request.stream:
        return Answer(200, "text/event-stream", writer.events(deltas))
    return Answer(200, "application/json", _once(writer.whole([delta async for delta in deltas])))


async def _deltas(
    completion: Completion, request: Request, worker: Executor
) -> AsyncGenerator[ChoiceDelta, None]:
    """A token at a time on the worker, so that other requests get their turns."""
    made = completion.deltas()
    unfinished = len(completion.prompts) * request.n
    while unfinished:
        delta = await _run(worker, lambda: next(made))
        if delta.finish_reason:
            unfinished -= 1
        yield delta


async def _run(worker: Executor, work: Callable[[], T]) -> T:
    """When cancelled, this still waits for work that has begun: the lease must outlast it."""
    job = worker.submit(work)
    done = asyncio.wrap_future(job)
    try:
        return await asyncio.shield(done)
    finally:
        job.cancel()
        while not job.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])


async def _once(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


class _Writer:
    def __init__(self, label: str, request: Request, completion: Completion) -> None:
        self._request = request
        self._tokenizer = completion.tokenizer
        self._chat = bool(request.messages)
        self._prompt_tokens = sum(map(len, completion.prompts))
        self._tokens: Counter[int] = Counter()
        self._characters: Counter[int] = Counter()
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": label,
        }

    def whole(self, deltas: list[ChoiceDelta]) -> bytes:
        choices = [
            self._choice(list(run)) for _, run in groupby(deltas, lambda delta: delta.choice)
        ]
        return self._json(choices=choices, usage=self._usage())

    async def events(
        self, deltas: AsyncGenerator[ChoiceDelta, None]
    ) -> AsyncGenerator[bytes, None]:
        async for delta in deltas:
            yield b"data: %b\n\n" % self._json(choices=[self._choice([delta])])
        if self._request.stream_usage:
            yield b"data: %b\n\n" % self._json(choices=[], usage=self._usage())
        yield b"data: [DONE]\n\n"

    def _json(self, **fields: Any) -> bytes:
        return json.dumps(self._head | fields, separators=(",", ":")).encode()

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens.total(),
            "total_tokens": self._prompt_tokens + self._tokens.total(),
        }

    def _choice(self, deltas: Sequence[ChoiceDelta]) -> dict[str, Any]:
        """The next deltas of one choice: all of them, or in a stream one."""
        index = deltas[0].choice
        text = "".join(delta.text for delta in deltas)
        choice: dict[str, Any] = {"index": index}
        if self._chat:
            role = {} if self._tokens[index] else {"role": "assistant"}
            choice["delta" if self._request.stream else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        self._tokens[index] += len(deltas)
        wanted = self._request.sampling.logprobs is not None
        logprobs = self._chat_logprobs if self._chat else self._text_logprobs
        choice["logprobs"] = logprobs(deltas) if wanted else None
        return choice | {"finish_reason": deltas[-1].finish_reason}

    def _text_logprobs(self, deltas: Sequence[ChoiceDelta]) -> dict[str, Any]:
        steps = [delta.step for delta in deltas]
        offsets = []
        for delta in deltas:
            offsets.append(self._characters[delta.choice])
            self._characters[delta.choice] += len(delta.text)
        return {
            "tokens": [self._word(step.token) for step in steps],
            "token_logprobs": [step.logprob for step in steps],
            "top_logprobs": [
                {self._word(t): value for t, value in (*step.likeliest, (step.token, step.logprob))}
                for step in steps
            ],
            "text_offset": offsets,
        }

    def _chat_logprobs(self, deltas: Sequence[ChoiceDelta]) -> dict[str, Any]:
        content = []
        for delta in deltas:
            entry = self._chat_token(delta.step.token, delta.step.logprob)
            entry["top_logprobs"] = [self._chat_token(*pair) for pair in delta.step.likeliest]
            content.append(entry)
        return {"content": content}

    def _chat_token(self, token: int, logprob: float) -> dict[str, Any]:
        word = self._word(token)
        # Of a token that is part of a character, the text does not tell the bytes.
        raw = None if "\ufffd" in word else list(word.encode())
        return {"token": word, "logprob": logprob, "bytes": raw}

    def _word(self, token: int) -> str:
        return str(self._tokenizer.decode([token], clean_up_tokenization_spaces=False))
