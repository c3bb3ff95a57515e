"""Which store a receiver gets, and the removal of those in the home that nobody uses.

HOME/stores/N           a receiver that is given no store takes the first that is free
HOME/stores/N/unused    made when another receiver first finds that it has no owner
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from epaup.errors import ConflictError, EpaupError
from epaup.fetch.sharing import share
from epaup.store import Store
from epaup.system import disk, ownership
from epaup.system.home import make_home

log = logging.getLogger("epaup.receiver")

_UNUSED = "unused"
_UNUSED_SECONDS = 24 * 3600
_LOOK_SECONDS = 3600


@contextlib.contextmanager
def own_store(home: Path, folder: Path | None, fleet: str) -> Iterator[Store]:
    """The store in `folder`, or else a free one in the home."""
    with contextlib.ExitStack() as stack:
        if folder is None:
            store = _own_a_free_one(stack, disk.make_folder(make_home(home) / "stores"), fleet)
        else:
            store = stack.enter_context(Store(folder).owned(fleet))
        (store.root / _UNUSED).unlink(missing_ok=True)
        stack.enter_context(_tidying(home / "stores"))
        yield share(store, home)


def _own_a_free_one(stack: contextlib.ExitStack, stores: Path, fleet: str) -> Store:
    numbers = itertools.count()
    with disk.lock(stores, shared=True):  # So that none is removed as it is taken.
        while True:
            with contextlib.suppress(ConflictError):
                return stack.enter_context(Store(stores / str(next(numbers))).owned(fleet))


@contextlib.contextmanager
def _tidying(stores: Path) -> Iterator[None]:
    """Never at the start, when the other receivers of a machine have yet to take their stores."""
    has_ended = threading.Event()

    def tidy() -> None:
        while not has_ended.wait(_LOOK_SECONDS):
            _remove_unused(stores)

    thread = threading.Thread(target=tidy, name="epaup-stores", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        _remove_unused(stores)


def _remove_unused(stores: Path) -> None:
    with contextlib.suppress(OSError):
        disk.sweep(stores)
        for root in disk.listing(stores):
            with contextlib.suppress(OSError, EpaupError):  # It is in use, or a newer epaup's.
                if root.name.isdigit() and not root.is_symlink() and _has_been_unused(root):
                    _remove(Store(root))


def _has_been_unused(root: Path) -> bool:
    if ownership.is_owned(root):
        (root / _UNUSED).unlink(missing_ok=True)
        return False
    with contextlib.suppress(FileExistsError):
        (root / _UNUSED).touch(exist_ok=False)
    return time.time() - (root / _UNUSED).stat().st_mtime > _UNUSED_SECONDS


def _remove(store: Store) -> None:
    """Unless a program has borrowed or fetched one of its releases."""
    stores = store.root.parent
    if any(store.is_lent(name, digest) for name in store.names() for digest in store.held(name)):
        return
    with (
        disk.scratch_folder(stores) as scratch,
        disk.lock(stores, wait=False),
        ownership.own(store.root),
    ):
        store.root.rename(scratch / store.root.name)
    log.info("removed the store %s, which no receiver has used for a day", store.root)
