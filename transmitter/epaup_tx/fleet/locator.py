"""Reaching a home's catalog and blobs, whether or not its server is running."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from epaup.errors import InputError
from epaup.transport.connection import Connection
from epaup.transport.locator import Locator
from epaup_proto.v1.trust_pb2 import Invite
from epaup_tx.fleet.home import Home

if TYPE_CHECKING:
    from epaup_tx.storage.blobs import Blobs
    from epaup_tx.storage.repository import Repository

log = logging.getLogger("epaup.publisher")


class HomeLocator(Locator):
    """With no invite and no running server, it opens the home's repository itself."""

    def __init__(self, home: str | os.PathLike[str] | None, given: Invite | None) -> None:
        super().__init__(home, given)
        self.files = Home(self.home)
        self._repository: Repository | None = None
        self._blobs: Blobs | None = None

    def set_up(self, *, may_found: bool = True) -> None:
        """Make the home a transmitter's, unless it is one or an invite names another."""
        if self.given or self.files.invite.exists():
            return
        from epaup_tx.fleet.setup import ensure_set_up  # It imports SQLAlchemy, which is slow.

        if ensure_set_up(self.files, may_found=may_found):
            log.warning(
                "founded a new fleet in %s, since no invite was given. To publish to a fleet that "
                "exists, set EPAUP_INVITE to the string from `epaup-tx invite --role publish` on "
                "its transmitter, or EPAUP_HOME to its home",
                self.home,
            )

    def set_up_to_publish(self) -> None:
        """A CI job with no invite has most likely lost its secret, and no one reads its warnings."""
        is_in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        if is_in_ci and not (
            self.given or self.files.invite.exists() or self.files.backends.catalog
        ):
            raise InputError(
                f"no invite was given, and under CI no new fleet is founded in {self.home}",
                "check that the job's secret reaches EPAUP_INVITE; "
                "for a fleet of the job's own, run `epaup-tx invite` first",
            )
        self.set_up(may_found=not is_in_ci)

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

    def blobs(self) -> Blobs:
        """The home's own programs store blobs there themselves, even while its server runs."""
        if self._blobs is None:
            self._blobs = self.files.open_blobs()
        return self._blobs

    def close_repository(self) -> None:
        self._blobs = None
        if self._repository:
            self._repository.close()
            self._repository = None

    def close(self) -> None:
        super().close()
        self.close_repository()
