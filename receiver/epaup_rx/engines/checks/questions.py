"""The requests with which an engine is probed, and how their answers are compared."""

import base64
import math
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from epaup.errors import UnavailableError
from epaup.transport.inference.client import Response, complaint
from epaup_rx.engines.upstream import Upstream

_IMAGE_SIDE = 64


class Question(NamedTuple):
    """A request for one token's log-probabilities. It lacks only the choice of a model."""

    route: str
    body: Mapping[str, Any]


Ask = Callable[[Question], Response]
"""Puts a question to one model in an engine."""

Scores = dict[Any, float]
"""The log-probabilities of the likeliest tokens, or the values of an embedding."""

# Token ids, which every model has, so that no tokenizer can fold the prompt into one token.
_TOKENS = list(range(40, 48))
ABOUT_TEXT = Question(
    "/v1/completions", {"prompt": _TOKENS, "max_tokens": 1, "temperature": 0, "logprobs": 5}
)
_ABOUT_POOLED_TEXT = Question("/pooling", {"input": _TOKENS})


def ask_server(server: Upstream, model: str, question: Question, timeout: float) -> Response:
    """A vLLM that embeds or classifies has no completions, and is asked for its vector instead."""
    response = server.call(question.route, {**question.body, "model": model}, timeout=timeout)
    if response.status_code == 404 and question is ABOUT_TEXT:
        return ask_server(server, model, _ABOUT_POOLED_TEXT, timeout)
    return response


def about_an_image() -> Question:
    url = f"data:image/png;base64,{base64.b64encode(_gradient_png()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    messages = [{"role": "user", "content": content}]
    return Question("/v1/chat/completions", {"messages": messages, **options})


def takes_templates(ask: Ask) -> bool:
    """Whether a chat's own template is used. If so, a longer one makes a longer prompt."""
    lengths = set()
    for template in ("a", "a b c d e f g h"):
        body = {
            "messages": [{"role": "user", "content": "a"}],
            "max_tokens": 1,
            "chat_template_kwargs": {"chat_template": template},
        }
        response = ask(Question("/v1/chat/completions", body))
        if response.status_code >= 500:
            raise _failed(response)
        try:
            lengths.add(response.json()["usage"]["prompt_tokens"])
        except (ValueError, LookupError, TypeError):
            return False
    return len(lengths) == 2


def read_scores(response: Response) -> Scores:
    """Raises UnavailableError for an answer that has none."""
    if not response.is_success:
        if "not JSON compliant" in response.text:  # How a server fails to write NaN.
            return {"": math.nan}
        raise _failed(response)
    try:
        top = _scores_in(response.json())
    except (ValueError, LookupError, TypeError, AttributeError):
        top = {}
    if not top:
        raise UnavailableError(
            "the engine's answer to a probe has no log-probabilities",
            "check that its settings allow `logprobs: 5`",
        )
    return {token: math.nan if value is None else value for token, value in top.items()}


def is_finite(answer: Scores) -> bool:
    return all(math.isfinite(value) for value in answer.values())


def distance(first: Scores, second: Scores) -> float:
    """The largest change of a token. One that an answer lacks counts as its least likely."""
    if not (is_finite(first) and is_finite(second)):
        return math.inf
    first_least, second_least = min(first.values()), min(second.values())
    changes = [
        abs(first.get(token, first_least) - second.get(token, second_least))
        for token in first | second
    ]
    return max(changes)


def _scores_in(answer: dict[str, Any]) -> Scores:
    if "data" in answer:
        vector = np.array(answer["data"][0]["data"], np.float64).reshape(-1)
        largest = np.abs(vector).max() or 1.0
        return dict(enumerate((vector / largest).tolist()))
    # Completions and chats have a layout each.
    found = answer["choices"][0]["logprobs"]
    if "content" not in found:
        return dict(found["top_logprobs"][0])
    entries = found["content"][0]["top_logprobs"]
    return {entry.get("id", entry.get("token")): entry["logprob"] for entry in entries}


def _failed(response: Response) -> UnavailableError:
    return UnavailableError(f"the engine failed a probe: {complaint(response)}", "read its log")


def _gradient_png() -> bytes:
    pixels = bytearray()
    for y in range(_IMAGE_SIDE):
        pixels.append(0)  # The row is not filtered.
        for x in range(_IMAGE_SIDE):
            pixels += bytes([4 * x, 4 * y, 4 * (x ^ y)])
    header = struct.pack(">II5B", _IMAGE_SIDE, _IMAGE_SIDE, 8, 2, 0, 0, 0)  # 8-bit RGB.
    png = b"\x89PNG\r\n\x1a\n"
    for kind, data in [(b"IHDR", header), (b"IDAT", zlib.compress(pixels)), (b"IEND", b"")]:
        checksum = zlib.crc32(kind + data)
        png += struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)
    return png
