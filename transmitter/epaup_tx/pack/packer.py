"""An adapter made into a release: its manifest, its recipes and their blobs."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from epaup.codec.entropy import Bytes
from epaup.codec.frames import read_spans
from epaup.errors import CorruptError, InputError
from epaup.formats.base_model import identify
from epaup.formats.release import FORMAT, Release, blob_size, source_of
from epaup.names import digest_of
from epaup.system import disk
from epaup.system.parallel import in_order
from epaup.system.progress import Progress, silent
from epaup.trust.dsse import PrivateKey
from epaup_proto.v1.release_pb2 import Chain, File, Frame, Manifest, Recipe, Record, Span
from epaup_tx.pack.coding import check_finite, encode_piece, resembles
from epaup_tx.pack.model_signature import sign_model
from epaup_tx.pack.pieces import Content, Piece, cut, open_contents
from epaup_tx.read.adapter import Adapter

# Past this, or once the deltas outweigh a `full`, a new receiver is better served by another.
_LONGEST_CHAIN = 32

Earlier = tuple[Release, Path]
"""A release that receivers hold, and its verified folder."""


@dataclass(frozen=True)
class Packed:
    record: Record
    blobs: list[Path]
    """One for each recipe."""
    folder: Path
    """The files, exactly as they were hashed."""

    @property
    def digest(self) -> str:
        return digest_of(self.record.manifest)


def pack(
    adapter: Adapter,
    name: str,
    earlier: Sequence[Earlier],
    key: PrivateKey,
    scratch: Path,
    progress: Progress = silent,
) -> Packed:
    """Code an adapter as deltas from earlier releases, and whole where that is needed."""
    packer = _Packer(adapter, scratch, progress)
    chain = None
    for release, folder in earlier:
        if recipe := packer.add_delta(release, folder):
            chain = chain or _extended(release.record.chain, recipe)
    if chain is None or chain.deltas > _LONGEST_CHAIN or chain.delta_bytes > chain.full_bytes:
        chain = Chain(full_bytes=blob_size(packer.add_full()))
    if adapter.expansions:
        packer.add_expand()
    manifest = Manifest(format=FORMAT, files=packer.files, base=identify(adapter.base))
    # A delta that saves nothing would never be taken.
    useful = [
        (recipe, blob)
        for recipe, blob in packer.recipes
        if chain.deltas or source_of(recipe) is None or blob_size(recipe) < chain.full_bytes
    ]
    record = Record(
        format=FORMAT,
        manifest=manifest.SerializeToString(deterministic=True),
        model_signature=sign_model(name, manifest, key),
        recipes=[recipe for recipe, _ in useful],
        error=adapter.error,
        changes=adapter.changes,
        chain=chain,
    )
    return Packed(record, [blob for _, blob in useful], packer.folder)


def full_size(adapter: Adapter) -> int:
    """The bytes of the adapter's `full` blob."""
    contents = open_contents(adapter.files)

    def coded_size(piece: Piece) -> int:
        data = read_spans(contents[piece.file].data, [(piece.offset, piece.size)])
        return len(encode_piece(adapter, piece, data, {}))

    sizes: list[int] = []
    in_order(coded_size, cut(adapter, contents, {}), sizes.append)
    return sum(sizes)


def _extended(chain: Chain, delta: Recipe) -> Chain:
    delta_bytes = chain.delta_bytes + blob_size(delta)
    return Chain(full_bytes=chain.full_bytes, deltas=chain.deltas + 1, delta_bytes=delta_bytes)


class _Packer:
    """The first recipe's pass also checks, hashes and copies the files. The rest read that copy."""

    def __init__(self, adapter: Adapter, scratch: Path, progress: Progress) -> None:
        self.folder = scratch / "files"
        self.files: list[File] = []
        self.recipes: list[tuple[Recipe, Path]] = []
        self._adapter, self._scratch, self._progress = adapter, scratch, progress
        self._stamps = _stamps(adapter)
        self._contents = open_contents(adapter.files)

    def add_delta(self, release: Release, folder: Path) -> Recipe | None:
        source = open_contents({file.name: folder / file.name for file in release.manifest.files})
        pieces = cut(self._adapter, self._contents, source)
        if not resembles(pieces, self._contents, source):
            return None
        return self._add(Recipe(source=release.pointer), pieces, source)

    def add_full(self) -> Recipe:
        return self._add(Recipe(), cut(self._adapter, self._contents, {}), {})

    def add_expand(self) -> None:
        embedding = next(iter(self._adapter.expansions.values())).embedding
        self._add(
            Recipe(embedding=embedding), cut(self._adapter, self._contents, {}, expand=True), {}
        )

    def _add(self, recipe: Recipe, pieces: list[Piece], source: Mapping[str, Content]) -> Recipe:
        blob, is_first = self._scratch / f"blob-{len(self.recipes)}", not self.recipes
        hashes = {name: hashlib.sha256() for name in self._contents}
        with contextlib.ExitStack() as stack:
            copies = self._open_copies(stack) if is_first else {}
            output = stack.enter_context(blob.open("wb"))

            def code(piece: Piece) -> tuple[Piece, Bytes, bytes, Frame]:
                try:
                    data = read_spans(self._contents[piece.file].data, [(piece.offset, piece.size)])
                except CorruptError:
                    raise _changed(piece.file) from None
                if is_first:
                    check_finite(piece, data)
                    disk.write_at(copies[piece.file], data.data, piece.offset)
                payload = encode_piece(self._adapter, piece, data, source)
                return piece, data, payload, _frame(piece, payload)

            def finish(coded: tuple[Piece, Bytes, bytes, Frame]) -> None:
                piece, data, payload, frame = coded
                if is_first:
                    hashes[piece.file].update(data.data)
                output.write(payload)
                recipe.frames.append(frame)
                self._progress("compressing", len(recipe.frames), len(pieces))

            in_order(code, pieces, finish, sum(piece.size for piece in pieces))
        if is_first:
            self._adopt_copies({name: hash.hexdigest() for name, hash in hashes.items()})
        self.recipes.append((recipe, blob))
        return recipe

    def _open_copies(self, stack: contextlib.ExitStack) -> dict[str, int]:
        return {
            name: stack.enter_context(disk.allocated(self.folder / name, content.size))
            for name, content in self._contents.items()
        }

    def _adopt_copies(self, digests: Mapping[str, str]) -> None:
        for name, stamp in _stamps(self._adapter).items():
            if stamp != self._stamps[name]:
                raise _changed(name)
        self.files = [
            File(name=n, size=c.size, sha256=digests[n]) for n, c in self._contents.items()
        ]
        self._contents = {n: replace(c, data=self.folder / n) for n, c in self._contents.items()}


def _frame(piece: Piece, payload: bytes) -> Frame:
    return Frame(
        size=piece.size,
        coded_size=len(payload),
        sha256=hashlib.sha256(payload).digest(),
        coding=piece.coding,
        reference=[Span(offset=offset, size=size) for offset, size in piece.reference],
    )


def _stamps(adapter: Adapter) -> dict[str, tuple[int, int, int]]:
    stats: dict[str, os.stat_result] = {
        n: f.stat() for n, f in adapter.files.items() if isinstance(f, Path)
    }
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _changed(name: str) -> InputError:
    return InputError(f"{name} changed while it was being read", "publish once it is fully saved")
