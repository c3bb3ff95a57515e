"""Parsing protobuf messages that come from outside."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from epaup.errors import TrustError

M = TypeVar("M", bound=Message)
INVESTIGATE = "check the invite, and who can write to the transmitter"


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise TrustError(f"a {kind.__name__.lower()} cannot be parsed", INVESTIGATE) from None
