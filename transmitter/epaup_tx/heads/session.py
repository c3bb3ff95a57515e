"""A signing session: one name, locked, with its current head and the key to sign the next."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from epaup.store import Store
from epaup.system import disk
from epaup.system.home import make_home
from epaup.system.retry import retry
from epaup.trust.dsse import PrivateKey
from epaup.trust.invite import anchor_of
from epaup.trust.rules import TrustedHead
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.transmitter_pb2 import CommitRequest
from epaup_tx.fleet.key_files import load_key
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.heads.next_head import CurrentHead, Target, read_current

# Long enough for a transmitter to restart. Every call that is retried is safe to repeat.
_RETRY_SECONDS = 4


class Signer:
    """A publisher's key, and the transmitter to which its heads go."""

    def __init__(self, locator: HomeLocator, key: str | os.PathLike[str] | None) -> None:
        self.locator = locator
        self._key_path = Path(key or os.environ.get("EPAUP_KEY") or locator.files.publisher_key)

    @functools.cached_property
    def key(self) -> PrivateKey:
        return load_key(self._key_path, "make one with `epaup-tx keys make`, and have it enrolled")

    def store(self) -> Store:
        """This account's memory of the heads that it saw, and its copy of the last releases."""
        fleet = self.locator.invite().fleet
        return Store(make_home(self.locator.home) / "published" / fleet[:16]).create()

    @contextlib.contextmanager
    def session(self, name: str) -> Iterator["Session"]:
        """Lock the name against other publishers on this account."""
        store = self.store()
        with disk.lock(disk.make_folder(store.state(name))):
            disk.sweep(store.state(name))
            yield Session(self, store, name)


class Session:
    """Used by one thread, inside `Signer.session`."""

    def __init__(self, signer: Signer, store: Store, name: str) -> None:
        self.name = name
        self.store = store
        self.locator = signer.locator
        self._signer = signer
        self._current: CurrentHead | None = None

    @property
    def key(self) -> PrivateKey:
        return self._signer.key

    @property
    def current(self) -> CurrentHead:
        """The head that the next one replaces. It is read when first needed."""
        if self._current is None:
            # An address that has never answered is more likely wrong than restarting.
            never_answered = self.locator.given and not self.store.keyring()
            self._current = retry(self._read_current, 0 if never_answered else _RETRY_SECONDS)
        return self._current

    def build_on(self, current: CurrentHead | None) -> None:
        """Replace another head than the one that was read. With None, it is read again."""
        self._current = current

    def sign(self, target: Target) -> TrustedHead:
        return self.current.sign(target, self.key)

    def upload(self, recipe: Recipe, blob: Path) -> None:
        retry(lambda: self.locator.upload(self.name, recipe, blob), _RETRY_SECONDS)

    def commit(self, head: TrustedHead, record: bytes = b"") -> list[str]:
        """Make a head current, and return the ids of the receivers that follow the name."""
        request = CommitRequest(
            name=self.name, previous=self.current.previous, head=head.envelope, record=record
        )
        followers = retry(lambda: self.locator.origin().commit(request), _RETRY_SECONDS)
        self.store.accept_head(self.current.keyring, self.name, head.envelope, None)
        return followers

    def _read_current(self) -> CurrentHead:
        anchor = anchor_of(self.locator.invite())
        return read_current(self.locator.origin(), self.store, anchor, self.name)
