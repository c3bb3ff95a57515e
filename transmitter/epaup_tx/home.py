"""A transmitter's home.

keys/          root.pem, publisher.pem and tls-authority.pem, with their public halves
transmitter/   catalog.db and blobs/
invite         how this account's programs reach the server, with its last address
published/     the releases last published from here, which the next deltas start from
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from epaup import disk

if TYPE_CHECKING:
    from epaup_tx.service.blobs import Blobs
    from epaup_tx.service.repository import Repository


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def root_key(self) -> Path:
        return self.path / "keys" / "root.pem"

    @property
    def publisher_key(self) -> Path:
        return self.path / "keys" / "publisher.pem"

    @property
    def authority_key(self) -> Path:
        return self.path / "keys" / "tls-authority.pem"

    @property
    def invite(self) -> Path:
        return self.path / "invite"

    @property
    def data(self) -> Path:
        return self.path / "transmitter"

    @property
    def serving(self) -> Path:
        """Locked by the server from the moment that `invite` has its address."""
        return self.data / "serving"

    def is_served(self) -> bool:
        return disk.is_locked(self.serving)

    def open_blobs(self) -> Blobs:
        from epaup_tx.service.blobs import FolderBlobs

        return FolderBlobs(self.data / "blobs")

    def open_repository(self) -> Repository:
        from sqlalchemy import URL

        from epaup_tx.service.repository import Repository
        from epaup_tx.service.schema import Database

        catalog = disk.make_folder(self.data, 0o700) / "catalog.db"
        if not catalog.exists():
            catalog.touch(0o600)  # It holds the TLS key, and SQLite's other files take its mode.
        return Repository(Database(URL.create("sqlite", database=str(catalog))), self.open_blobs())

    def ensure_set_up(self) -> None:
        if not self.invite.exists():
            from epaup_tx.first_run import set_up

            set_up(self)
