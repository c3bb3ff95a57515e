"""A file's bytes into one CUDA buffer, by one DMA straight from the page cache.

The driver API is called directly. Through PyTorch's runtime, a refused `cudaHostRegister` would
stay behind as the thread's last error, and fail the next kernel launch.
"""

import ctypes
import functools
import logging
import mmap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch

from epaup.errors import UnavailableError
from epaup.system.threads import Workers

log = logging.getLogger("epaup.engine")

# As cuda.h declares them, under the names that its macros give. Each returns a CUresult.
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuStreamSynchronize": [c_void_p],
}
CU_MEMHOSTREGISTER_READ_ONLY = 0x08

_unlocker = Workers(1, "epaup-unlock")


class DriverError(UnavailableError):
    def __init__(self, call: str, result: str) -> None:
        super().__init__(f"CUDA's {call} failed with {result}", "check the GPU with nvidia-smi")
        self.result = result


def upload(path: Path, start: int, end: int, device: torch.device) -> tuple[torch.Tensor, str]:
    """The file's bytes from `start` to `end` on the device, and the route that they took."""
    stream = _side_stream(device)
    # Allocated for the side stream, the buffer need not wait for the kernels of running requests.
    # Without the device, leaving the stream would make a context on the thread's own, GPU 0.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        buffer = torch.empty(end - start, dtype=torch.uint8, device=device)
    route = copy_to_device(path, start, end, buffer.data_ptr(), device.index, stream.cuda_stream)
    # Once freed, it must not be handed out again while a model's kernels still read it.
    for user in {torch.cuda.default_stream(device), torch.cuda.current_stream(device)}:
        buffer.record_stream(user)
    return buffer, route


def copy_to_device(path: Path, start: int, end: int, target: int, ordinal: int, stream: int) -> str:
    """Copy to the device address `target`, and return as soon as the bytes are there.

    The file is unlocked and unmapped afterwards, on another thread.
    """
    with ExitStack() as undo:
        source = undo.enter_context(_shared_mapping(path))
        context = undo.enter_context(_primary_context(ordinal))
        with _current(context):
            try:
                _call("cuMemHostRegister_v2", source, end, CU_MEMHOSTREGISTER_READ_ONLY)
            except DriverError as refusal:
                # From pageable memory, the same copy goes through the driver's own pinned buffers.
                route = f"staged ({refusal.result})"
            else:
                route = "dma"
                undo.callback(_unlock, context, source)
            try:
                _call("cuMemcpyHtoDAsync_v2", target, source + start, end - start, stream)
            finally:
                # Even a failed call may have started the copy, whose pages must stay until it ends.
                _call("cuStreamSynchronize", stream)
        _unlocker.submit(_release, path, undo.pop_all())
    return route


def wait_until_unlocked() -> None:
    """Return once every file that has been copied so far is unlocked and unmapped."""
    _unlocker.submit(int).result()


def _release(path: Path, undo: ExitStack) -> None:
    try:
        undo.close()
    except DriverError as error:
        log.warning("%s is loaded, but its pages may stay locked: %s", path, error.line)


def _unlock(context: c_void_p, address: int) -> None:
    with _current(context):
        _call("cuMemHostUnregister", address)


@contextmanager
def _shared_mapping(path: Path) -> Iterator[int]:
    """The file's address. Shared and read-only, since pinning a private mapping copies it."""
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ) as mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        yield address


@contextmanager
def _primary_context(ordinal: int) -> Iterator[c_void_p]:
    """Hold PyTorch's context on that device."""
    device = c_int()
    context = c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        yield context
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


@contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    """Make the context this thread's, and then put back the one before."""
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _call(name: str, *arguments: Any) -> None:
    result = getattr(_driver(), name)(*arguments)
    if result:
        text = c_char_p()
        _driver().cuGetErrorName(result, byref(text))
        raise DriverError(name, text.value.decode() if text.value else f"error {result}")


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    for name, arguments in SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # One for each device: PyTorch caches freed memory by stream.
    return torch.cuda.Stream(device)
