"""Multipart forms, in which the audio routes take a model's name beside a file."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesHeaderParser

from epaup.errors import InputError

_MOST_PARTS = 1000
_LONGEST_HEAD = 4096
_FIELD_NAME = re.compile(r"[A-Za-z0-9_.\[\]-]+")
_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]+/[a-z0-9.+-]+")


@dataclass(frozen=True)
class Part:
    name: str
    content: bytes
    filename: str | None = None
    media_type: str = "text/plain"

    @property
    def is_text(self) -> bool:
        return self.filename is None


def parse_form(content_type: str, data: bytes) -> list[Part]:
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise InputError("this route takes multipart/form-data", "send model and file as a form")
    separator = b"\r\n--" + boundary.encode(errors="replace")
    pieces = (b"\r\n" + data).split(separator, _MOST_PARTS + 1)
    if not pieces[-1].startswith(b"--"):
        raise InputError(f"the form is cut short, or has more than {_MOST_PARTS:,} parts")
    return [_parse_part(piece) for piece in pieces[1:-1]]


def encode_form(parts: Iterable[Part]) -> tuple[str, bytes]:
    """The content type, and the body."""
    boundary = secrets.token_hex(16)
    pieces = []
    for part in parts:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{part.name}"'
        if not part.is_text:
            head += f'; filename="{part.filename}"\r\nContent-Type: {part.media_type}'
        pieces += [head.encode(), b"\r\n\r\n", part.content, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return f"multipart/form-data; boundary={boundary}", b"".join(pieces)


def _parse_part(piece: bytes) -> Part:
    """Names are kept to plain characters, so that no other parser can read them differently."""
    head, _, content = piece.partition(b"\r\n\r\n")
    headers = BytesHeaderParser().parsebytes(head[:_LONGEST_HEAD].lstrip())
    name = headers.get_param("name", header="content-disposition")
    media_type = headers.get_content_type()
    if not (isinstance(name, str) and _FIELD_NAME.fullmatch(name)):
        raise InputError("a part of the form has no plain name")
    if not _MEDIA_TYPE.fullmatch(media_type):
        media_type = "application/octet-stream"
    filename = headers.get_filename()
    if filename is not None:
        filename = re.sub(r"[^A-Za-z0-9_.-]", "_", filename)
    return Part(name, content, filename, media_type)
