"""Copies of a home's catalog and blobs: a backup, taken while it serves, and a move."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from epaup.errors import ConflictError, InputError
from epaup.system import disk
from epaup.system.progress import Progress, silent
from epaup.trust.invite import home_invite
from epaup_tx.fleet.home import Home
from epaup_tx.storage.backends import Backends
from epaup_tx.storage.blobs import claim
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.copying import (
    PRESENCE_TABLES,
    TABLES,
    all_blobs,
    copy_blobs,
    copy_repository,
    copy_tables,
)
from epaup_tx.storage.repository import Repository


@dataclass(frozen=True)
class Moved:
    names: int
    blobs: int
    missing_blobs: int
    """Those that the home had already lost."""


def back_up(source: Repository, home: Home, folder: Path) -> Path:
    """The folder appears whole or not at all."""
    folder = folder.absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty", "give a new folder")
    with disk.scratch_folder(disk.make_folder(folder.parent)) as scratch:
        copy = Home(disk.make_folder(scratch / "home", 0o700), Backends())
        with contextlib.closing(copy.open_repository()) as target:
            copy_repository(source, target)
        if home.root_key.parent.exists():
            shutil.copytree(home.root_key.parent, copy.root_key.parent)
        shutil.copy(home.invite, copy.invite)
        for path in [*copy.path.rglob("*"), copy.path]:
            disk.sync(path)
        copy.path.replace(folder)
    disk.sync(folder.parent)
    return folder


def move(home: Home, catalog: str | None, blobs: str | None, progress: Progress = silent) -> Moved:
    """Take a home's fleet to other back ends. Until the last step, the home is as it was."""
    old, new = home.as_remembered(), home.using(catalog, blobs)
    fleet = home_invite(home.path).fleet
    if new.backends == old.backends:
        raise InputError("the home already uses those back ends", "give new --catalog and --blobs")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(disk.lock(disk.make_folder(home.data, 0o700), wait=False))
        except BlockingIOError:
            raise ConflictError(
                f"a transmitter is serving {home.path}",
                "stop it; receivers go on serving meanwhile",
            ) from None
        source = stack.enter_context(contextlib.closing(old.open_repository()))
        target = stack.enter_context(contextlib.closing(new.open_repository(checked=False)))
        moves_catalog = source.database.label != target.database.label or not target.fleet()
        with reading(source.database) as ours, reading(target.database) as theirs:
            if moves_catalog:
                _check_vacant(theirs, ours)
            copied = all_blobs(ours)
        claim(target.blobs, fleet)
        missing = copy_blobs(source, target, copied, progress)
        with writing(source.database) as ours:
            # A publish needs no server, so there may have been one meanwhile.
            needed = all_blobs(ours)
            missing |= copy_blobs(source, target, needed - copied, progress)
            if moves_catalog:
                with writing(target.database) as theirs:
                    _check_vacant(theirs, ours)
                    copy_tables(ours.connection, theirs.connection, TABLES + PRESENCE_TABLES)
                ours.close_for_good()
            home.remember(new.backends)
            return Moved(ours.count_names(), len(needed - missing), len(needed & missing))


def _check_vacant(theirs: Catalog, ours: Catalog) -> None:
    """It may hold the same already, from a move that was cut short at its last step."""
    states = [(c.keyrings(), set(c.grants()), c.current(["*"])) for c in (theirs, ours)]
    if theirs.keyrings() and states[0] != states[1]:
        raise InputError("that catalog already holds a fleet", "give an empty database")
