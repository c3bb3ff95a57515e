"""How many tokens an answer took, read from its bytes as they pass."""

import re

from epaup.transport.inference.request import ModelRequest
from epaup.transport.inference.routes import OPENAI_ROUTES

_ROUTES_THAT_MUST_BE_ASKED = (*OPENAI_ROUTES, "/inference/v1/generate")

# Generated text cannot match these: inside a JSON string every quote is escaped.
_USAGE = re.compile(rb'"usage": ?\{')
_COUNT = re.compile(rb'"(prompt|input|completion|output)_tokens": ?([0-9]{1,12})[,}]')
_USAGE_EVENT = re.compile(rb'^data: (?=.*"choices": ?\[\])(?=.*"usage": ?\{).*\n?\n?', re.M)
_LONGEST_USAGE = 1000
_KINDS = {
    b"prompt": "prompt",
    b"input": "prompt",
    b"completion": "completion",
    b"output": "completion",
}


def ask_for_usage(request: ModelRequest) -> ModelRequest:
    """A stream tells its usage only if asked. Gives the same request if it needs no change."""
    if request.path not in _ROUTES_THAT_MUST_BE_ASKED or request.get("stream") is not True:
        return request
    options = request.get("stream_options") or {}
    if not isinstance(options, dict) or options.get("include_usage"):
        return request
    # Without include_usage, vLLM ignores the client's continuous_usage_stats too.
    options.pop("continuous_usage_stats", None)
    return request.with_fields(stream_options={**options, "include_usage": True})


def without_usage_event(chunk: bytes) -> bytes:
    """That event has no choices, which would break a client that did not ask for it."""
    return _USAGE_EVENT.sub(b"", chunk)


def tokens_in(chunk: bytes) -> dict[str, int]:
    """The prompt's and the completion's tokens so far, where the chunk tells them."""
    tokens: dict[str, int] = {}
    for usage in _USAGE.finditer(chunk):
        for word, count in _COUNT.findall(chunk, usage.end(), usage.end() + _LONGEST_USAGE):
            kind = _KINDS[word]
            tokens[kind] = max(tokens.get(kind, 0), int(count))
    return tokens
