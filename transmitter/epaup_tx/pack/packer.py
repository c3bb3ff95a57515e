"""An adapter made into a release: its manifest, its recipes and their blobs.

`pack` codes a delta from each release that receivers hold. It adds a `full` if there is none
to build on, and an `expand` if the adapter follows from its base.

Threads: each blob is coded by `in_order`, and no thread outlives the call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from epaup.base.fingerprint import FINGERPRINT_FILE, BaseIdentity, identify_saved
from epaup.codec.buffers import MOST_CODERS, Buffers
from epaup.codec.orders import Orders
from epaup.errors import CorruptError
from epaup.formats.file_digests import file_matches, signed_digest
from epaup.formats.release import FORMAT, Release, blob_size, source_of
from epaup.limits import LIMITS, check_limit
from epaup.names import digest_of
from epaup.system.parallel import map_in_order
from epaup.system.progress import Progress, silent
from epaup.trust.dsse import PrivateKey
from epaup_proto.v1.release_pb2 import Base, Chain, Recipe, Record
from epaup_tx.pack.blob_writer import Blob, BlobWriter, Outlet
from epaup_tx.pack.coding import encode_piece, is_worth_a_delta, read_piece, total_size
from epaup_tx.pack.model_signature import sign_model
from epaup_tx.pack.pieces import Piece, cut, read_structures
from epaup_tx.pack.repeats import find_repeats
from epaup_tx.read.adapter import Adapter, FileData, size_of
from epaup_tx.read.files import location_digest, write_folder
from epaup_tx.read.stock import find_grids

if TYPE_CHECKING:
    from epaup.codec.grid import Grid

_LONGEST_CHAIN = 32


class Earlier(NamedTuple):
    """A release that receivers hold, and its verified files."""

    release: Release
    files: Mapping[str, FileData]
    grids: "Mapping[str, Grid] | None" = None
    orders: Orders | None = None

    @classmethod
    def in_folder(cls, release: Release, folder: Path) -> "Earlier":
        return cls(release, {file.name: folder / file.name for file in release.manifest.files})


@dataclass(frozen=True)
class Packed:
    record: Record
    blobs: list[Path]
    """One for each recipe."""
    files: Mapping[str, FileData]
    """Exactly as they were hashed: in memory, or copied into the folder of `write_files`."""
    is_written: bool
    """Whether that folder has them all already."""
    _folder: Path
    _grids: "Mapping[str, Grid]"

    @property
    def digest(self) -> str:
        return digest_of(self.record.manifest)

    def write_files(self) -> Path:
        """Give a folder of all the files."""
        if not self.is_written:
            write_folder(self._folder, self.files)
        return self._folder

    def as_earlier(self, release: Release) -> Earlier | None:
        """The source of the next delta, if all the files are in memory."""
        if any(isinstance(data, Path) for data in self.files.values()):
            return None
        return Earlier(release, self.files, self._grids)


def pack(
    adapter: Adapter,
    name: str,
    earlier: Sequence[Earlier],
    key: PrivateKey,
    scratch: Path,
    progress: Progress = silent,
    *,
    outlet: Outlet | None = None,
    labels: Mapping[str, str] | None = None,
    quick_signature: bool = False,
) -> Packed:
    """Code an adapter as deltas from earlier releases, and whole where that is needed.

    With `quick_signature`, model.sig holds the BLAKE3 digests, which saves a pass of SHA-256.
    """
    base = _identity_of(adapter).base
    same = _same_in_an_older_format(adapter, base, earlier)
    adapter = (
        replace(adapter, files={**same.files, **adapter.files}) if same else as_shipped(adapter)
    )
    writer = BlobWriter(
        adapter, scratch, progress, with_sha256=not quick_signature, base=base, outlet=outlet
    )
    chain = _write_blobs(adapter, earlier, writer)
    record = Record(
        manifest=same.release.record.manifest
        if same
        else writer.manifest().SerializeToString(deterministic=True),
        error=adapter.error,
        changes=adapter.changes,
        labels=labels,
        location=location_digest(adapter),
    )
    return _complete(record, chain, writer, name, key)


def repack(
    release: Release,
    folder: Path,
    name: str,
    earlier: Sequence[Earlier],
    key: PrivateKey,
    scratch: Path,
    progress: Progress = silent,
    *,
    outlet: Outlet | None = None,
    labels: Mapping[str, str] | None = None,
) -> Packed:
    """Code a release for another name, from its verified folder. It keeps its digest."""
    files = Earlier.in_folder(release, folder).files
    adapter = Adapter(files, grids=find_grids(files))
    writer = BlobWriter(
        adapter, scratch, progress, with_sha256=True, base=release.manifest.base, outlet=outlet
    )
    chain = _write_blobs(adapter, earlier, writer)
    for file in release.manifest.files:
        hashes = writer.blake3 if file.blake3 else writer.sha256
        if hashes[file.name].hexdigest() != signed_digest(file):
            raise CorruptError(f"{folder / file.name} is not the file that was signed", "try again")
    record = Record(
        manifest=release.record.manifest,
        error=release.record.error,
        changes=release.record.changes,
        labels=labels,
    )
    return _complete(record, chain, writer, name, key)


def as_shipped(adapter: Adapter) -> Adapter:
    """With all the files of its release: its own, and its base's fingerprint."""
    return replace(adapter, files={**adapter.files, **_identity_of(adapter).files})


def full_size(adapter: Adapter) -> int:
    """The bytes of the adapter's `full` blob."""
    adapter = as_shipped(adapter)
    structures = read_structures(adapter.files)
    repeats = find_repeats(adapter.files, structures)
    return coded_size(adapter, cut(adapter, structures, {}, repeats))


def coded_size(adapter: Adapter, pieces: Sequence[Piece]) -> int:
    """The bytes that these pieces take in a `full` blob."""
    buffers = Buffers()

    def frame_size(piece: Piece) -> int:
        data = read_piece(adapter.files, piece, buffers)
        return len(encode_piece(adapter, piece, data, {}, buffers))

    return sum(map_in_order(frame_size, pieces, total_size(pieces), most_threads=MOST_CODERS))


def _write_blobs(adapter: Adapter, earlier: Sequence[Earlier], writer: BlobWriter) -> Chain:
    """Write the blobs, and return the size of the chain since the last `full`."""
    chain = None
    for release, files, _, orders in earlier:
        pieces = cut(adapter, writer.structures, read_structures(files), writer.repeats)
        if is_worth_a_delta(pieces, writer.files, files):
            delta = writer.write(Recipe(source=release.pointer), pieces, files, orders)
            chain = chain or _extended(release.record.chain, delta.recipe)
    if chain is None or _needs_a_new_full(chain, adapter):
        full = writer.write(Recipe(), cut(adapter, writer.structures, {}, writer.repeats), {})
        chain = Chain(full_bytes=blob_size(full.recipe))
    if adapter.expansions:
        embedding = next(iter(adapter.expansions.values())).embedding
        pieces = cut(adapter, writer.structures, {}, writer.repeats, expand=True)
        writer.write(Recipe(embedding=embedding), pieces, {})
    return chain


def _extended(chain: Chain, delta: Recipe) -> Chain:
    delta_bytes = chain.delta_bytes + blob_size(delta)
    return Chain(full_bytes=chain.full_bytes, deltas=chain.deltas + 1, delta_bytes=delta_bytes)


def _needs_a_new_full(chain: Chain, adapter: Adapter) -> bool:
    """New receivers get a whole copy, which the transmitter makes. It is hardly compressed, though.

    So an adapter that packs much smaller gets a `full` too, once its deltas outweigh the last one.
    """
    if not adapter.grids and 2 * chain.full_bytes > sum(adapter.sizes.values()):
        return False
    return chain.deltas > _LONGEST_CHAIN or chain.delta_bytes > chain.full_bytes


def _complete(
    record: Record, chain: Chain, writer: BlobWriter, name: str, key: PrivateKey
) -> Packed:
    """Add to a record how to get its release, and the signature of its files."""
    blobs = [blob for blob in writer.blobs if _is_useful(blob, chain)]
    record.format = FORMAT
    record.recipes.extend(blob.recipe for blob in blobs)
    if writer.outlet and blobs[0] is writer.blobs[0]:
        record.draft = writer.outlet.id
    record.chain.CopyFrom(chain)
    record.model_signature = _model_signature(name, writer, key)
    return Packed(
        record,
        [blob.path for blob in blobs],
        writer.files,
        writer.is_copied,
        writer.folder,
        writer.adapter.grids,
    )


def _is_useful(blob: Blob, chain: Chain) -> bool:
    """A delta that is no smaller than its release's own `full` would never be taken."""
    if chain.deltas or source_of(blob.recipe) is None:
        return True
    return blob_size(blob.recipe) < chain.full_bytes


def _model_signature(name: str, writer: BlobWriter, key: PrivateKey) -> bytes:
    algorithm = "sha256" if writer.sha256 else "blake3"
    hashes = writer.sha256 or writer.blake3
    digests = {file: hashed.hexdigest() for file, hashed in hashes.items()}
    return sign_model(name, digests, algorithm, key)


def _identity_of(adapter: Adapter) -> BaseIdentity:
    if adapter.live_base:
        return adapter.live_base
    # A folder that was pulled from a fleet has a fingerprint, which says what it was trained on.
    data = adapter.files.get(FINGERPRINT_FILE, b"")
    check_limit(f"bytes in {FINGERPRINT_FILE}", size_of(data), LIMITS.config_bytes)
    fingerprint = data.read_bytes() if isinstance(data, Path) else bytes(data)
    return identify_saved(adapter.base, fingerprint)


def _same_in_an_older_format(
    adapter: Adapter, base: Base, earlier: Sequence[Earlier]
) -> Earlier | None:
    """A release that receivers hold, which an older epaup made of these very files and this base.

    Keeping its manifest and its fingerprint keeps the digest, so that publishing the same adapter
    again still changes nothing.
    """
    for candidate in earlier:
        manifest = candidate.release.manifest
        # Format 1 sampled the base in another way.
        is_same_base = (
            manifest.base.name == base.name if manifest.format == 1 else manifest.base == base
        )
        if manifest.format == FORMAT or not is_same_base:
            continue
        files = {file.name: file for file in manifest.files}
        if FINGERPRINT_FILE not in adapter.files:
            files.pop(FINGERPRINT_FILE, None)
        if {name: file.size for name, file in files.items()} != adapter.sizes:
            continue
        if all(file_matches(adapter.files[name], file) for name, file in files.items()):
            return candidate
    return None
