"""The plain SDK: list, watch, fetch, status. Every head that it returns has been verified."""

import contextlib
import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from epaup.errors import NotFoundError, TrustError
from epaup.names import check_name, check_patterns, split_version
from epaup.status import HeadInfo, NameStatus, describe_fleet, describe_head, inspect_head
from epaup.store import Store, receiver_id
from epaup.system.home import make_home
from epaup.system.progress import Progress, silent
from epaup.transport.locator import Locator
from epaup.trust.invite import InviteSource, anchor_of, given_invite
from epaup.trust.rules import TrustedHead, TrustedKeyring, accept_head, accept_keyring, raise_floor
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Envelope

Patterns = str | Iterable[str]
HISTORY_DEPTH = 1000


@dataclass(frozen=True)
class Pulled:
    name: str
    version: int
    digest: str
    path: Path
    fetched_bytes: int


class Client:
    """Reads from a transmitter: the one in `home`, or the one that an invite names."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        invite: InviteSource = None,
        *,
        mirror: str | None = None,
        _locator: Locator | None = None,
    ) -> None:
        self._locator = _locator or Locator(home, given_invite(invite), mirror)
        self.home = self._locator.home
        self._keyring: TrustedKeyring | None = None
        self._floors: dict[str, list[Envelope]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._locator.close()

    def watch(self, patterns: Patterns = "*") -> Generator[HeadInfo, None, None]:
        """The current heads, then each new one. Raises UnavailableError if the link breaks."""
        request = pb.WatchRequest(patterns=check_patterns(patterns))
        with contextlib.closing(self._locator.connection.watch(request)) as states:
            for state in states:
                yield from self._accept(state)

    def history(self, name: str, limit: int = 100) -> list[HeadInfo]:
        """One name's heads, newest first."""
        state = self._locator.origin().history(check_name(name), limit)
        keyring = self._trust(state.keyrings)
        return [inspect_head(keyring, named)[1] for named in state.heads]

    def status(self, name: str | None = None) -> list[NameStatus]:
        """What each receiver runs, of one name or of all."""
        status = self._locator.origin().status(check_name(name) if name else "")
        return describe_fleet(self._trust(status.state.keyrings), status)

    def watch_status(self, name: str | None = None) -> Generator[list[NameStatus], None, None]:
        """`status`, again whenever it may have changed."""
        statuses = self._locator.origin().watch_status(check_name(name) if name else "", None)
        with contextlib.closing(statuses):
            for status in statuses:
                yield describe_fleet(self._trust(status.state.keyrings), status)

    def fetch(
        self, name: str, store: str | os.PathLike[str] | None = None, *, progress: Progress = silent
    ) -> Path:
        """Fetch and verify `name` or `name@version`, and return its folder.

        The store keeps the newest two versions fetched of a name, so the next fetch is a delta.
        """
        return self.pull(name, store, progress=progress).path

    def pull(
        self, name: str, store: str | os.PathLike[str] | None = None, *, progress: Progress = silent
    ) -> Pulled:
        """`fetch`, saying also which version it was."""
        from epaup.fetch.fetcher import Fetcher

        name, version = split_version(name)
        origin, anchor = self._locator.origin(), anchor_of(self._locator.invite())
        state = origin.history(name, 1 if version is None else HISTORY_DEPTH)
        root = Path(store) if store else make_home(self.home) / "pulled" / anchor.fleet[:16]
        with Store(root).owned(anchor.fleet) as owned:
            keyring = owned.accept_keyring(anchor, state.keyrings)
            head = owned.accept_head(keyring, name, newest(state, name), time.time())
            pointer = head.assigned(receiver_id(owned.secret()))
            if version is not None:
                head, pointer = find_version(keyring, state, name, version)
            if pointer is None:
                owned.set_retired(head)
                raise NotFoundError(f"{name!r} is retired", f"see `epaup-tx history {name}`")
            fetch = Fetcher(origin, owned, name, progress=progress)
            release = fetch.run(pointer)
            owned.flush(name, pointer)
            owned.set_live(head, pointer)
            owned.point(name, release.digest)
            owned.collect(name)
            folder = owned.folder(name, release.digest)
            return Pulled(name, release.version, release.digest, folder, fetch.fetched_bytes)

    def _trust(self, offered: Sequence[Envelope]) -> TrustedKeyring:
        if offered or self._keyring is None:
            self._keyring = accept_keyring(
                self._keyring or anchor_of(self._locator.invite()), offered
            )
        return self._keyring

    def _accept(self, state: pb.State) -> list[HeadInfo]:
        keyring, infos = self._trust(state.keyrings), []
        for named in state.heads:
            floors = self._floors.get(named.name, [])
            try:
                head = accept_head(keyring, named.name, named.head, floors, None)
            except TrustError as error:
                infos.append(HeadInfo(named.name, problem=error.message))
            else:
                self._floors[named.name] = raise_floor(floors, head)
                infos.append(describe_head(keyring, head))
        return infos

    # Last, since from here on `list` in this class means the method.
    def list(self, patterns: Patterns = "*") -> list[HeadInfo]:
        """The current head of each name that matches."""
        return self._accept(self._locator.origin().state(check_patterns(patterns)))


def newest(history: pb.State, name: str) -> Envelope:
    if not history.heads:
        raise NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")
    return history.heads[0].head


def verified_heads(keyring: TrustedKeyring, history: pb.State, name: str) -> Iterator[TrustedHead]:
    """Those of a name's heads that a key still authorised has signed, checked as they are taken."""
    heads = (inspect_head(keyring, named)[0] for named in history.heads if named.name == name)
    return filter(None, heads)


def find_version(
    keyring: TrustedKeyring, history: pb.State, name: str, version: int
) -> tuple[TrustedHead, Pointer]:
    for head in verified_heads(keyring, history, name):
        for pointer in head.pointers:
            if pointer.version == version:
                return head, pointer
    raise NotFoundError(
        f"{name!r} has no version {version}, or its key is revoked",
        f"see `epaup-tx history {name}`",
    )
