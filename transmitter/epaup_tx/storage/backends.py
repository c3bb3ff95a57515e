"""Where a fleet's catalog and blobs are, when they are not inside its home."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.errors import InputError, require_extra
from epaup.system import disk
from epaup.system.disk import is_networked

if TYPE_CHECKING:
    from epaup_tx.storage.blobs import Blobs
    from epaup_tx.storage.database.base import Database


@dataclass(frozen=True)
class Backends:
    """Each is empty for the home's own. Neither is ever printed: a URL may hold a password."""

    catalog: str = field(default="", repr=False)
    blobs: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if self.catalog and not self.blobs:
            raise InputError(
                "replicas that share a catalog must share their blobs too",
                "give --blobs or EPAUP_BLOBS: s3://BUCKET/PREFIX, or a folder that all of them mount",
            )
        if self.blobs and not self.blobs.startswith(("s3://", "/")):
            raise InputError(
                "the blobs' place is neither s3://BUCKET/PREFIX nor an absolute path",
                "for another store that speaks S3, add ?endpoint=https://HOST:PORT",
            )

    def open_database(self, data: Path) -> Database:
        from epaup_tx.storage.migration import prepare_tables

        database = self._connect(data)
        try:
            prepare_tables(database, None if self.catalog else data / "serving")
        except BaseException:
            database.close()
            raise
        return database

    def _connect(self, data: Path) -> Database:
        if self.catalog:
            require_extra("postgres", "a PostgreSQL catalog")
            from epaup_tx.storage.database.postgres import Postgres

            return Postgres(self.catalog)
        from epaup_tx.storage.database.sqlite import Sqlite

        return Sqlite(disk.make_folder(data, 0o700) / "catalog.db")

    def open_blobs(self, data: Path) -> Blobs:
        if self.blobs.startswith("s3://"):
            from epaup_tx.storage.bucket import BucketBlobs

            return BucketBlobs(self.blobs, data.parent)
        from epaup_tx.storage.blobs import FolderBlobs

        if self.blobs:
            return FolderBlobs(Path(self.blobs), is_shared=True)
        return FolderBlobs(data / "blobs", is_shared=is_networked(data))


def recorded(file: Path) -> Backends:
    try:
        return Backends(**json.loads(disk.read_file(file) or b"{}"))
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            f"{file} is damaged", "delete it, and serve with --catalog and --blobs once"
        ) from None


def remember(file: Path, backends: Backends) -> None:
    if backends != recorded(file):
        disk.write_file(file, json.dumps(asdict(backends)).encode())


def choose(file: Path, catalog: str | None = None, blobs: str | None = None) -> Backends:
    """What is given, or else EPAUP_CATALOG and EPAUP_BLOBS, or else what the home remembers."""
    last = recorded(file)
    return Backends(
        (catalog or os.environ.get("EPAUP_CATALOG") or last.catalog).strip(),
        (blobs or os.environ.get("EPAUP_BLOBS") or last.blobs).strip(),
    )
