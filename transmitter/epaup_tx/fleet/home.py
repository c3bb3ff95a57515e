"""A transmitter's home.

keys/          root.pem, publisher.pem and tls-authority.pem, with their public halves
transmitter/   catalog.db, its witness/ and its reserve of space, and blobs/
backends.json  where those are instead, if they are elsewhere
invite         how this account's programs reach the server, with its last address
revoked/       the hashes of the invites that were revoked from here
published/     the releases last published from here, which the next deltas start from
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.errors import InputError, UnavailableError
from epaup.system import disk
from epaup.trust.invite import home_invite
from epaup_tx.storage import backends
from epaup_tx.storage.backends import Backends

if TYPE_CHECKING:
    from epaup_tx.storage.blobs import Blobs
    from epaup_tx.storage.repository import Repository


@dataclass(frozen=True)
class Home:
    path: Path
    chosen: Backends | None = None

    @property
    def backends(self) -> Backends:
        return self.chosen or backends.choose(self._backends_file)

    @property
    def _backends_file(self) -> Path:
        return self.path / "backends.json"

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
    def revoked(self) -> Path:
        return self.path / "revoked"

    @property
    def data(self) -> Path:
        return self.path / "transmitter"

    @property
    def serving(self) -> Path:
        """Locked by the server from the moment that `invite` has its address."""
        return self.data / "serving"

    def is_served(self) -> bool:
        return disk.is_locked(self.serving)

    def using(self, catalog: str | None, blobs: str | None) -> Home:
        return Home(self.path, backends.choose(self._backends_file, catalog, blobs))

    def as_remembered(self) -> Home:
        """Whatever the environment says."""
        return Home(self.path, backends.recorded(self._backends_file))

    def remember(self, chosen: Backends) -> None:
        backends.remember(self._backends_file, chosen)

    def open_blobs(self) -> Blobs:
        return self.backends.open_blobs(self.data)

    def open_repository(self, *, checked: bool = True) -> Repository:
        from epaup_tx.storage.repository import Repository

        blobs = self.open_blobs()
        repository = Repository(self.backends.open_database(self.data), blobs)
        try:
            if checked and self.backends.blobs:
                self._check_fleet(repository)
        except BaseException:
            repository.close()
            raise
        return repository

    def _check_fleet(self, repository: Repository) -> None:
        """The home, the catalog and the blobs must all be one fleet's."""
        fleet = repository.fleet()
        label = repository.database.label
        move = "to take this home's fleet there, run `epaup-tx move`"
        if self.invite.exists() and fleet is None:
            raise InputError(
                f"the catalog {label} holds no fleet, and {self.path} has one of its own",
                f"{move}; for a new one, use another EPAUP_HOME",
            )
        if self.invite.exists() and fleet != home_invite(self.path).fleet:
            raise InputError(
                f"the catalog {label} holds another fleet, and {self.path} has one of its own",
                "use another EPAUP_HOME",
            )
        if fleet and repository.blobs.owner() != fleet:
            raise InputError(
                f"the blob store given is not that of the fleet in {label}",
                f"give the --blobs that it was set up with; {move}",
            )


def no_fleet(repository: Repository) -> UnavailableError:
    return UnavailableError(
        f"the catalog {repository.database.label} holds no fleet yet",
        "run `epaup-tx serve` or `epaup-tx invite` against it once, from a home that will keep the keys",
    )
