"""Snapshots of a model on real GPUs. benchmarks/gpu.sh runs these."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load, load_file

from epaup.lora import WEIGHTS
from epaup.system.progress import silent
from epaup_tx import Budget, Publisher
from epaup_tx.read.reader import Reader, read_adapter
from tests.forms import lora
from tests.transmitter.method import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

BUSY_CYCLES = 500_000_000


@pytest.fixture(params=range(max(1, torch.cuda.device_count())))
def device(request):
    return torch.device("cuda", request.param)


def wide_model(device):
    """64 MB, so that its DMA is still running when the next step begins."""
    base = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device=device) for _ in range(4)))
    return peft.get_peft_model(base, lora(list("0123"), r=512, task_type=None))


def fill(model, value):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.fill_(value)


def values_in(snapshot):
    tensors = load(bytes(snapshot.finish(silent).files[WEIGHTS]))
    return set(torch.cat([tensor.flatten() for tensor in tensors.values()]).unique().tolist())


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_snapshot_has_the_work_queued_before_it_and_none_after(device, dtype, own_stream):
    model, reader = wide_model(device), Reader()
    torch.cuda.synchronize(device)
    stream = torch.cuda.Stream(device) if own_stream else torch.cuda.default_stream(device)
    snapshots = {}
    with torch.cuda.stream(stream):
        for step in range(1, 9):
            if step % 3 == 0:
                torch.cuda._sleep(BUSY_CYCLES)
            fill(model, step)
            taken = reader.snapshot(model, None, silent, dtype=dtype)
            if step % 2 == 0:  # The others give way, and their buffers are reused in flight.
                snapshots[step] = taken
            del taken
        fill(model, -1)
    with ThreadPoolExecutor(1) as thread:
        found = list(thread.map(values_in, snapshots.values()))
    assert found == [{step} for step in snapshots]


def test_steps_take_no_more_device_memory_and_leave_the_current_device(device):
    model, reader = wide_model(device), Reader()
    current = torch.cuda.current_device()
    reader.snapshot(model, None, silent).finish(silent)
    allocated = torch.cuda.memory_allocated(device)
    snapshots = [reader.snapshot(model, None, silent) for _ in range(3)]
    assert torch.cuda.memory_allocated(device) == allocated
    assert torch.cuda.current_device() == current
    assert len({bytes(taken.finish(silent).files[WEIGHTS]) for taken in snapshots}) == 1


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_step_does_not_wait_for_the_gpus_queue(device, dtype):
    model = peft.get_peft_model(tiny.base("experts"), lora(init_lora_weights=False)).to(device)
    reader = Reader()
    first = reader.snapshot(model, None, silent, dtype=dtype).finish(silent).live_base
    with torch.cuda.device(device):
        torch.cuda._sleep(4 * BUSY_CYCLES)
        model.model.model.norm.weight.data += 1
        torch.cuda.set_sync_debug_mode("error")
        try:
            taken = reader.snapshot(model, None, silent, dtype=dtype)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not torch.cuda.current_stream().query()
        model.model.model.norm.weight.data -= 1
    assert taken.finish(silent).live_base != first


def test_a_copy_is_pinned_at_its_own_size_and_given_back(device):
    def is_mapped(address):
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in lines]
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)

    model = wide_model(device)
    cached = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    file = np.frombuffer(read_adapter(model).files[WEIGHTS], np.uint8)
    address = file.ctypes.data
    assert torch.frombuffer(file, dtype=torch.uint8).is_pinned()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - cached < len(file) / 8
    del file
    gc.collect()
    assert not is_mapped(address)


def test_a_model_on_several_devices_gives_the_same_file_as_on_the_cpu():
    model = peft.get_peft_model(tiny.base(), lora("all-linear", init_lora_weights=False))
    expected = read_adapter(model)
    model.model.model.layers[0].to("cuda:0")
    model.model.model.layers[1].mlp.to(f"cuda:{torch.cuda.device_count() - 1}")
    found = read_adapter(model)
    assert found.files == expected.files
    assert found.live_base.files == expected.live_base.files


def test_an_e_paup_model_gives_the_same_file_as_on_the_cpu(device):
    model = tiny.trained()
    expected = read_adapter(model)
    assert read_adapter(model.to(device)).files == expected.files


def test_submitted_steps_arrive_exactly(device, tmp_path):
    model = peft.get_peft_model(tiny.base(), lora(init_lora_weights=False)).to(device)
    with Publisher(tmp_path) as publisher:
        for _ in range(3):
            tensors = peft.get_peft_model_state_dict(model)
            expected = {key: tensor.bfloat16().cpu() for key, tensor in tensors.items()}
            pending = publisher.submit(model, "policy", budget=Budget(dtype="bfloat16"))
            torch._foreach_mul_(list(tensors.values()), 1.01)
            assert 0.001 < pending.result().error < 0.004
            found = load_file(publisher.fetch("policy") / WEIGHTS)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
