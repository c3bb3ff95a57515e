"""What every signing verb shares: the key, the way to the catalog, and committing a head."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from epaup import disk
from epaup.client import Client
from epaup.connection import Connection
from epaup.errors import UnavailableError
from epaup.home import make_home
from epaup.invite import InviteSource, anchor_of
from epaup.release import blob_id
from epaup.signing import PrivateKey
from epaup.store import Store
from epaup.trust import TrustedHead
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.transmitter_pb2 import CommitRequest
from epaup_proto.v1.trust_pb2 import Invite
from epaup_tx.home import Home
from epaup_tx.keys import load_key
from epaup_tx.tip import Tip, read_tip

if TYPE_CHECKING:
    from epaup_tx.service.repository import Repository

T = TypeVar("T")
_RETRY_SECONDS = (0.05, 0.2, 0.5, 1, 2)


class Signer(Client):
    """A client that also works with no server running, if the transmitter's home is its own."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        invite: InviteSource = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(home, invite)
        self._home = Home(self.home)
        self._key_path = Path(key or os.environ.get("EPAUP_KEY") or self._home.publisher_key)
        self._opened: Repository | None = None

    def close(self) -> None:
        super().close()
        if self._opened:
            self._opened.close()

    @functools.cached_property
    def _key(self) -> PrivateKey:
        return load_key(self._key_path, "make one with `epaup-tx keys make`, and have it enrolled")

    def _invite(self) -> Invite:
        if not self._given and self._home.backends.catalog:
            self._home.ensure_set_up(may_found=False)  # A new home joins the fleet that is there.
        return super()._invite()

    def _origin(self) -> Connection | Repository:
        return self._connection if self._given or self._home.is_served() else self._repository()

    def _repository(self) -> Repository:
        self._invite()  # Fails, with the next step, if there is no transmitter here.
        self._opened = self._opened or self._home.open_repository()
        return self._opened

    def _store(self) -> Store:
        return Store(make_home(self.home) / "published" / self._invite().fleet[:16]).create()

    @contextlib.contextmanager
    def _signing(self, name: str) -> Iterator[Store]:
        """Take this account's turn at a name."""
        store = self._store()
        with disk.lock(disk.make_folder(store.state(name))):
            disk.sweep(store.state(name))
            yield store

    def _tip(self, store: Store, name: str) -> Tip:
        def read() -> Tip:
            return read_tip(self._origin(), store, anchor, name)

        anchor = anchor_of(self._invite())
        # An address that has never answered is more likely wrong than restarting.
        return read() if self._given and not store.keyring() else self._persist(read)

    def _upload(self, name: str, recipe: Recipe, blob: Path) -> None:
        if self._given:
            self._persist(lambda: self._connection.upload(name, recipe, blob))
        else:
            self._persist(lambda: self._home.open_blobs().put(name, blob_id(recipe), blob))

    def _commit(self, store: Store, tip: Tip, head: TrustedHead, record: bytes = b"") -> list[str]:
        """Gives the receivers that follow the name."""
        request = CommitRequest(
            name=tip.name, previous=tip.previous, head=head.envelope, record=record
        )
        followers = self._persist(lambda: self._origin().commit(request))
        store.accept_head(tip.keyring, tip.name, head.envelope, None)
        return followers

    def _persist(self, call: Callable[[], T]) -> T:
        """Ride out a transmitter's restart. Every call made this way is safe to repeat."""
        for pause in _RETRY_SECONDS:
            try:
                return call()
            except UnavailableError:
                time.sleep(pause)
        return call()
