"""Copies of a home's catalog and blobs: a backup, taken while it serves, and a move."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sql

from epaup import disk
from epaup.errors import ConflictError, InputError, NotFoundError
from epaup.invite import home_invite
from epaup.progress import Progress, silent
from epaup.workers import in_order
from epaup_tx.backends import Backends
from epaup_tx.home import Home
from epaup_tx.service import schema
from epaup_tx.service.blobs import claim
from epaup_tx.service.catalog import Catalog, reading, writing
from epaup_tx.service.collect import blobs_named
from epaup_tx.service.repository import Repository

_TABLES = [
    schema.meta,
    schema.settings,
    schema.keyrings,
    schema.tokens,
    schema.names,
    schema.heads,
    schema.records,
]
_ROLL = [schema.receivers, schema.reports, schema.newer_keyrings]

Blob = tuple[str, str]
"""A name, and one of its blobs."""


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


def copy_repository(source: Repository, target: Repository) -> None:
    """Copy the catalog as it stood at one moment, and every blob that it names."""
    missing = None
    # Blobs that were collected meanwhile are not in the next snapshot. Those that are, are lost.
    while missing != (missing := _copy_once(source, target)) and missing:
        pass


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
            copied = _all_blobs(ours)
        claim(target.blobs, fleet)
        missing = _copy_blobs(source, target, copied, progress)
        with writing(source.database) as ours:
            # A publish needs no server, so there may have been one meanwhile.
            needed = _all_blobs(ours)
            missing |= _copy_blobs(source, target, needed - copied, progress)
            if moves_catalog:
                with writing(target.database) as theirs:
                    _check_vacant(theirs, ours)
                    _copy_tables(ours.connection, theirs.connection, _TABLES + _ROLL)
                ours.close_for_good()
            home.remember(new.backends)
            return Moved(ours.count_names(), len(needed - missing), len(needed & missing))


def _check_vacant(theirs: Catalog, ours: Catalog) -> None:
    """It may hold the same already, from a move that was cut short at its last step."""
    states = [(c.keyrings(), set(c.grants()), c.current(["*"])) for c in (theirs, ours)]
    if theirs.keyrings() and states[0] != states[1]:
        raise InputError("that catalog already holds a fleet", "give an empty database")


def _copy_once(source: Repository, target: Repository) -> set[Blob]:
    with source.database.snapshot() as snapshot, target.database.writing() as connection:
        _copy_tables(snapshot, connection, _TABLES)
    with reading(target.database) as catalog:
        needed = _all_blobs(catalog)
    return _copy_blobs(source, target, needed, silent)


def _copy_tables(
    source: sql.Connection, target: sql.Connection, tables: Sequence[sql.Table]
) -> None:
    for table in tables:
        target.execute(table.delete())
        stored = source.execute(table.select(), execution_options={"yield_per": 1000})
        for rows in stored.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])


def _all_blobs(catalog: Catalog) -> set[Blob]:
    names = [named.name for named in catalog.current(["*"])]
    return {(name, blob) for name in names for blob in blobs_named(catalog, name)}


def _copy_blobs(
    source: Repository, target: Repository, blobs: set[Blob], progress: Progress
) -> set[Blob]:
    """Gives those that the source lacks."""

    def copy(item: Blob) -> Blob | None:
        if target.blobs.has(*item):
            return None
        with target.blobs.scratch() as scratch:
            try:
                with (scratch / "blob").open("wb") as file:
                    file.writelines(source.blobs.read(*item, 0))
            except NotFoundError:
                return item
            target.blobs.put(*item, scratch / "blob")
        return None

    outcomes: list[tuple[str, str] | None] = []

    def note(lost: tuple[str, str] | None) -> None:
        outcomes.append(lost)
        progress("copying blobs", len(outcomes), len(blobs))

    in_order(copy, sorted(blobs), note)
    return set(filter(None, outcomes))
