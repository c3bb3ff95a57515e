"""The passes over an adapter's files: one for each recipe, each writing that recipe's blob."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from epaup.codec.buffers import MOST_CODERS, Buffers
from epaup.codec.entropy import Bytes, Payload
from epaup.codec.orders import Orders
from epaup.errors import CorruptError
from epaup.formats.file_digests import Hash, new_blake3
from epaup.formats.release import FORMAT
from epaup.system import disk
from epaup.system.parallel import in_order
from epaup.system.progress import Progress
from epaup_proto.v1.release_pb2 import Base, Frame, Manifest, Recipe
from epaup_tx.pack.coding import check_finite, encode_piece, frame_of, read_piece, total_size
from epaup_tx.pack.pieces import Piece, read_structures
from epaup_tx.pack.repeats import find_repeats
from epaup_tx.read.adapter import Adapter, FileData
from epaup_tx.read.files import check_one_save


@dataclass(frozen=True)
class Blob:
    recipe: Recipe
    path: Path


@dataclass(frozen=True)
class _Coded:
    piece: Piece
    data: Bytes
    payload: Payload
    frame: Frame


class Outlet(Protocol):
    """Where the first blob goes while it is being coded."""

    id: str
    has_neighbours: bool
    """Whether a receiver on this machine would take the files, if they were on disk."""

    def open(self, manifest: Manifest, recipe: Recipe, blob: Path, *, is_copied: bool) -> None: ...

    def add(self, frame: Frame) -> None: ...


class BlobWriter:
    """The first pass also checks and hashes the files, and copies them to `folder` if any is on disk.

    Later passes read that copy. So every blob holds exactly the bytes that were hashed, whatever
    happens to the user's folder meanwhile.
    """

    def __init__(
        self,
        adapter: Adapter,
        scratch: Path,
        progress: Progress,
        *,
        with_sha256: bool,
        base: Base,
        outlet: Outlet | None = None,
    ) -> None:
        self.folder = scratch / "files"
        self.files: dict[str, FileData] = dict(adapter.files)
        self._on_disk = {name: data for name, data in self.files.items() if isinstance(data, Path)}
        self._stamps = {path: disk.stamp(path) for path in self._on_disk.values()}
        self._stamps.update(adapter.stamps)
        self.structures = read_structures(self.files)
        try:
            self.repeats = find_repeats(self.files, self.structures)
        except CorruptError:
            check_one_save(self._stamps)
            raise
        self.blobs: list[Blob] = []
        self.blake3 = {name: new_blake3(file.size) for name, file in self.structures.items()}
        self.sha256: dict[str, Hash] = {}
        if with_sha256:
            self.sha256 = {name: hashlib.sha256() for name in self.structures}
        self.adapter = adapter
        self._scratch = scratch
        self._progress = progress
        self._buffers = Buffers()
        self._copies: dict[str, int] = {}
        self._base = base
        self.outlet = outlet
        self.is_copied = bool(self._on_disk or (outlet and outlet.has_neighbours))

    def write(
        self,
        recipe: Recipe,
        pieces: list[Piece],
        source: Mapping[str, FileData],
        orders: Orders | None = None,
    ) -> Blob:
        """Code the pieces against `source`, and add their frames to the recipe."""
        blob = Blob(recipe, self._scratch / f"blob-{len(self.blobs)}")
        with contextlib.ExitStack() as stack:
            if self._is_first_pass and self.is_copied:
                for name in self.files:
                    copy = disk.allocated(self.folder / name, self.structures[name].size)
                    self._copies[name] = stack.enter_context(copy)
            output = stack.enter_context(blob.path.open("wb"))
            if self._is_first_pass and self.outlet:
                self.outlet.open(self.manifest(), recipe, blob.path, is_copied=self.is_copied)
            code = functools.partial(self._code, source, orders)
            append = functools.partial(self._append, output, recipe, len(pieces))
            in_order(code, pieces, append, total_size(pieces), most_threads=MOST_CODERS)
        if self._is_first_pass:
            check_one_save(self._stamps)
            self.files.update({name: self.folder / name for name in self._on_disk})
        self.blobs.append(blob)
        return blob

    def manifest(self) -> Manifest:
        """It has the files' digests once the first blob is written."""
        manifest = Manifest(format=FORMAT, base=self._base)
        for name, structure in self.structures.items():
            digest = self.blake3[name].hexdigest() if self.blobs else ""
            manifest.files.add(name=name, size=structure.size, blake3=digest)
        return manifest

    @property
    def _is_first_pass(self) -> bool:
        return not self.blobs

    def _code(self, source: Mapping[str, FileData], orders: Orders | None, piece: Piece) -> _Coded:
        try:
            data = read_piece(self.files, piece, self._buffers)
        except CorruptError:
            check_one_save(self._stamps)
            raise
        if self._is_first_pass:
            check_finite(piece, data)
            if piece.file in self._copies:
                disk.write_at(self._copies[piece.file], data.data, piece.offset)
        payload = encode_piece(self.adapter, piece, data, source, self._buffers, orders)
        return _Coded(piece, data, payload, frame_of(piece, payload))

    def _append(self, output: BinaryIO, recipe: Recipe, frames: int, coded: _Coded) -> None:
        """Called in the pieces' order, while other threads code those that follow."""
        if self._is_first_pass:
            self.blake3[coded.piece.file].update(coded.data.data)
            if self.sha256:
                self.sha256[coded.piece.file].update(coded.data.data)
        output.write(coded.payload)
        output.flush()
        disk.start_flushing(output.fileno(), output.tell() - len(coded.payload), len(coded.payload))
        recipe.frames.append(coded.frame)
        if self._is_first_pass and self.outlet:
            self.outlet.add(coded.frame)
        self._progress("compressing", len(recipe.frames), frames)
