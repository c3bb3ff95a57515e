"""A release, as its signed record describes it. Pure, like the trust rules."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from epaup.errors import CorruptError, InputError, RefusedError, TrustError
from epaup.limits import LIMITS, check_limit
from epaup.names import digest_of, is_digest
from epaup_proto.v1.release_pb2 import File, Frame, Manifest, Pointer, Recipe, Record

M = TypeVar("M", bound=Message)
INVESTIGATE = "check the invite, and who can write to the transmitter"

FORMAT = 3
"""Of the records and manifests that are written. Every earlier one is read too."""
SIGNATURE_FILE = "model.sig"

_MOST_RECIPES = 8
_LONGEST_NAME_BYTES = 255


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise TrustError(f"a {kind.__name__.lower()} cannot be parsed", INVESTIGATE) from None


@dataclass(frozen=True)
class Release:
    """A record that hangs from a trusted head by its digest, and is safe to act on."""

    name: str
    pointer: Pointer
    record: Record
    manifest: Manifest
    encoded: bytes

    @property
    def digest(self) -> str:
        return self.pointer.release

    @property
    def version(self) -> int:
        return self.pointer.version

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files)


@dataclass(frozen=True, slots=True)
class PlacedFrame:
    """A frame, and where in the release its bytes go."""

    frame: Frame
    file: File
    offset: int


def open_release(name: str, pointer: Pointer, encoded: bytes) -> Release:
    """Check a record against the pointer that names it, and against the format's rules."""
    label = f"{name}@{pointer.version}"
    if digest_of(encoded) != pointer.record:
        raise CorruptError(f"the record of {label} is not the one that was signed", "publish again")
    record = parse(Record, encoded)
    check_format(f"the record of {label}", record.format)
    if digest_of(record.manifest) != pointer.release:
        raise TrustError(f"the record of {label} describes another release", "publish again")
    release = Release(name, pointer, record, parse(Manifest, record.manifest), encoded)
    check_format(f"the manifest of {label}", release.manifest.format)
    try:
        check_files([file.name for file in release.manifest.files], release.size)
        _check_digests(release.manifest)
        check_limit("recipes", len(record.recipes), _MOST_RECIPES)
        for recipe in record.recipes:
            _check_recipe(release, recipe)
    except InputError as error:
        raise TrustError(f"{label} is malformed: {error.message}", "publish again") from None
    return release


def check_format(what: str, found: int, newest: int = FORMAT) -> None:
    if found > newest:
        raise RefusedError(
            f"{what} has format {found}, and this epaup reads up to {newest}", "upgrade epaup"
        )


def check_files(names: list[str], size: int) -> None:
    """Each name stays inside its folder, and means its own file on any file system."""
    check_limit("files in a release", len(names), LIMITS.files)
    check_limit("bytes in a release", size, LIMITS.release_bytes)
    folded = {unicodedata.normalize("NFD", name).casefold() for name in [*names, SIGNATURE_FILE]}
    for name in names:
        if not _is_plain_path(name):
            raise InputError(f"a release cannot hold a file named {name[:80]!r}", "rename it")
    folders = {str(parent) for name in folded for parent in PurePosixPath(name).parents}
    if len(folded) != len(names) + 1 or folded & folders:
        raise InputError(
            f"file names clash with each other or with {SIGNATURE_FILE}", "rename one of them"
        )


def place_frames(release: Release, recipe: Recipe) -> Iterator[PlacedFrame]:
    return lay_frames(release.manifest, recipe.frames)


def lay_frames(manifest: Manifest, frames: Iterable[Frame]) -> Iterator[PlacedFrame]:
    """Lay a recipe's frames end to end over a release's files."""
    frames = iter(frames)
    for file in manifest.files:
        offset = 0
        while offset < file.size:
            frame = next(frames, None)
            if frame is None:
                break
            if any(each.origin + each.size > offset + each.start for each in frame.repeats):
                raise InputError(f"a frame repeats bytes that {file.name} has not had yet")
            yield PlacedFrame(frame, file, offset)
            offset += frame.size
        if offset != file.size:
            raise InputError(f"a recipe's frames do not fill {file.name}")
    if next(frames, None):
        raise InputError("a recipe has more frames than its files hold")


def blob_id(recipe: Recipe) -> str:
    return hashlib.sha256(b"".join(frame.sha256 for frame in recipe.frames)).hexdigest()


def blob_size(recipe: Recipe) -> int:
    return sum(frame.coded_size for frame in recipe.frames)


def source_of(recipe: Recipe) -> Pointer | None:
    return recipe.source if recipe.HasField("source") else None


def route_recipe(record: Record) -> Recipe:
    """The last step of the route from nothing: the `full`, or else the first delta."""
    plain = [recipe for recipe in record.recipes if not recipe.embedding]
    if not plain:
        raise TrustError("a release has no recipe that every receiver can follow", "publish again")
    return min(plain, key=lambda recipe: recipe.HasField("source"))


def check_frames(recipe: Recipe) -> None:
    """What can be checked of a recipe without its release."""
    check_limit("bytes in a blob", blob_size(recipe), 2 * LIMITS.release_bytes)
    for frame in recipe.frames:
        check_limit("bytes in a frame", max(frame.size, frame.coded_size), LIMITS.frame_bytes)
        referenced = sum(span.size for span in frame.reference)
        if not frame.size or len(frame.sha256) != 32 or referenced not in (0, frame.size):
            raise InputError("a frame is malformed")
        if any(span.offset > LIMITS.release_bytes for span in frame.reference):
            raise InputError("a frame refers to bytes past any file's end")
        if frame.reference and source_of(recipe) is None:
            raise InputError("a frame refers to a source, but its recipe has none")
        _check_repeats(frame)


def _check_repeats(frame: Frame) -> None:
    end = 0
    for repeat in frame.repeats:
        if repeat.start < end or not 0 < repeat.size <= frame.size - repeat.start:
            raise InputError("a frame's repeats overlap, or lie outside it")
        end = repeat.start + repeat.size


def _is_plain_path(name: str) -> bool:
    if not name.isprintable() or "\\" in name or len(name.encode()) > _LONGEST_NAME_BYTES:
        return False
    return all(part and not part.startswith(".") for part in name.split("/"))


def _check_digests(manifest: Manifest) -> None:
    """A file has only its format's digest, so that every reader checks it in the same way."""
    for file in manifest.files:
        expected, other = file.blake3, file.sha256
        if manifest.format < 2:
            expected, other = other, expected
        if other or not is_digest(expected):
            raise InputError(f"{file.name} lacks the one digest that its format asks for")


def _check_recipe(release: Release, recipe: Recipe) -> None:
    check_frames(recipe)
    list(place_frames(release, recipe))
    source = source_of(recipe)
    if source is not None and not (is_digest(source.release) and is_digest(source.record)):
        raise InputError("a delta's source is not named by digests")
