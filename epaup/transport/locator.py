"""Finding a fleet's transmitter."""

import os

from epaup.system.home import find_home
from epaup.transport.connection import Connection
from epaup.transport.origin import Origin
from epaup.trust.invite import home_invite
from epaup_proto.v1.trust_pb2 import Invite


class Locator:
    """Finds the transmitter that an invite names, or else the one that runs in the home."""

    def __init__(
        self, home: str | os.PathLike[str] | None, given: Invite | None, mirror: str | None = None
    ) -> None:
        self.home = find_home(home)
        self.given = given
        self.connection = Connection(self.invite, mirror)

    def invite(self) -> Invite:
        return self.given or home_invite(self.home)

    def origin(self) -> Origin:
        return self.connection

    def close(self) -> None:
        self.connection.close()
