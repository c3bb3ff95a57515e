"""A signing session: one name, with its current head and the key to sign the next."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from epaup.errors import ConflictError
from epaup.fetch.sharing import share
from epaup.formats.release import blob_id
from epaup.store import Store
from epaup.system import disk
from epaup.system.home import given_path, make_home
from epaup.system.retry import Reconnection, retry
from epaup.transport.connection import Connection, LinkError
from epaup.trust.dsse import PrivateKey
from epaup.trust.invite import anchor_of
from epaup.trust.rules import TrustedHead, TrustedKeyring, accept_keyring, newer_of
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.transmitter_pb2 import CommitRequest
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.fleet.key_files import load_key
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.heads.next_head import CurrentHead, Target, current_head
from epaup_tx.heads.versions import KeptVersion, trusted_versions

# Long enough for a transmitter to restart. Every call that is retried is safe to repeat.
RETRY_SECONDS = 4

_RECONNECT_SECONDS = 30
_LARGE_BLOB = 64 << 20
_MOST_STALLS = 5


class Signer:
    """A publisher's key, and the transmitter to which its heads go. Any thread may use it."""

    def __init__(self, locator: HomeLocator, key: str | os.PathLike[str] | None) -> None:
        self.locator = locator
        self._key_path = given_path(
            key or os.environ.get("EPAUP_KEY") or locator.files.publisher_key
        )
        self._store: Store | None = None

    @functools.cached_property
    def key(self) -> PrivateKey:
        return load_key(self._key_path, "make one with `epaup-tx keys make`, and have it enrolled")

    def has_key(self) -> bool:
        return self._key_path.exists()

    def store(self) -> Store:
        """This account's memory of the heads that it saw, and its copy of the last releases."""
        root = self.locator.home / "published" / self.locator.invite().fleet[:16]
        # One object, since it remembers which folders it has hashed.
        if self._store is None or self._store.root != root:
            with unless_full():
                make_home(self.locator.home)
                self._store = share(Store(root).create(), self.locator.home)
                return self._store
            return Store(root)
        return self._store

    def accept_keyring(self, offered: Sequence[Envelope]) -> TrustedKeyring:
        """Check it against this account's memory, and remember it."""
        anchor = anchor_of(self.locator.invite())
        store = self.store()
        with unless_full():
            return store.create().accept_keyring(anchor, offered)
        return accept_keyring(newer_of(store.keyring(), anchor), offered)

    @contextlib.contextmanager
    def session(self, name: str, timeout: float = 60) -> Iterator["Session"]:
        """Lock this account's copy of the name's releases against its other publishers."""
        session = self.unlocked_session(name)
        folder = disk.make_folder(session.store.state(name))
        with contextlib.ExitStack() as stack:
            lock = functools.partial(_lock, stack, folder)
            retry(lock, timeout, on=ConflictError, longest_pause=0.05)
            disk.sweep(folder)
            yield session

    def unlocked_session(self, name: str) -> "Session":
        """For a head that brings no release. It waits for no one, and the catalog orders it."""
        return Session(self, self.store(), name)


class Session:
    """Used by one thread."""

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
            self._current = retry(self._read_current, self._patience())
        return self._current

    def build_on(self, current: CurrentHead | None) -> None:
        """Set the head that the next one replaces. With None, it is read again."""
        self._current = current

    def versions(self) -> tuple[TrustedKeyring, list[KeptVersion]]:
        """Those that the transmitter keeps, newest first, and the keyring that they verify by."""
        listed = retry(lambda: self.locator.origin().versions(self.name), self._patience())
        keyring = self._signer.accept_keyring(listed.state.keyrings)
        return keyring, trusted_versions(keyring, self.name, listed.versions)

    def check_may_sign(self) -> None:
        """Fail before any work is done if the key may not sign this name."""
        self.sign(self.current.target)

    def sign(self, target: Target) -> TrustedHead:
        return self.current.sign(target, self.key)

    def upload(self, recipe: Recipe, blob: Path, draft: str = "") -> None:
        """`draft` is one of this blob that was cut short."""
        if self.locator.given:
            connection = self.locator.connection
            send = functools.partial(_upload_blob, connection, self.name, recipe, blob, draft)
        else:
            send = functools.partial(self.locator.blobs().put, self.name, blob_id(recipe), blob)
        retry(send, RETRY_SECONDS)

    def commit(
        self,
        head: TrustedHead,
        record: bytes = b"",
        *,
        verify: bool = False,
        first_try: Callable[[CommitRequest], list[str] | None] = lambda _: None,
    ) -> list[str]:
        """Make a head current, and return the ids of the receivers that follow the name."""
        request = CommitRequest(
            name=self.name,
            previous=self.current.previous,
            head=head.envelope,
            record=record,
            verify=verify,
        )
        followers = first_try(request)
        if followers is None:
            followers = retry(lambda: self.locator.origin().commit(request), RETRY_SECONDS)
        with unless_full():
            self.store.save_head(head)
        return followers

    def _patience(self) -> float:
        """An address that has never answered is more likely wrong than restarting."""
        never_answered = self.locator.given and not (self.store.root / "keyring").exists()
        return 0 if never_answered else RETRY_SECONDS

    def _read_current(self) -> CurrentHead:
        # Read first, since another process of this account may commit a head meanwhile.
        memory = self.store.ledger(self.name)
        prepared = self.locator.origin().prepare(self.name)
        keyring = self._signer.accept_keyring(prepared.state.keyrings)
        current = current_head(keyring, self.name, prepared, memory)
        if current.head and current.head.envelope not in memory.floors:
            with unless_full():
                self.store.save_head(current.head)
        return current


@contextlib.contextmanager
def unless_full() -> Iterator[None]:
    """For what an account remembers. A full disk must not stop a rollback or a deletion."""
    try:
        yield
    except OSError as error:
        if error.errno not in disk.FULL:
            raise


def _lock(stack: contextlib.ExitStack, folder: Path) -> None:
    try:
        stack.enter_context(disk.lock(folder, wait=False))
    except BlockingIOError:
        raise ConflictError(
            f"another publish of {folder.name!r} from this account has not ended",
            "if that program is suspended, resume or stop it; or give a longer --timeout",
        ) from None


def _upload_blob(connection: Connection, name: str, recipe: Recipe, blob: Path, draft: str) -> None:
    """Resume after each drop, for as long as the attempts get further."""

    def ask_offset() -> int:
        return max(connection.uploaded(name, id) for id in (blob_id(recipe), draft) if id)

    offset = 0
    # An earlier run may have left a part. Only a large one is worth the round trip to ask.
    if draft or blob.stat().st_size > _LARGE_BLOB:
        offset = ask_offset()
    furthest = offset
    # A busy server loses what it has yet to read, so quick stalls prove nothing.
    reconnection = Reconnection(_RECONNECT_SECONDS, _MOST_STALLS)
    reconnection.note_progress()
    while True:
        try:
            connection.upload(name, recipe, blob, offset, draft)
            return
        except (LinkError, ConflictError) as error:  # A conflict: another replica has the start.
            offset = retry(ask_offset, _RECONNECT_SECONDS, on=LinkError)
            if offset > furthest:
                furthest = offset
                reconnection.note_progress()
            else:
                reconnection.pause_or_raise(error)
