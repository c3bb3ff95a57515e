"""What runs a release. The receiver owns the order: load, probe, switch, drain, unload, delete."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    from epaup.codec.expand import Embedding
    from epaup.errors import EpaupError
    from epaup_proto.v1.release_pb2 import Base
    from epaup_rx.engines.upstream import Upstream

Endpoint = Literal["completions", "chat/completions"]


@dataclass(frozen=True)
class StoredRelease:
    """A verified release in the store. Its folders outlive every engine's use of them."""

    name: str
    version: int
    digest: str
    base: Base
    path: Path
    """The release's own folder, which is read-only."""
    derived: Path
    """Where an engine may put a converted copy. Not made in advance; deleted with `path`."""
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What its publisher said of it, such as the training step."""

    @property
    def label(self) -> str:
        """What a response calls the version that answered."""
        return f"{self.name}@{self.version}"


class Loaded(Protocol):
    """A release inside an engine."""

    @property
    def engine_name(self) -> str:
        """What a request sent straight to the engine calls it. Empty for an in-process engine."""

    @property
    def detail(self) -> str:
        """A few words for status on how it is served."""


@dataclass(frozen=True)
class Answer:
    """An OpenAI response whose `model` is the release's label. The front always closes `body`."""

    status: int
    content_type: str
    body: AsyncGenerator[bytes, None]


def error_body(status: int, error: EpaupError) -> bytes:
    """An error as OpenAI's clients read it."""
    fields = {
        "message": error.line,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": None,
        "code": error.status.lower(),
    }
    return json.dumps({"error": fields}).encode()


L = TypeVar("L", bound=Loaded)


class Engine(Protocol[L]):
    """Raises RefusedError where retrying cannot help, and UnavailableError where it may.

    `load`, `probe`, `unload` and `lost` are called one at a time, from any thread, while
    answers are under way. An engine that sets `concurrent = True` lets them overlap, though
    never two for the same release, nor two calls of `lost`.

    It may also be a `BaseChecker`, and an `ExternalEngine`.
    """

    def embedding(self) -> Embedding | None:
        """The base's input embedding, if it is at hand, for the `expand` recipe."""

    def load(self, release: StoredRelease) -> L:
        """Check the base and the adapter, convert what would be misread, and load it."""

    def probe(self, loaded: L) -> None:
        """Show that it can answer. After a failure the receiver unloads it."""

    def unload(self, loaded: L) -> None:
        """Return only once the engine will never read the release's folders again."""

    def lost(self, loaded: Collection[L]) -> Collection[L]:
        """Those that the engine has forgotten, as by a restart. They are loaded anew."""

    async def answer(self, loaded: L, endpoint: Endpoint, request: dict[str, Any]) -> Answer:
        """Run one OpenAI request. Closing the body stops the work, and returns when it has."""

    def close(self) -> None:
        """Stop what the engine started. Called once, last."""


@runtime_checkable
class BaseChecker(Protocol):
    """An engine that can tell an adapter for another model before its weights are fetched."""

    def check_base(self, base: Base) -> None:
        """Raise BaseMismatchError for another model, and UnavailableError if it cannot tell yet.

        Called from any thread, at any time.
        """


@dataclass(frozen=True)
class EngineFacts:
    """What an external engine says of itself. None stands for what it does not say."""

    base_names: tuple[str, ...]
    """What requests call the base model. The first is its usual name."""
    base_source: str
    """The path or Hub id that the engine was started on."""
    max_length: int | None = None
    dtype: str | None = None
    """What it computes adapters in, such as "bfloat16"."""
    max_rank: int | None = None
    slots: int | None = None
    """How many adapters one batch can hold."""


@dataclass(frozen=True)
class Destination:
    """Where a request goes, and the body to send there."""

    server: Upstream
    body: dict[str, Any]
    label: str
    """What the response's `model` must say."""
    finished: Callable[[], None] = lambda: None
    """To be called exactly once, when the response has ended or has failed."""


@runtime_checkable
class ExternalEngine(Protocol):
    """An engine with an HTTP API of its own, to which the front passes any inference route."""

    async def facts(self) -> EngineFacts:
        """Returns at once after the first time. Raises UnavailableError until it has answered."""

    def destination(self, loaded: Any, path: str, body: dict[str, Any]) -> Destination:
        """Aim a request at a loaded release, or at the base model if `loaded` is None.

        It never blocks. Raises InputError if the release cannot be served on this route.
        """
