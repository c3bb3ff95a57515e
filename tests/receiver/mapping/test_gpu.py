"""The CUDA route and the PyTorch engine on real GPUs. benchmarks/gpu.sh runs these."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from safetensors.torch import save_file

from epaup_rx.engines.pytorch.engine import PyTorchEngine
from epaup_rx.mapping import cuda
from epaup_rx.mapping.tensors import map_tensors
from tests.forms import make_form
from tests.receiver.in_process import go_live, mappings_of, next_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=range(max(1, torch.cuda.device_count())))
def device(request):
    return torch.device("cuda", request.param)


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    tensors = {f"t{n}": torch.randn(n + 1, 4097).bfloat16() for n in range(40)}
    save_file(tensors | {"wide": torch.randn(3)}, tmp_path / "file")
    (tmp_path / "file").chmod(0o444)
    return tmp_path / "file", tensors


def assert_arrived(mapped, tensors, device):
    for key, tensor in tensors.items():
        assert mapped.tensors[key].device == device
        assert torch.equal((mapped.tensors[key] * 1).cpu(), tensor)


def test_a_file_becomes_views_of_one_device_buffer_from_any_thread(saved, device):
    path, tensors = saved
    current = torch.cuda.current_device()
    with ThreadPoolExecutor(1) as thread:
        results = [map_tensors(path, device), thread.submit(map_tensors, path, device).result()]

    for mapped in results:
        assert_arrived(mapped, tensors, device)
        assert len({t.untyped_storage().data_ptr() for t in mapped.tensors.values()}) == 1
    cuda.wait_until_unlocked()
    assert torch.cuda.current_device() == current and not mappings_of(path)


def test_loads_that_overlap_the_unlocking_of_earlier_ones_arrive(saved, device, caplog):
    path, tensors = saved
    results = [map_tensors(path, device) for _ in range(20)]
    path.unlink()

    for mapped in results:
        assert_arrived(mapped, tensors, device)
    cuda.wait_until_unlocked()
    assert not mappings_of(path) and "may stay locked" not in caplog.text


def test_the_driver_pins_the_mapping(saved, device):
    route = map_tensors(saved[0], device).route
    if route.startswith("staged (CUDA_ERROR"):
        pytest.skip(f"this driver and file system cannot page-lock a file: {route}")
    assert route == "dma"


def test_a_refused_pin_is_staged_and_leaves_no_error_for_the_next_kernel(
    saved, device, monkeypatch
):
    monkeypatch.setattr(cuda, "CU_MEMHOSTREGISTER_READ_ONLY", 1 << 30)
    mapped = map_tensors(saved[0], device)

    assert mapped.route.startswith("staged (CUDA_ERROR")
    assert_arrived(mapped, saved[1], device)


def test_a_profile_shows_one_copy_to_the_device(saved, device):
    map_tensors(saved[0], device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        map_tensors(saved[0], device)
    assert len([event for event in profile.events() if "Memcpy HtoD" in event.name]) == 1


def test_device_memory_comes_back(saved, device):
    before = torch.cuda.memory_allocated(device)
    for _ in range(20):
        map_tensors(saved[0], device)
    assert torch.cuda.memory_allocated(device) <= before


@pytest.mark.parametrize(
    "form", ["all-linear", "lora-bf16", "dora", "added-tokens", "ia3", "vera", "prompt-tuning"]
)
def test_each_version_has_stock_pefts_logits(form, device, tmp_path):
    entry = make_form(form, tmp_path)
    inputs = {key: value.to(device) for key, value in entry.inputs.items()}
    engine = PyTorchEngine(entry.load_base(), device)
    for step in range(5):
        folder = next_step(entry.path, tmp_path / f"step-{step}", step)
        loaded = go_live(engine, folder)
        stock = peft.PeftModel.from_pretrained(entry.load_base(resize=True), str(folder)).to(device)

        torch.testing.assert_close(loaded.model(**inputs).logits, stock(**inputs).logits.detach())
        assert loaded.detail.startswith(("PyTorch, dma", "PyTorch, staged"))
        engine.unload(loaded)


def test_unloading_leaves_another_threads_graph_capture_alone(device, tmp_path):
    entry = make_form("lora-fp32", tmp_path)
    engine = PyTorchEngine(entry.load_base(), device)
    loaded = go_live(engine, entry.path)
    graph, ones = torch.cuda.CUDAGraph(), torch.ones(4, device=device)
    with torch.cuda.device(device), ThreadPoolExecutor(1) as thread:
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            doubled = ones * 2
            thread.submit(engine.unload, loaded).result()
        graph.replay()
    assert doubled.tolist() == [2, 2, 2, 2]


def test_an_unloaded_versions_memory_outlasts_the_kernels_on_a_callers_stream(device, tmp_path):
    entry = make_form("lora-bf16", tmp_path)
    inputs = {key: value.to(device) for key, value in entry.inputs.items()}
    engine = PyTorchEngine(entry.load_base(), device)
    loaded, stream = go_live(engine, entry.path), torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.no_grad():
        loaded.model(**inputs)
        layer = loaded.model.get_base_model().model.layers[0].self_attn.q_proj
        x = torch.ones(1, 64, device=device)
        expected = layer(x)
        torch.cuda._sleep(2_000_000_000)
        found = layer(x)
    engine.unload(loaded)
    del loaded
    # These would take over whatever memory was free too soon.
    filled = [torch.full((8, 64), torch.nan, device=device) for _ in range(1000)]
    stream.synchronize()
    assert filled and torch.equal(found, expected)


def test_a_seeded_answer_repeats(device, tmp_path):
    entry = make_form("added-tokens", tmp_path)
    engine = PyTorchEngine(str(entry.base), device)
    loaded = go_live(engine, entry.path)
    request = {"prompt": [3, 4], "seed": 1, "top_p": 0.9, "logprobs": 2, "frequency_penalty": 1}

    async def choices():
        answer = await engine.answer(loaded, "completions", request | {"logit_bias": {"2": -100}})
        return json.loads(await anext(answer.body))["choices"]

    first = asyncio.run(choices())
    assert first == asyncio.run(choices()) and len(first[0]["logprobs"]["tokens"]) == 16
