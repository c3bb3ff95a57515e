"""The folders that a server loads adapters from, each under the name that the server lists.

A name is claimed from before its load until its unload. What is not claimed may be unloaded and
deleted. The lock guards the claims, and is never held during a call to the server.
"""

import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(eq=False)
class Claim:
    name: str
    is_loaded: bool = False
    """The server has said so, and has not been seen to restart since."""


class EngineFolders:
    def __init__(self, root: Path, seen_as: PurePosixPath) -> None:
        """`seen_as` is where the server finds `root`."""
        self.root = root
        self.seen_as = seen_as
        self._changed = threading.Condition()
        self._claims: dict[str, Claim] = {}
        self._being_removed: set[str] = set()
        self._unused_since: dict[str, float] = {}

    def claim(self, name: str) -> Claim:
        """Waits for a removal of that name, which takes a few seconds at most."""
        with self._changed:
            self._changed.wait_for(lambda: name not in self._being_removed)
            self._unused_since.pop(name, None)
            earlier = self._claims.get(name)
            self._claims[name] = Claim(name, is_loaded=bool(earlier and earlier.is_loaded))
            return self._claims[name]

    def release(self, claim: Claim) -> None:
        """A later claim of the same name stands."""
        with self._changed:
            if self._claims.get(claim.name) is claim:
                del self._claims[claim.name]

    def loaded(self) -> set[Claim]:
        with self._changed:
            return {claim for claim in self._claims.values() if claim.is_loaded}

    @contextmanager
    def removing(self, name: str) -> Iterator[bool]:
        """Whether a name is free to be removed. If so, it cannot be claimed until the block ends."""
        with self._changed:
            is_free = name not in self._claims and name not in self._being_removed
            if is_free:
                self._being_removed.add(name)
        try:
            yield is_free
        finally:
            if is_free:
                with self._changed:
                    self._being_removed.remove(name)
                    self._changed.notify_all()

    def unused(self, listed: Collection[str]) -> dict[str, float]:
        """The folders that are neither claimed nor listed, and for how many seconds so far."""
        names = {path.name for path in self.root.glob("*")}.difference(listed)
        now = time.monotonic()
        with self._changed:
            names.difference_update(self._claims)
            self._unused_since = {name: self._unused_since.get(name, now) for name in names}
            return {name: now - since for name, since in self._unused_since.items()}

    def delete(self, name: str) -> None:
        """Unless it is claimed, or has been since `unused` gave it."""
        with self.removing(name) as is_free:
            if is_free and name in self._unused_since:
                shutil.rmtree(self.root / name, ignore_errors=True)
