"""The digests of a release's files: SHA-256 in format 1, and BLAKE3 from format 2 on."""

import hashlib
import os
import threading
from pathlib import Path
from typing import Protocol

from blake3 import blake3

from epaup.limits import MIB
from epaup.system.parallel import in_order, thread_count
from epaup_proto.v1.release_pb2 import File

_BLOCK_BYTES = 2 * MIB
# One core hashes several GB a second, and so keeps up with this many that code frames.
_CODERS_FOR_EACH_HASHER = 4


class Hash(Protocol):
    def update(self, data: bytes | memoryview, /) -> object: ...

    def hexdigest(self) -> str: ...


def new_blake3(size: int) -> Hash:
    """For a file of this size. A large one is hashed on several threads."""
    threads = min(thread_count() // _CODERS_FOR_EACH_HASHER, size // _BLOCK_BYTES)
    return blake3(max_threads=max(1, threads))


def new_hash(file: File) -> Hash:
    """The kind of hash whose digest a manifest's entry holds."""
    return hashlib.sha256() if file.sha256 else new_blake3(file.size)


def signed_digest(file: File) -> str:
    return file.blake3 or file.sha256


def file_matches(data: Path | bytes | memoryview, file: File) -> bool:
    """Whether a file is the one that a manifest's entry describes, in either format."""
    found = new_hash(file)
    if not isinstance(data, Path):
        found.update(data)
    elif data.stat().st_size == file.size:
        with data.open("rb", buffering=0) as stream:
            blocks = _BlockReader(stream.fileno(), min(file.size, _BLOCK_BYTES))
            in_order(blocks.read, range(0, file.size, _BLOCK_BYTES), found.update, file.size)
    else:
        return False
    return found.hexdigest() == signed_digest(file)


class _BlockReader(threading.local):
    """Each thread reads into a block of its own, while another's is hashed."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._block = memoryview(bytearray(size))

    def read(self, offset: int) -> memoryview:
        return self._block[: os.preadv(self._descriptor, [self._block], offset)]
