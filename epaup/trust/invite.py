"""The one secret string that lets a machine join a fleet."""

import base64
import os
import re
from pathlib import Path

from google.protobuf.message import DecodeError

from epaup.errors import InputError, UnavailableError
from epaup.names import is_digest
from epaup.secrecy import name_of_secret_file, secret_in
from epaup.system.disk import read_file
from epaup.trust.rules import Anchor
from epaup_proto.v1.trust_pb2 import Invite

SERVER_NAME = "epaup-transmitter"
_PREFIX = "epaup1_"
# What `epaup-tx invite` says beside the string, which a terminal or `2>&1` keeps with it.
_NOTE = re.compile(r"^\s*(invite \w+ may |for other machines, |founded a new fleet ).*", re.M)
_EMPTY_HINT = "give the string from `epaup-tx invite`, or unset it to use this machine's own fleet"

InviteSource = str | os.PathLike[str] | None
"""The string itself, or a file that holds it. None: EPAUP_INVITE, or else the home's own."""


def encode_invite(invite: Invite) -> str:
    return _PREFIX + base64.urlsafe_b64encode(invite.SerializeToString()).decode().rstrip("=")


def decode_invite(text: str, origin: str) -> Invite:
    """The error never repeats the text, which is a secret."""
    # Mail and chat wrap long lines.
    compact = "".join(_NOTE.sub("", text).split()).strip("'\"")
    try:
        invite = Invite.FromString(base64.urlsafe_b64decode(compact.removeprefix(_PREFIX) + "=="))
    except (ValueError, DecodeError):
        invite = Invite()
    has_token = bool(invite.token) and invite.token.isascii() and invite.token.isprintable()
    if not (compact.startswith(_PREFIX) and is_digest(invite.fleet) and has_token):
        raise InputError(
            f"{origin} does not hold a whole invite",
            f"give the whole line from `epaup-tx invite` that starts with {_PREFIX}, and no more",
        )
    return invite


def given_invite(source: InviteSource) -> Invite | None:
    """The invite that the user gave, if any."""
    if source is None:
        return _invite_in_environment()
    if source == "":
        raise InputError("the invite given is empty", _EMPTY_HINT)
    if _PREFIX in str(source)[:16] or secret_in(str(source)) == "an invite":
        return decode_invite(str(source), "the string given")
    try:
        return decode_invite(Path(source).read_text("utf-8-sig", "replace"), str(source))
    except OSError as error:
        raise InputError(
            f"cannot read an invite from {name_of_secret_file(Path(source))}: {error.strerror}",
            "save the output of `epaup-tx invite` there",
        ) from None


def _invite_in_environment() -> Invite | None:
    # Most often a secret that failed to load. To go on would use another fleet, or found one.
    text = os.environ.get("EPAUP_INVITE")
    if text is not None and text.strip():
        return decode_invite(text, "EPAUP_INVITE")
    if text is not None:
        raise InputError("EPAUP_INVITE is set, but empty", _EMPTY_HINT)
    if os.environ.get("EPAUP_INVITE_FILE") == "":
        raise InputError("EPAUP_INVITE_FILE is set, but empty", _EMPTY_HINT)
    return None


def home_invite(home: Path) -> Invite:
    """The invite that a transmitter leaves in its home, with the address that it last had."""
    text = read_file(home / "invite")
    if text is None:
        raise UnavailableError(
            f"no transmitter has run in {home}, and no invite was given",
            "start `epaup-tx serve`, or set EPAUP_INVITE to the string from `epaup-tx invite`",
        )
    return decode_invite(text.decode(errors="replace"), str(home / "invite"))


def anchor_of(invite: Invite) -> Anchor:
    return Anchor(invite.fleet, invite.root, invite.keyring_version)
