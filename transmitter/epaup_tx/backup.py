"""A consistent copy of a home, taken while it serves."""

import contextlib
import shutil
from pathlib import Path

from epaup import disk
from epaup.errors import InputError, NotFoundError
from epaup.release import blob_id
from epaup_proto.v1.release_pb2 import Record
from epaup_tx.home import Home
from epaup_tx.service import schema
from epaup_tx.service.catalog import reading, writing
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


def back_up(source: Repository, home: Home, folder: Path) -> Path:
    """The folder appears whole or not at all."""
    folder = folder.absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty", "give a new folder")
    with disk.scratch_folder(disk.make_folder(folder.parent)) as scratch:
        copy = Home(disk.make_folder(scratch / "home", 0o700))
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


def _copy_once(source: Repository, target: Repository) -> set[tuple[str, str]]:
    with writing(source.database) as catalog, target.database.writing() as connection:
        for table in _TABLES:
            connection.execute(table.delete())
            for rows in catalog.connection.execute(table.select()).mappings().partitions(1000):
                connection.execute(table.insert(), [dict(row) for row in rows])
    missing = set()
    with reading(target.database) as catalog:
        names = [named.name for named in catalog.current(["*"])]
    for name in names:
        with reading(target.database) as catalog:
            records = [Record.FromString(data) for data in catalog.records(name).values()]
        blobs = {blob_id(recipe) for record in records for recipe in record.recipes}
        for blob in blobs - target.blobs.listing(name).keys():
            try:
                _copy_blob(source, target, name, blob)
            except NotFoundError:
                missing.add((name, blob))
    return missing


def _copy_blob(source: Repository, target: Repository, name: str, blob: str) -> None:
    with target.blobs.scratch() as scratch:
        with (scratch / blob).open("wb") as file:
            file.writelines(source.blobs.read(name, blob, 0))
        target.blobs.put(name, blob, scratch / blob)
