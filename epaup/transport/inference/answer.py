"""What is sent back to a client: an engine's answer, or an error."""

import json
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

from epaup.errors import (
    EpaupError,
    GoneError,
    InputError,
    NotFoundError,
    RefusedError,
    ScopeError,
    TokenError,
)

EVENT_STREAM = "text/event-stream"
VERSION_HEADER = "x-epaup-version"
DIGEST_HEADER = "x-epaup-digest"


@dataclass(frozen=True)
class Answer:
    """A response whose `model` is the release's label. Whoever gets it must close `body`."""

    status: int
    content_type: str
    body: AsyncGenerator[bytes, None]
    headers: Mapping[str, str] = field(default_factory=dict)
    """Any others that the client should see, in lower case."""

    @property
    def is_stream(self) -> bool:
        return self.content_type.startswith(EVENT_STREAM)


class TooLargeError(InputError):
    """A request is past a limit."""


class NotYetError(NotFoundError):
    """A version that may still come. Its 404 has a Retry-After header."""


class ClientGoneError(Exception):
    """There is nobody left to answer."""


# The first that fits counts.
_STATUSES: list[tuple[type[EpaupError], int]] = [
    (TooLargeError, 413),
    (InputError, 400),
    (TokenError, 401),
    (ScopeError, 403),
    (GoneError, 410),
    (RefusedError, 410),
    (NotFoundError, 404),
]


def http_status(error: Exception) -> int:
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return status
    if type(error) is not EpaupError and isinstance(error, EpaupError | OSError):
        return 503
    return 500


async def whole(content: bytes) -> AsyncGenerator[bytes, None]:
    """The body of an answer that is not streamed."""
    yield content


def error_body(status: int, error: EpaupError) -> bytes:
    """An error as OpenAI's clients read it."""
    fields = {
        "message": error.line,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": None,
        "code": error.status.lower(),
    }
    return json.dumps({"error": fields}).encode()
