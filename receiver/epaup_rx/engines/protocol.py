"""What runs a release. The receiver owns the order: load, probe, switch, drain, unload, delete."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

from epaup.transport.inference.answer import Answer as Answer
from epaup.transport.inference.answer import error_body as error_body

if TYPE_CHECKING:
    from epaup.codec.expand import Embedding
    from epaup.transport.inference.request import ModelRequest
    from epaup_proto.v1.release_pb2 import Base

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


L = TypeVar("L", bound=Loaded)


class Engine(Protocol[L]):
    """Raises RefusedError where retrying cannot help, and UnavailableError where it may.

    `load`, `probe`, `unload` and `lost` are called one at a time, from any thread, while
    answers are under way. An engine that sets `concurrent = True` lets them overlap, though
    never two for the same release, nor two calls of `lost`.

    It may also be a `BaseChecker`, `ServesBase` or `Relaying`.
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
    """What an engine says of itself. None stands for what it does not say."""

    base_name: str
    """What a request calls the base model."""
    base_root: str | None = None
    """The path or Hub id that the engine was started on."""
    max_model_len: int | None = None
    dtype: str | None = None
    """What it computes adapters in, such as "bfloat16"."""
    max_lora_rank: int | None = None
    max_loras: int | None = None
    """How many adapters one batch can hold."""
    logprobs_mode: str | None = None
    """Whether it reports log-probabilities before or after temperature, in vLLM's words."""


@runtime_checkable
class ServesBase(Protocol):
    """An engine that answers as the base model when it is given None for a loaded release."""

    def facts(self) -> EngineFacts | None:
        """What the last `load` or `lost` learned, if any has yet. It never blocks."""


@runtime_checkable
class ReportsLoad(Protocol):
    """An engine whose own metrics say how busy it is. RL trainers size their batches by those."""

    async def load_metrics(self) -> bytes:
        """In Prometheus's text format. They name no adapter."""


@runtime_checkable
class Relaying(Protocol):
    """An engine with an HTTP API of its own, to which the front passes requests as they came."""

    routes: Collection[str]
    """The paths on which it really applies the adapter that a request names."""

    async def relay(self, loaded: Any | None, request: ModelRequest) -> Answer:
        """As `Engine.answer`, for any of its routes. None stands for the base model."""
