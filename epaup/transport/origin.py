"""Where heads, records and blobs come from. Nothing that an origin says is trusted."""

from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from epaup.errors import CorruptError, NotFoundError, TrustError
from epaup.system.cancellation import Cancellation
from epaup.trust.rules import TrustedHead, TrustedKeyring, verify_head
from epaup_proto.v1.release_pb2 import Frame, Pointer
from epaup_proto.v1.transmitter_pb2 import FleetStatus, GetRecordResponse, State


class Supplier(Protocol):
    """What a fetch needs of an origin."""

    def route(
        self,
        name: str,
        record: str,
        held: Collection[str],
        cancellation: Cancellation | None = None,
    ) -> GetRecordResponse:
        """A record, with any of the others and whole copies that lead to it from what is held."""

    def read(
        self, name: str, blob: str, offset: int, cancellation: Cancellation | None = None
    ) -> Generator[bytes, None, None]: ...


class Origin(Supplier, Protocol):
    """A transmitter over gRPC, or its catalog and blobs opened directly."""

    def state(self, patterns: Sequence[str]) -> State: ...

    def history(self, name: str, limit: int, version: int = 0) -> State: ...

    def hold(self, name: str, record: str) -> AbstractContextManager[None]: ...

    def status(self, name: str) -> FleetStatus: ...

    def watch_status(
        self, name: str, seconds: float | None
    ) -> Generator[FleetStatus, None, None]: ...

    def record(self, name: str, digest: str, cancellation: Cancellation | None = None) -> bytes: ...


def find_version(
    keyring: TrustedKeyring, history: State, name: str, version: int
) -> tuple[TrustedHead, Pointer]:
    """A version and the head that vouches for it, from an origin's `history` of that version."""
    for named in history.heads:
        try:
            head = verify_head(keyring, name, named.head)
        except TrustError:
            continue
        pointer = head.vouches_for(version)
        if pointer is not None:
            return head, pointer
    raise NotFoundError(
        f"{name!r} has no version {version}: it was never published, has been collected, "
        "or its key is revoked",
        f"see `epaup-tx history {name}`",
    )


class FrameCutter:
    """Cuts a blob's chunks, of any sizes, into its coded frames."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._sizes: deque[int] = deque()
        self._missing: int | None = None
        self._parts: list[memoryview] = []
        self.expect(frames)

    @property
    def done(self) -> bool:
        return self._missing is None

    def expect(self, frames: Iterable[Frame]) -> None:
        """The blob goes on with these."""
        self._sizes.extend(frame.coded_size for frame in frames)
        if self._missing is None:
            self._missing = self._next_size()

    def _next_size(self) -> int | None:
        return self._sizes.popleft() if self._sizes else None

    def feed(self, chunk: bytes) -> Iterator[bytes | memoryview]:
        """The frames that this chunk completes."""
        rest = memoryview(chunk)
        while self._missing is not None:
            part = rest[: self._missing]
            rest = rest[self._missing :]
            self._parts.append(part)
            self._missing -= len(part)
            if self._missing:
                return
            parts = self._parts
            self._parts = []
            self._missing = self._next_size()
            if len(parts) == 1:
                yield parts[0]  # With no copy.
            else:
                yield b"".join(parts)
        if rest:
            raise CorruptError("a blob is longer than its signed recipe says")
