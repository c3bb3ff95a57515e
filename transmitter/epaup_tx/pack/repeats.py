"""Finding the tensors that a file holds more than once, such as a factor that experts share."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from epaup.codec.buffers import MOST_CODERS, Buffers
from epaup.codec.frames import read_spans
from epaup.formats.safetensors import TensorEntry
from epaup.system.parallel import map_in_order
from epaup_tx.pack.pieces import FRAME_BYTES, Repeats, Structure
from epaup_tx.read.adapter import FileData

_FEWEST_BYTES = 256
"""A smaller tensor costs little more than the mention of a repeat."""
_PROBE_BYTES = 16


def find_repeats(
    files: Mapping[str, FileData], structures: Mapping[str, Structure]
) -> dict[str, Repeats]:
    return {name: _find_in(files[name], each) for name, each in structures.items() if each.layout}


def _find_in(file: FileData, structure: Structure) -> Repeats:
    suspects = _suspects(file, structure)
    digest = functools.partial(_digest, file, Buffers())
    size = sum(tensor.end - tensor.start for tensor in suspects)
    digests = map_in_order(digest, suspects, size, most_threads=MOST_CODERS)
    origins: dict[bytes, int] = {}
    repeats = []
    for tensor, found in zip(suspects, digests, strict=True):
        if found and origins.setdefault(found, tensor.start) != tensor.start:
            repeats.append((tensor.name, origins[found]))
    return frozenset(repeats)


def _suspects(file: FileData, structure: Structure) -> list[TensorEntry]:
    """The tensors whose middle bytes another has too. So most files are hardly read."""
    tensors, middles = _middles(structure)
    if len(tensors) < 2:
        return []
    if isinstance(file, Path):
        probes = read_spans(file, [(middle, _PROBE_BYTES) for middle in middles.tolist()])
    else:
        probes = np.frombuffer(file, np.uint8)[middles[:, None] + np.arange(_PROBE_BYTES)]
    low, high = probes.reshape(-1).view(np.uint64).reshape(-1, 2).T
    _, kinds, counts = np.unique(low + 3 * high, return_inverse=True, return_counts=True)
    return [tensors[number] for number in np.flatnonzero(counts[kinds] > 1)]


@functools.lru_cache(maxsize=2)  # The steps of a training run have the same.
def _middles(structure: Structure) -> tuple[list[TensorEntry], NDArray[np.int64]]:
    tensors = [t for t in structure.tensors.values() if t.end - t.start >= _FEWEST_BYTES]
    return tensors, np.array([(tensor.start + tensor.end) // 2 for tensor in tensors], np.int64)


def _digest(file: FileData, buffers: Buffers, tensor: TensorEntry) -> bytes | None:
    """None for a tensor of zeros, which costs next to nothing as it is."""
    digest, is_zero = xxhash.xxh3_128(), True
    for start in range(tensor.start, tensor.end, FRAME_BYTES):
        size = min(FRAME_BYTES, tensor.end - start)
        data = read_spans(file, [(start, size)], buffers.take("piece", size))
        digest.update(data.data)
        is_zero = is_zero and not (data[:64].any() or data.max())
    return None if is_zero else digest.digest()
