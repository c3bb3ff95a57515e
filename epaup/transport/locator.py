"""Finding a fleet's transmitter."""

import os

from epaup.system.home import find_home
from epaup.transport.connection import Connection
from epaup.transport.export.origin import Export, open_export
from epaup.transport.origin import Origin
from epaup.trust.invite import home_invite
from epaup_proto.v1.trust_pb2 import Invite


class Locator:
    """Finds the transmitter that an invite names, or else the one that runs in the home.

    With an export, the invite only says whom to trust.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None,
        given: Invite | None,
        mirror: str | None = None,
        export: str | os.PathLike[str] | None = None,
    ) -> None:
        self.home = find_home(home)
        self.given = given
        self.connection = Connection(self.invite, mirror)
        self._export = open_export(export, mirror)

    def invite(self) -> Invite:
        return self.given or home_invite(self.home)

    def origin(self) -> Origin:
        return self.feed()

    def feed(self) -> Connection | Export:
        """What tells of each change."""
        return self._export or self.connection

    def close(self) -> None:
        self.feed().close()
