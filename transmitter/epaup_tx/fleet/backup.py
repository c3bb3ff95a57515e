"""Copies of a home's catalog and blobs: a backup, taken while it serves, and a move."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sql

from epaup.errors import ConflictError, CorruptError, InputError, NotFoundError
from epaup.formats.release import blob_id
from epaup.system import disk
from epaup.system.parallel import in_order
from epaup.system.progress import Progress, silent
from epaup.trust.invite import home_invite
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx.fleet.home import Home
from epaup_tx.storage import schema
from epaup_tx.storage.backends import Backends
from epaup_tx.storage.blobs import claim
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.damage import missing_or_cut, note_damage
from epaup_tx.storage.repository import Repository
from epaup_tx.storage.restores import witnessed_writing
from epaup_tx.storage.retention import blobs_of

log = logging.getLogger("epaup.admin")

TABLES = [
    schema.meta,
    schema.settings,
    schema.keyrings,
    schema.tokens,
    schema.names,
    schema.heads,
    schema.records,
    schema.versions,
    schema.damaged_blobs,
]
PRESENCE_TABLES = [schema.receivers, schema.reports]

Blob = tuple[str, str]
"""A name, and one of its blobs."""


@dataclass(frozen=True)
class Moved:
    names: int
    blobs: int
    missing_blobs: int
    """Those that the home had already lost."""


def back_up(
    source: Repository, home: Home, folder: Path, allow_damage: bool, progress: Progress
) -> Path:
    """Every blob is checked as it is copied. The folder appears whole or not at all."""
    folder = folder.absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty", "give a new folder")
    with disk.scratch_folder(disk.make_folder(folder.parent)) as scratch:
        copy = Home(disk.make_folder(scratch / "home", 0o700), Backends())
        with contextlib.closing(copy.open_repository()) as target:
            lost = _copy_repository(source, target, progress)
            _report_damage(source, lost, allow_damage)
            with writing(target.database) as catalog:
                for name, blob in lost:
                    catalog.mark_damaged(name, [blob])
                catalog.mark_as_backup()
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
    old = home.as_remembered()
    new = home.using(catalog, blobs)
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
        missing = copy_blobs(source, target, copied, progress)
        with witnessed_writing(source.database) as ours:
            # A publish needs no server, so there may have been one meanwhile.
            needed = _all_blobs(ours)
            added = {blob: record for blob, record in needed.items() if blob not in copied}
            missing |= copy_blobs(source, target, added, progress)
            if moves_catalog:
                with writing(target.database) as theirs:
                    _check_vacant(theirs, ours)
                    _copy_tables(ours.connection, theirs.connection, TABLES + PRESENCE_TABLES)
                    theirs.set_witness(target.database.new_witness(theirs.connection, ""))
                ours.close_for_good()
            home.remember(new.backends)
            lost = len(missing & needed.keys())
            return Moved(ours.count_names("serving", "retired"), len(needed) - lost, lost)


def _report_damage(source: Repository, lost: set[Blob], allow_damage: bool) -> None:
    """Damage fails a backup, unless it was known already and a later publish has replaced it."""
    failures: list[str] = []
    replaced: list[str] = []
    for name in sorted({name for name, _ in lost}):
        blobs = {blob for of, blob in lost if of == name}
        with reading(source.database) as catalog:
            known = catalog.damaged(name)
            heads = [Head.FromString(named.head.payload) for named in catalog.current([name])]
            current = {version for h in heads for version in (h.stable.version, h.canary.version)}
            damage = _damage_by_version(catalog, name, blobs)
        for version, its_blobs in damage.items():
            is_replaced = version not in current and its_blobs <= known
            listed_in = replaced if is_replaced else failures
            listed_in.append(f"{name}@{version}")
            if version in current:  # So that the next publish does not build on it.
                note_damage(source.database, name, its_blobs)
    if failures and not allow_damage:
        raise CorruptError(
            f"no backup was made: blobs of {_some(failures)} are missing or wrong",
            "publish a name's current version again to mend it, "
            "or back up the rest with --allow-damage",
        )
    if failures or replaced:
        log.warning("the backup lacks %s, whose blobs are damaged", _some(failures + replaced))


def _damage_by_version(catalog: Catalog, name: str, lost: set[str]) -> dict[int, set[str]]:
    records = catalog.records(name)
    found = {}
    for version, record in catalog.versions.records(name):
        needed = blobs_of([records.get(record, b"")])
        needed.update(entry.blob for entry in catalog.route(name, record).values())
        if needed & lost:
            found[version] = needed & lost
    return found


def _some(versions: list[str]) -> str:
    more = f" and {len(versions) - 10} more" if len(versions) > 10 else ""
    return ", ".join(versions[:10]) + more


def _check_vacant(theirs: Catalog, ours: Catalog) -> None:
    """It may hold the same already, from a move that was cut short at its last step."""
    states = [(c.keyrings(), set(c.grants()), c.current(["*"])) for c in (theirs, ours)]
    if theirs.keyrings() and states[0] != states[1]:
        raise InputError("that catalog already holds a fleet", "give an empty database")


def _copy_repository(source: Repository, target: Repository, progress: Progress) -> set[Blob]:
    """Copy the catalog as it stood at one moment, and its blobs. Gives those that are damaged."""
    copied: set[Blob] = set()
    while True:
        with source.database.snapshot() as snapshot, target.database.writing() as connection:
            _copy_tables(snapshot, connection, TABLES)
        with reading(target.database) as catalog:
            needed = _all_blobs(catalog)
        left = {blob: record for blob, record in needed.items() if blob not in copied}
        lost = copy_blobs(source, target, left, progress)
        copied |= left.keys() - lost
        with reading(source.database) as catalog:
            still_named = _all_blobs(catalog, {name for name, _ in lost})
        # A blob that was collected meanwhile is not damage. The next snapshot does not name it.
        if all(still_named.get(blob) == needed[blob] for blob in lost):
            return lost


def _copy_tables(
    source: sql.Connection, target: sql.Connection, tables: Sequence[sql.Table]
) -> None:
    for table in tables:
        target.execute(table.delete())
        stored = source.execute(table.select(), execution_options={"yield_per": 1000})
        for rows in stored.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])


def _all_blobs(catalog: Catalog, names: set[str] | None = None) -> dict[Blob, str]:
    """The blobs of these names or of all, each with the digest of a record that describes it."""
    if names is None:
        names = {named.name for named in catalog.current(["*"])}
    found = {}
    for name in names:
        for digest, data in sorted(catalog.records(name).items()):
            for recipe in Record.FromString(data).recipes:
                found[name, blob_id(recipe)] = digest
        for digest, entry in sorted(catalog.entries(name).items()):
            found[name, entry.blob] = digest
    return found


def copy_blobs(
    source: Repository, target: Repository, blobs: Mapping[Blob, str], progress: Progress
) -> set[Blob]:
    """Gives those that the source lacks, or has with the wrong bytes."""
    outcomes: list[Blob | None] = []

    def note(lost: Blob | None) -> None:
        outcomes.append(lost)
        progress("copying blobs", len(outcomes), len(blobs))

    in_order(lambda blob: _copy(source, target, blob, blobs[blob]), sorted(blobs), note)
    return set(filter(None, outcomes))


def _copy(source: Repository, target: Repository, item: Blob, record: str) -> Blob | None:
    name, blob = item
    try:
        expected = next((e for e in source.expected_blobs(name, record) if e.blob == blob), None)
        if expected is None:  # It was a whole copy, which is no longer needed.
            return item
        if not missing_or_cut(target.blobs.find(name, [blob]), {blob: expected.size}):
            return None
        check = expected.new_check()
        with disk.scratch_folder(target.blobs.uploads()) as scratch:
            with (scratch / blob).open("wb") as file:
                for chunk in source.blobs.read(name, blob, 0):
                    check.feed(chunk)
                    file.write(chunk)
            check.finish()
            target.blobs.put(name, blob, scratch / blob)
    except (NotFoundError, CorruptError):
        return item
    return None
