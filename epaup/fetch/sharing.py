"""Releases shared between the stores of one account on one machine, which are neighbours.

    HOME/neighbours/ID             a symlink to each store
    HOME/neighbours/turns/KEY      locked by whoever is getting one release, and touched as it does

There is no common pool. A store takes hard links to a neighbour's files, so the bytes are on disk
once, and leave it with the last store that has them. A neighbour is trusted no more than an origin:
what is taken is hashed. Sharing only ever saves work, so a failure here leads to a download.
"""

import contextlib
import logging
import os
import shutil
import socket
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from epaup.errors import EpaupError
from epaup.formats.file_digests import file_matches
from epaup.formats.release import Release
from epaup.limits import MIB
from epaup.names import digest_of
from epaup.store import Store
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.disk import is_networked
from epaup.system.home import make_home
from epaup_proto.v1.release_pb2 import File

log = logging.getLogger("epaup.fetch")

# A smaller file is copied, so that whoever edits a config in one store spoils no other.
_LINKED_FROM_BYTES = MIB // 16
_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.002


def share(store: Store, home: Path) -> Store:
    """Make a store the neighbour of the home's others, unless the home cannot be written."""
    try:
        folder = disk.make_folder(make_home(home) / "neighbours", 0o700)
        if folder.stat().st_uid != os.geteuid():
            return store
        if is_networked(folder):
            folder /= socket.gethostname()
        for turn in disk.listing(disk.make_folder(folder / "turns")):
            with contextlib.suppress(BlockingIOError), _locked(turn):
                pass  # Its program was killed.
        for link in disk.listing(folder):
            if not os.path.exists(link):  # noqa: PTH110 (`Path.exists` raises on a closed folder.)
                link.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / _id_of(store)).symlink_to(store.root)
        store.neighbourhood = folder
    except OSError as error:
        log.debug("%s shares nothing: %s", store.root, error)
    return store


class Neighbours:
    """What the other stores have of one name. Releases pass only within a name and a fleet."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._turn: Path | None = None
        self._useless: set[Path] = set()

    def held(self) -> set[str]:
        """The digests of their releases."""
        return {folder.name for folder in self._releases()}

    def take(self, release: Release) -> bool:
        """Put a release in the store from a neighbour, if one has it intact."""
        staged = self._store.staging(self._name) / "shared"
        for folder in self._releases():
            if folder.name != release.digest:
                continue
            shutil.rmtree(staged, ignore_errors=True)
            try:
                if all(_take_file(folder, staged, file) for file in release.manifest.files):
                    self._store.install(release, staged)
                    return True
            except OSError as error:
                log.debug("cannot take %s: %s", folder, error)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
            self._useless.add(folder)
        return False

    @contextlib.contextmanager
    def turn(self, digest: str, cancellation: Cancellation | None = None) -> Iterator[bool]:
        """Have neighbours wait for a release while the block puts it in the store.

        If one of them has the turn, wait for it instead, and give False: look again before doing
        the work. One that makes no progress, as when it is suspended, is not waited for.
        """
        if self._store.neighbourhood is None:
            yield True
            return
        turn = self._store.neighbourhood / "turns" / digest_of(f"{self._name} {digest}".encode())
        with contextlib.ExitStack() as stack:
            has_waited = False
            try:
                self._turn = stack.enter_context(_locked(turn))
                stack.callback(setattr, self, "_turn", None)
            except BlockingIOError:
                has_waited = _wait_for(turn, (cancellation or Cancellation()).check)
            except OSError as error:
                log.debug("cannot take turns at %s: %s", self._name, error)
            yield not has_waited

    def note_progress(self) -> None:
        """Keep those who wait for this turn waiting. Any thread may call it."""
        turn = self._turn
        if turn:
            with contextlib.suppress(OSError):
                os.utime(turn)

    def _releases(self) -> Iterator[Path]:
        if self._store.neighbourhood is None:
            return
        for link in disk.listing(self._store.neighbourhood):
            folders = []
            with contextlib.suppress(OSError, EpaupError):
                if link.is_symlink() and link.name != _id_of(self._store):
                    theirs = Store(link)
                    digests = theirs.held(self._name)
                    if digests and theirs.fleet() == self._store.fleet():
                        folders = [theirs.folder(self._name, digest) for digest in digests]
            yield from set(folders) - self._useless


def _id_of(store: Store) -> str:
    return digest_of(os.fsencode(store.root))[:16]


def _take_file(folder: Path, staged: Path, file: File) -> bool:
    source, target = folder / file.name, staged / file.name
    if not _is_own_file(source, file.size):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    if file.size >= _LINKED_FROM_BYTES:
        with contextlib.suppress(OSError):  # As from another disk.
            target.hardlink_to(source)
    if not os.path.lexists(target):
        shutil.copyfile(source, target)
    return _is_own_file(target, file.size) and file_matches(target, file)


def _is_own_file(path: Path, size: int) -> bool:
    """Another account could change its own file after it was hashed."""
    found = path.lstat()
    return stat.S_ISREG(found.st_mode) and (found.st_uid, found.st_size) == (os.geteuid(), size)


@contextlib.contextmanager
def _locked(turn: Path) -> Iterator[Path]:
    """A locked file that goes with its lock. Raises BlockingIOError if another has it."""
    with contextlib.suppress(FileExistsError):
        turn.touch(0o600, exist_ok=False)
    with contextlib.ExitStack() as stack:
        try:
            inode = turn.stat().st_ino
            stack.enter_context(disk.lock(turn, wait=False))
            if turn.stat().st_ino != inode:
                raise BlockingIOError
        except FileNotFoundError:  # Another's turn has just ended.
            raise BlockingIOError from None
        stack.callback(turn.unlink, missing_ok=True)
        yield turn


def _wait_for(turn: Path, check: Callable[[], None]) -> bool:
    """Whether the turn ended, and did not stall."""
    seen, seen_at = None, time.monotonic()
    with contextlib.suppress(FileNotFoundError):
        while disk.is_locked(turn):
            stamp = disk.stamp(turn)
            if stamp != seen:
                seen, seen_at = stamp, time.monotonic()
            if time.monotonic() - seen_at > _PATIENCE_SECONDS:
                return False
            check()
            time.sleep(_POLL_SECONDS)
    return True
