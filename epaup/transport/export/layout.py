"""An export's files, for the one who writes them and for those who read.

index                   names the pages. It is the only file that is ever replaced
pages/DIGEST            some of the names, each with its head and a list of its files
files/XX/ID/DIGEST.N    part N of a record or a blob. XX and ID come from the name's digest

A name is no part of a path, since FAT and Windows cannot spell them all.
"""

import contextlib
import hashlib
import re
from collections.abc import Generator, Iterator

from epaup.errors import UnavailableError
from epaup.formats.release import check_format, parse
from epaup.limits import LIMITS, MIB
from epaup.names import digest_of, is_digest, is_name
from epaup.system.cancellation import Cancellation
from epaup.transport.export.places import DRAFT, Place
from epaup_proto.v1.export_pb2 import ExportedFile, ExportedName, ExportIndex, ExportPage

INDEX = "index"
FOLDERS = ("pages", "files")
PART_BYTES = 256 * MIB
"""FAT holds no file of 4 GiB, and some caches none of 512 MB."""
MEND = "let the copy finish, or run `epaup-tx export --verify` and copy it again"

_DIGEST_BYTES = 32
_OURS = re.compile(
    rf"(pages/[0-9a-f]{{64}}|files/[0-9a-f]{{2}}/[0-9a-f]{{30}}/[0-9a-f]{{64}}\.[0-9]+)({DRAFT})?"
)


class IncompleteError(UnavailableError):
    """A file is missing, cut short or changed, as it may be while the export is being copied."""

    def __init__(self, place: Place, fault: str) -> None:
        super().__init__(f"the export at {place.label} is incomplete or damaged: {fault}", MEND)


def is_ours(path: str) -> bool:
    return bool(_OURS.fullmatch(path))


def page_path(digest: bytes) -> str:
    return f"pages/{digest.hex()}"


def page_number(name: str, pages: int) -> int:
    return hashlib.sha256(name.encode()).digest()[0] % pages


def parts_of(name: str, file: ExportedFile) -> Iterator[tuple[str, int]]:
    """The path and the size of each."""
    folder = digest_of(name.encode())
    for number, start in enumerate(range(0, file.size, PART_BYTES)):
        path = f"files/{folder[:2]}/{folder[2:32]}/{file.digest}.{number}"
        yield path, min(PART_BYTES, file.size - start)


def encode_index(index: ExportIndex) -> bytes:
    payload = index.SerializeToString()
    return hashlib.sha256(payload).digest() + payload


def read_index(place: Place, cancellation: Cancellation) -> ExportIndex | None:
    """None if there is no export."""
    try:
        content = _read_message(place, INDEX, cancellation)
    except FileNotFoundError:
        return None
    payload = content[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != content[:_DIGEST_BYTES]:
        raise IncompleteError(place, "its index is not as it was written")
    index = parse(ExportIndex, payload)
    check_format(f"the export at {place.label}", index.format)
    if not 1 <= len(index.newest.pages) <= 256 or len(index.previous.pages) > 256:
        raise IncompleteError(place, "its index is malformed")
    return index


def read_page(place: Place, digest: bytes, cancellation: Cancellation) -> dict[str, ExportedName]:
    try:
        content = _read_message(place, page_path(digest), cancellation)
    except FileNotFoundError:
        raise IncompleteError(place, "a page of names is missing") from None
    if hashlib.sha256(content).digest() != digest:
        raise IncompleteError(place, "a page of names is not as it was written")
    names = parse(ExportPage, content).names
    if not all(map(_is_well_formed, names)):
        raise IncompleteError(place, "a page of names is malformed")
    return {exported.name: exported for exported in names}


def read_file(
    place: Place, name: str, file: ExportedFile, offset: int, cancellation: Cancellation
) -> Generator[bytes, None, None]:
    """A record or a blob, from an offset. Raises FileNotFoundError if some of it is not there."""
    for path, size in parts_of(name, file):
        if offset < size:
            with contextlib.closing(place.read(path, offset, cancellation)) as chunks:
                for chunk in chunks:
                    yield chunk[: size - offset]
                    offset = min(size, offset + len(chunk))
                    if offset == size:
                        break
        if offset < size:
            raise FileNotFoundError
        offset -= size


def _is_well_formed(exported: ExportedName) -> bool:
    return is_name(exported.name) and all(
        is_digest(file.digest) and file.size <= 2 * LIMITS.release_bytes for file in exported.files
    )


def _read_message(place: Place, path: str, cancellation: Cancellation) -> bytes:
    content = bytearray()
    with contextlib.closing(place.read(path, 0, cancellation)) as chunks:
        for chunk in chunks:
            content += chunk
            if len(content) > LIMITS.message_bytes:
                raise IncompleteError(place, f"{path} is too large")
    return bytes(content)
