"""The CUDA route against a stand-in for the driver. test_gpu.py runs it on a real one."""

import contextlib
import ctypes
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from epaup.errors import UnavailableError
from epaup_rx.mapping import cuda, tensors
from tests.receiver.in_process import mappings_of

DEVICE, STREAM = torch.device("cuda", 3), 0x7F00_0000_0010
RESULTS = {
    "CUDA_ERROR_INVALID_VALUE": 1,
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CUDA_ERROR_INVALID_CONTEXT": 201,
    "CUDA_ERROR_OPERATING_SYSTEM": 304,
    "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED": 713,
    "CUDA_ERROR_NOT_PERMITTED": 800,
    "CUDA_ERROR_NOT_SUPPORTED": 801,
    "CUDA_ERROR_UNKNOWN": 999,
}
OPEN = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain"]
PUSH, POP, RELEASE = "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuDevicePrimaryCtxRelease_v2"
COPY = [PUSH, "cuMemHostRegister_v2", "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize", POP]
ORDER = [*OPEN, *COPY, PUSH, "cuMemHostUnregister", POP, RELEASE]
TENSORS = {"a": torch.arange(5000.0).view(50, 100), "b": torch.arange(7).bfloat16()}


class StandInDriver:
    """Keeps the rules in cuda.h, behind real C calls. A copy happens only at the synchronise."""

    def __init__(self, path):
        self.path, self.calls, self.failing = path, [], {}
        self.retained, self.contexts, self.pinned, self.queued = [], [], {}, []
        self.source_permissions = None
        self._names = {code: ctypes.c_char_p(name.encode()) for name, code in RESULTS.items()}
        for name, arguments in cuda.SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(self._entry(name)))

    def _entry(self, name):
        def call(*arguments):
            if name != "cuGetErrorName":
                self.calls.append(name)
            if name in self.failing:
                return self.failing[name]
            if name.startswith(("cuMem", "cuStream")) and self.contexts[-1:] != [1100 + 3]:
                return RESULTS["CUDA_ERROR_INVALID_CONTEXT"]
            return getattr(self, "_" + name.removesuffix("_v2"))(*arguments) or 0

        return call

    def _cuInit(self, flags):
        return flags

    def _cuGetErrorName(self, code, text):
        text[0] = self._names.get(code)

    def _cuDeviceGet(self, device, ordinal):
        device[0] = 100 + ordinal

    def _cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = 1000 + device
        self.retained.append(device)

    def _cuDevicePrimaryCtxRelease(self, device):
        self.retained.remove(device)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def _cuMemHostRegister(self, address, size, flags):
        self.source_permissions = self._permissions(address, size)
        if self.source_permissions is None or flags != 0x08:
            return RESULTS["CUDA_ERROR_INVALID_VALUE"]
        self.pinned[address] = size
        return 0

    def _cuMemHostUnregister(self, address):
        return 0 if self.pinned.pop(address, 0) else 713

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.was_pinned = any(
            a <= source and source + size <= a + n for a, n in self.pinned.items()
        )
        self.queued.append((stream, target, source, size))

    def _cuStreamSynchronize(self, stream):
        for _, target, source, size in (copy for copy in self.queued if copy[0] == stream):
            if self._permissions(source, size):
                ctypes.memmove(target, source, size)

    def _permissions(self, address, size):
        found = (p for s, p in mappings_of(self.path) if address in s and address + size - 1 in s)
        return next(found, None)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """With a stand-in for PyTorch's side too, whose device memory is the host's."""
    save_file(TENSORS, tmp_path / "file")
    mappings_of(tmp_path / "file")
    driver = StandInDriver(tmp_path / "file")
    driver.events, current, devices = [], [], []

    @contextlib.contextmanager
    def on_device(device):
        devices.append(device)
        yield
        devices.pop()

    @contextlib.contextmanager
    def on_stream(stream):
        # PyTorch leaves a stream by selecting the earlier device, which makes a context there.
        assert devices == [torch.device(DEVICE)]
        current.append(stream.cuda_stream)
        yield
        current.pop()

    def empty(size, dtype, device):
        driver.events.append(("allocate", size, device, *current))
        return torch.zeros(size, dtype=dtype)

    streams = SimpleNamespace(
        device=on_device,
        stream=on_stream,
        default_stream=lambda d: ("main", d),
        current_stream=lambda d: ("main", d),
    )
    stand_in = SimpleNamespace(cuda=streams, empty=empty, uint8=torch.uint8)
    monkeypatch.setattr(cuda, "torch", stand_in)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(cuda, "_side_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr(tensors, "find_device", torch.device)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: driver.events.append(s))
    yield driver
    cuda.wait_until_unlocked()


def assert_arrived(mapped):
    cuda.wait_until_unlocked()
    assert mapped.tensors.keys() == TENSORS.keys()
    assert all(torch.equal(mapped.tensors[key], tensor) for key, tensor in TENSORS.items())
    assert len({tensor.untyped_storage().data_ptr() for tensor in mapped.tensors.values()}) == 1


def test_stand_in_sees_one_copy_from_a_pinned_shared_read_only_mapping(driver):
    mapped = tensors.map_tensors(driver.path, DEVICE)

    assert_arrived(mapped)
    assert mapped.route == "dma" and driver.calls == ORDER
    assert driver.was_pinned and driver.source_permissions == "r--s"
    size = sum(tensor.nbytes for tensor in TENSORS.values())
    assert driver.events == [("allocate", size, DEVICE, STREAM), ("main", DEVICE)]
    assert not (driver.pinned or driver.contexts or driver.retained or mappings_of(driver.path))


@pytest.mark.parametrize("result", [name for name, code in RESULTS.items() if code != 713])
def test_stand_in_that_refuses_to_pin_gets_a_staged_copy(driver, result):
    driver.failing["cuMemHostRegister_v2"] = RESULTS[result]

    mapped = tensors.map_tensors(driver.path, DEVICE)

    assert_arrived(mapped)
    assert mapped.route == f"staged ({result})" and not driver.was_pinned
    assert driver.calls == [*OPEN, *COPY, RELEASE]


def test_the_caller_has_its_tensors_while_the_file_is_still_being_unlocked(driver):
    may_unlock, unlock = threading.Event(), driver._cuMemHostUnregister
    driver._cuMemHostUnregister = lambda address: unlock(address) if may_unlock.wait(30) else 999

    mapped = tensors.map_tensors(driver.path, DEVICE)

    assert torch.equal(mapped.tensors["a"], TENSORS["a"])
    assert driver.pinned and driver.retained and mappings_of(driver.path)
    may_unlock.set()
    assert_arrived(mapped)
    assert not (driver.pinned or driver.contexts or driver.retained or mappings_of(driver.path))


@pytest.mark.parametrize(
    ("call", "calls"),
    [
        *((call, OPEN[: count + 1]) for count, call in enumerate(OPEN)),
        (PUSH, [*OPEN, PUSH, RELEASE]),
        *((call, ORDER) for call in COPY[2:]),
    ],
)
def test_stand_in_failing_any_other_call_is_reported_and_all_is_undone(driver, call, calls):
    driver.failing[call] = RESULTS["CUDA_ERROR_UNKNOWN"]

    with pytest.raises(UnavailableError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"):
        tensors.map_tensors(driver.path, DEVICE)

    assert driver.calls == calls
    assert not mappings_of(driver.path)


@pytest.mark.parametrize("call", ["cuMemHostUnregister", RELEASE])
def test_stand_in_failing_after_the_copy_is_logged_and_the_rest_is_undone(driver, call, caplog):
    driver.failing[call] = RESULTS["CUDA_ERROR_UNKNOWN"]

    assert_arrived(tensors.map_tensors(driver.path, DEVICE))

    assert f"{call} failed with CUDA_ERROR_UNKNOWN" in caplog.text
    assert driver.calls == ORDER and not mappings_of(driver.path)


def test_stand_in_with_an_error_of_no_name_is_reported_by_number(driver):
    driver.failing["cuInit"] = 4321
    with pytest.raises(UnavailableError, match="cuInit failed with error 4321"):
        tensors.map_tensors(driver.path, DEVICE)


def test_stand_in_out_of_device_memory_is_a_passing_fault(driver):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.\nA page of advice")

    cuda.torch.empty = full
    with pytest.raises(UnavailableError, match=r"cuda:3: CUDA out of memory\.\n  free"):
        tensors.map_tensors(driver.path, DEVICE)
    assert not driver.calls


def test_the_calls_and_the_stand_in_agree_with_nvidias_header():
    roots = [Path("/usr/local/cuda"), *Path("/usr/local").glob("cuda-*")]
    roots += [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    headers = [root / "include/cuda.h" for root in roots if (root / "include/cuda.h").exists()]
    if not headers:
        pytest.skip("needs the CUDA toolkit's cuda.h")
    header = headers[0].read_text()
    types = {
        "unsigned int": ctypes.c_uint,
        "size_t": ctypes.c_size_t,
        "CUdeviceptr": ctypes.c_uint64,
        "CUdevice *": ctypes.POINTER(ctypes.c_int),
        "CUcontext *": ctypes.POINTER(ctypes.c_void_p),
        "const char **": ctypes.POINTER(ctypes.c_char_p),
        **dict.fromkeys(["int", "CUdevice", "CUresult"], ctypes.c_int),
        **dict.fromkeys(["void *", "const void *", "CUcontext", "CUstream"], ctypes.c_void_p),
    }
    for symbol, arguments in cuda.SIGNATURES.items():
        name = symbol.removesuffix("_v2")
        renamed = re.search(rf"#define {name} +(?:\w+\()?(\w+)", header)
        assert symbol == (renamed[1] if renamed else name)
        declared = re.search(rf"CUresult CUDAAPI {name}\((.*?)\)", header)[1].split(",")
        assert arguments == [types[re.sub(r"\w+$", "", each).strip()] for each in declared]
    flag = re.search(r"#define CU_MEMHOSTREGISTER_READ_ONLY +(\w+)", header)[1]
    assert int(flag, 0) == cuda.CU_MEMHOSTREGISTER_READ_ONLY
    assert all(re.search(rf"{name} += {code}\b", header) for name, code in RESULTS.items())
