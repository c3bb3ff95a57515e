"""Reaching a home's catalog and blobs, whether or not its server is running."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.formats.release import blob_id
from epaup.transport.connection import Connection
from epaup.transport.locator import Locator
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.trust_pb2 import Invite
from epaup_tx.fleet.home import Home

if TYPE_CHECKING:
    from epaup_tx.storage.repository import Repository


class HomeLocator(Locator):
    """With no invite and no running server, it opens the home's repository itself."""

    def __init__(self, home: str | os.PathLike[str] | None, given: Invite | None) -> None:
        super().__init__(home, given)
        self.files = Home(self.home)
        self._repository: Repository | None = None

    def set_up(self, *, may_found: bool = True) -> None:
        """Make the home a transmitter's, unless it is one or an invite names another."""
        if self.given or self.files.invite.exists():
            return
        from epaup_tx.fleet.setup import ensure_set_up  # It imports SQLAlchemy, which is slow.

        ensure_set_up(self.files, may_found=may_found)

    def invite(self) -> Invite:
        if not self.given and self.files.backends.catalog:
            self.set_up(may_found=False)  # A new home joins the fleet that is there.
        return super().invite()

    def origin(self) -> Connection | Repository:
        if self.given or self.files.is_served():
            return self.connection
        return self.repository()

    def repository(self) -> Repository:
        self.invite()  # Fails, with the next step, if there is no transmitter here.
        if self._repository is None:
            self._repository = self.files.open_repository()
        return self._repository

    def upload(self, name: str, recipe: Recipe, blob: Path) -> None:
        if self.given:
            self.connection.upload(name, recipe, blob)
        else:
            self.files.open_blobs().put(name, blob_id(recipe), blob)

    def close_repository(self) -> None:
        if self._repository:
            self._repository.close()
            self._repository = None

    def close(self) -> None:
        super().close()
        self.close_repository()
