"""The one secret string that lets a machine join a fleet."""

import base64
import os
from pathlib import Path

from google.protobuf.message import DecodeError

from epaup.errors import InputError, UnavailableError
from epaup.names import is_digest
from epaup.system.disk import read_file
from epaup.trust.rules import Anchor
from epaup_proto.v1.trust_pb2 import Invite

SERVER_NAME = "epaup-transmitter"
_PREFIX = "epaup1_"

InviteSource = str | os.PathLike[str] | None
"""The string itself, or a file that holds it. None: EPAUP_INVITE, or else the home's own."""


def encode_invite(invite: Invite) -> str:
    return _PREFIX + base64.urlsafe_b64encode(invite.SerializeToString()).decode().rstrip("=")


def decode_invite(text: str, origin: str) -> Invite:
    # Mail and chat wrap long lines. The error never repeats the text, which is a secret.
    compact = "".join(text.split()).strip("'\"")
    try:
        invite = Invite.FromString(base64.urlsafe_b64decode(compact.removeprefix(_PREFIX) + "=="))
    except (ValueError, DecodeError):
        invite = Invite()
    token_is_text = invite.token.isascii() and invite.token.isprintable()
    if not (
        compact.startswith(_PREFIX) and is_digest(invite.fleet) and invite.token and token_is_text
    ):
        raise InputError(
            f"{origin} does not hold a whole invite",
            f"copy all that `epaup-tx invite` prints, which starts with {_PREFIX}",
        )
    return invite


def given_invite(source: InviteSource) -> Invite | None:
    """The invite that the user gave, if any."""
    if source is None:
        text = os.environ.get("EPAUP_INVITE")
        return decode_invite(text, "EPAUP_INVITE") if text else None
    if _PREFIX in str(source)[:16]:
        return decode_invite(str(source), "the string given")
    try:
        return decode_invite(Path(source).read_text("utf-8-sig", "replace"), str(source))
    except OSError as error:
        raise InputError(
            f"cannot read the invite file {str(source)[:80]!r}: {error.strerror}",
            "save the output of `epaup-tx invite` there",
        ) from None


def home_invite(home: Path) -> Invite:
    """The invite that a transmitter leaves in its home, with the address that it last had."""
    if (text := read_file(home / "invite")) is None:
        raise UnavailableError(
            f"no transmitter has run in {home}, and no invite was given",
            "start `epaup-tx serve`, or set EPAUP_INVITE to the string from `epaup-tx invite`",
        )
    return decode_invite(text.decode(errors="replace"), str(home / "invite"))


def anchor_of(invite: Invite) -> Anchor:
    return Anchor(invite.fleet, invite.root, invite.keyring_version)
