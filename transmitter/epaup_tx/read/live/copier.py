"""Copying a model's tensors, in one call, into a reused buffer that is laid out as their file."""

import dataclasses
import math
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epaup import lora
from epaup.errors import InputError
from epaup.formats.dtypes import CODES, DTYPES, NAMES, WIDTHS, first_non_finite
from epaup.formats.safetensors import read_floats, read_layout, read_tensors, write_header
from epaup.limits import LIMITS, check_limit
from epaup.lora import WEIGHTS
from epaup.system.threads import Workers
from epaup_tx.linalg.rounding import cast_error, sample_layers
from epaup_tx.read.adapter import Adapter

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable

_CORNER = 256


@dataclass(frozen=True)
class Copy:
    """A safetensors file, whose values may still be on their way from a GPU."""

    _file: memoryview
    _arrival: torch.cuda.Event | None

    def wait(self) -> memoryview:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._file


@dataclass(frozen=True)
class _Buffer:
    file: Tensor
    views: list[Tensor]
    """Where each tensor goes. Empty for a pinned buffer, which is filled from the GPU's."""


class Copier:
    """Copies tensors that are like the given ones, and casts those that `dtypes` names.

    One thread copies at a time. A buffer is reused once nothing refers to its last copy.
    """

    def __init__(self, like: Mapping[str, Tensor], dtypes: Mapping[str, str] | None = None) -> None:
        specs = {key: (_code(key, tensor), tuple(tensor.shape)) for key, tensor in like.items()}
        for key, dtype in (dtypes or {}).items():
            specs[key] = CODES[dtype], specs[key][1]
        check_limit("tensors in the adapter", len(specs), LIMITS.tensors)
        self._header = write_header(specs)
        self._size = len(self._header)
        self._size += sum(math.prod(shape) * WIDTHS[code] for code, shape in specs.values())
        check_limit("bytes in the adapter", self._size, LIMITS.release_bytes)
        self._keys = list(like)
        self._groups = _groups(like, specs)
        self._free: deque[_Buffer] = deque()
        self._staging: _Staging | None = None
        on_gpu = [tensor.device for tensor in like.values() if tensor.is_cuda]
        if on_gpu:
            with torch.inference_mode(False):
                stream = torch.cuda.Stream(on_gpu[0])
                self._free.append(_Buffer(self._as_file(_pinned(self._size, stream)), []))
                self._staging = _Staging(self._free[0].file, self._keys, stream)

    def copy(self, tensors: Sequence[Tensor]) -> Copy:
        """The tensors come in the order of `like`. They may be changed once this returns."""
        buffer = self._free.pop() if self._free else self._new_buffer()
        arrival = None
        if self._staging:
            with self._staging.device:
                self._staging.wait_until_sent()
                self._fill(self._staging.views, tensors)
                arrival = self._staging.send(buffer.file)
        else:
            self._fill(buffer.views, tensors)
        # Whatever is made from the view keeps this array alive, and so the buffer out of reuse.
        array = buffer.file.numpy().view()
        weakref.finalize(array, self._free.append, buffer).atexit = False
        return Copy(array.data.toreadonly(), arrival)

    def _fill(self, views: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_([views[n] for n in group], [tensors[n] for n in group])

    def _new_buffer(self) -> _Buffer:
        with torch.inference_mode(False):  # Or else it could be written only in that mode.
            if self._staging:
                return _Buffer(self._as_file(_pinned(self._size, self._staging.stream)), [])
            file = self._as_file(np.empty(self._size, np.uint8))  # numpy asks for huge pages.
            return _Buffer(file, _views(file, file, self._keys))

    def _as_file(self, memory: NDArray[np.uint8]) -> Tensor:
        memory[: len(self._header)] = np.frombuffer(self._header, np.uint8)
        return torch.from_numpy(memory)


class _Staging:
    """The file's twin on a GPU. The trainer's stream fills it, and a side stream sends it on."""

    def __init__(self, file: Tensor, keys: Sequence[str], stream: torch.cuda.Stream) -> None:
        self.device = torch.cuda.device(stream.device)
        self.stream = stream
        self._twin = file.to(stream.device)  # With the header, so that one DMA sends it all.
        self._twin.record_stream(stream)  # Its memory is not reused while it is being sent.
        self.views = _views(self._twin, file, keys)

    def wait_until_sent(self) -> None:
        """Only the GPU waits, and only if the last step's DMA is still running."""
        torch.cuda.current_stream().wait_stream(self.stream)

    def send(self, file: Tensor) -> torch.cuda.Event:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            file.copy_(self._twin, non_blocking=True)
        arrival = torch.cuda.Event(blocking=True)  # Waiting for it then leaves the core free.
        arrival.record(self.stream)
        return arrival


def _pinned(size: int, stream: torch.cuda.Stream) -> NDArray[np.uint8]:
    """Locked pages for `stream` to fill, which go back to the system with the array.

    torch's own pinned memory is rounded up to a power of two, and kept for good.
    """
    pages = mmap.mmap(-1, size)
    memory = np.frombuffer(pages, np.uint8)
    # A refusal stays behind as its thread's last error, and would fail the trainer's next kernel.
    with Workers(1, "epaup-lock") as thread:
        is_locked = thread.submit(_lock, memory.ctypes.data, size, stream).result()
    if not is_locked:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    weakref.finalize(memory, _unlock, pages, memory.ctypes.data, stream).atexit = False
    return memory


def _lock(address: int, size: int, stream: torch.cuda.Stream) -> bool:
    with torch.cuda.device(stream.device):  # Or else this thread would make a context on GPU 0.
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_GPU)) == 0


def _unlock(_pages: mmap.mmap, address: int, stream: torch.cuda.Stream) -> None:
    """The pages are held until it is done."""
    with torch.cuda.device(stream.device):
        stream.synchronize()  # A step that gave way to a newer one may still be arriving.
        torch.cuda.cudart().cudaHostUnregister(address)


def _code(key: str, tensor: Tensor) -> str:
    code = CODES.get(str(tensor.dtype).removeprefix("torch."))
    if code is None or tensor.layout != torch.strided:
        raise InputError(f"{key} is not a plain tensor", "save the adapter, and publish its folder")
    if tensor.is_meta:
        raise InputError(f"{key} is on the meta device, with no values", "load or gather it")
    return code


def _groups(like: Mapping[str, Tensor], specs: Mapping[str, tuple[str, object]]) -> list[list[int]]:
    """The places of tensors that torch can copy in one kernel."""
    groups = defaultdict(list)
    for place, (key, tensor) in enumerate(like.items()):
        groups[tensor.device, tensor.dtype, specs[key][0], tensor.is_contiguous()].append(place)
    return list(groups.values())


def _views(flat: Tensor, file: Tensor, keys: Sequence[str]) -> list[Tensor]:
    """Each tensor's place in `flat`, by the header in `file`."""
    entries = read_layout(file.numpy().data).tensors
    views = []
    for key in keys:
        entry = entries[key]
        dtype = getattr(torch, NAMES[entry.dtype])
        views.append(flat[entry.start : entry.end].view(dtype).view(entry.shape))
    return views


class Cast:
    """The snapshot keeps no uncast values, so a few are copied beside it."""

    def __init__(
        self, dtype: str, modules: Sequence[lora.Module], like: Mapping[str, Tensor]
    ) -> None:
        self.dtypes = {key: dtype for module in modules for key in (module.a, module.b)}
        self._dtype = DTYPES[CODES[dtype]]
        self._sampled = [modules[place] for place in sample_layers(len(modules))]
        self._copier = Copier(self._corners(like))
        self._changes = [f"stored A and B as {dtype}"]
        if len(like) > len(self.dtypes):
            self._changes.append(f"kept {len(like) - len(self.dtypes)} other tensors exactly")
        if any("lora_magnitude_vector" in key for key in like):
            self._changes.append("the error is that of B A, before DoRA rescales its rows")

    def sample(self, tensors: Mapping[str, Tensor]) -> Copy:
        return self._copier.copy(list(self._corners(tensors).values()))

    def describe(self, adapter: Adapter, sample: Copy) -> Adapter:
        """The adapter that was cast, with its error and what was done to it."""
        if self._dtype == np.float16:
            self._check_range(adapter)
        corners = read_floats(bytes(sample.wait()))
        layers = []
        with np.errstate(all="ignore"):  # Packing refuses a NaN, by its tensor's name.
            for module in self._sampled:
                a, b = corners[module.a], corners[module.b].T
                layers.append((a, b, a.astype(self._dtype), b.astype(self._dtype), module.scale))
            error = cast_error(layers)
        return dataclasses.replace(adapter, error=error, changes=(*adapter.changes, *self._changes))

    def _corners(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each sampled layer's first expert, A's first columns and B's first rows."""
        corners = {}
        for module in self._sampled:
            a, b = tensors[module.a].detach().flatten(1), tensors[module.b].detach().flatten(1)
            corners[module.a] = a[: module.rank, :_CORNER]
            corners[module.b] = b[:_CORNER, :: module.experts]
        return corners

    def _check_range(self, adapter: Adapter) -> None:
        arrays = read_tensors(adapter.files[WEIGHTS])
        for key in self.dtypes:
            if first_non_finite(arrays[key]) is not None:
                raise InputError(
                    f"the values of {key} do not fit in float16, or are not finite",
                    "use bfloat16 or float32; if training has diverged, publish an earlier step",
                )
