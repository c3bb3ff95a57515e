"""The plain SDK: list, watch, fetch, status. Every head that it returns has been verified."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from epaup.errors import TrustError, UnavailableError
from epaup.names import check_name, check_patterns, split_version
from epaup.status import HeadInfo, NameStatus, describe_fleet, describe_head, inspect_head
from epaup.store import Store
from epaup.system.home import given_path, make_home
from epaup.system.progress import Progress, silent
from epaup.system.retry import Reconnection
from epaup.transport.locator import Locator
from epaup.trust.invite import InviteSource, anchor_of, given_invite
from epaup.trust.rules import TrustedKeyring, accept_head, accept_keyring, raise_floor
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope

if TYPE_CHECKING:
    from epaup.fetch.pull import Pulled

_RECONNECT_SECONDS = 10


class Client:
    """Reads from a transmitter: the one in `home`, or the one that an invite names.

    With `from_`, it reads that export instead: a folder, https://… or s3://….
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        invite: InviteSource = None,
        *,
        mirror: str | None = None,
        from_: str | os.PathLike[str] | None = None,
        _locator: Locator | None = None,
    ) -> None:
        self._locator = _locator or Locator(home, given_invite(invite), mirror, from_)
        self.home = self._locator.home
        self._keyring: TrustedKeyring | None = None
        self._floors: dict[str, list[Envelope]] = {}
        self._stores: dict[Path, Store] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._locator.close()

    def list(self, patterns: str | Iterable[str] = "*") -> builtins.list[HeadInfo]:
        """The current head of each name that matches."""
        state = self._locator.origin().state(check_patterns(patterns))
        keyring = self._trust(state.keyrings)
        return [self._accept(keyring, named) for named in state.heads]

    def watch(self, patterns: str | Iterable[str] = "*") -> Generator[HeadInfo, None, None]:
        """The current heads, then each new one. It ends only by raising.

        It carries on across a restart of the transmitter, and raises UnavailableError if the link
        stays down for 10 seconds.
        """
        given: dict[str, Envelope] = {}
        states = self._states(pb.WatchRequest(patterns=check_patterns(patterns), in_pages=True))
        with contextlib.closing(states):
            for state in states:
                keyring = self._trust(state.keyrings)
                for named in state.heads:
                    if given.get(named.name) != named.head:
                        given[named.name] = named.head
                        yield self._accept(keyring, named)

    def history(self, name: str, limit: int = 100) -> builtins.list[HeadInfo]:
        """One name's heads, newest first."""
        state = self._locator.origin().history(check_name(name), limit)
        keyring = self._trust(state.keyrings)
        return [inspect_head(keyring, named)[1] for named in state.heads]

    def status(self, name: str | None = None) -> builtins.list[NameStatus]:
        """What each receiver runs, of one name, of those that match a pattern, or of all."""
        status = self._locator.origin().status(_one_name(name))
        return describe_fleet(self._trust(status.state.keyrings), status, name or "*")

    def watch_status(
        self, name: str | None = None
    ) -> Generator[builtins.list[NameStatus], None, None]:
        """`status`, again whenever it may have changed."""
        statuses = self._locator.origin().watch_status(_one_name(name), None)
        with contextlib.closing(statuses):
            for status in statuses:
                yield describe_fleet(self._trust(status.state.keyrings), status, name or "*")

    def fetch(
        self, name: str, store: str | os.PathLike[str] | None = None, *, progress: Progress = silent
    ) -> Path:
        """Fetch and verify `name` or `name@version`, and return its folder.

        No one deletes the folder while this program keeps the path that it was given, nor before
        this program has fetched two more versions of the name. The store itself keeps the last
        two that were fetched, so that the next fetch is a delta.
        """
        return self.pull(name, store, progress=progress).path

    def pull(
        self,
        name: str,
        store: str | os.PathLike[str] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        progress: Progress = silent,
    ) -> Pulled:
        """`fetch`, saying also which version it was.

        With `out`, the files are copied into that folder, where they are yours to change or keep.
        It must be new or empty, or be as one of the last two pulls of the name left it.
        """
        from epaup.fetch.hand_over import hand_over, replaceable_files
        from epaup.fetch.pull import pull, taking_turns  # It loads numpy.
        from epaup.fetch.sharing import share

        name, version = split_version(name)
        origin = self._locator.origin()
        anchor = anchor_of(self._locator.invite())
        if store:
            target = self._store(given_path(store).absolute())
            turn = target.owned(anchor.fleet)
        else:
            target = self._store(make_home(self.home) / "pulled" / anchor.fleet[:16])
            turn = taking_turns(target, name)
        with turn:
            share(target, self.home)
            if out is None:
                return pull(origin, anchor, target, name, version, progress)
            folder = given_path(out).absolute()
            replaced = replaceable_files(folder, target, name)
            pulled = pull(origin, anchor, target, name, version, progress)
            hand_over(pulled.path, folder, replaced)
            return dataclasses.replace(pulled, path=folder)

    def _store(self, root: Path) -> Store:
        if root not in self._stores:
            self._stores[root] = Store(root)
        return self._stores[root]

    def _states(self, request: pb.WatchRequest) -> Generator[pb.State, None, None]:
        connection = self._locator.feed()
        reconnection = Reconnection(_RECONNECT_SECONDS)
        while True:
            try:
                with contextlib.closing(connection.watch(request)) as states:
                    for state in states:
                        yield state
                        reconnection.note_progress()
            except UnavailableError as error:
                if connection.is_closed:
                    raise
                reconnection.pause_or_raise(error)

    def _trust(self, offered: Sequence[Envelope]) -> TrustedKeyring:
        if offered or self._keyring is None:
            known = self._keyring or anchor_of(self._locator.invite())
            self._keyring = accept_keyring(known, offered)
        return self._keyring

    def _accept(self, keyring: TrustedKeyring, named: pb.NamedHead) -> HeadInfo:
        floors = self._floors.get(named.name, [])
        try:
            head = accept_head(keyring, named.name, named.head, floors, None)
        except TrustError as error:
            return HeadInfo(named.name, problem=error.message)
        self._floors[named.name] = raise_floor(floors, head)
        return describe_head(keyring, head)


def _one_name(pattern: str | None) -> str:
    """Empty if it may cover several."""
    if pattern and not pattern.endswith("*"):
        return check_name(pattern)
    check_patterns(pattern or "*")
    return ""
