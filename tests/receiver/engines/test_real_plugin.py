"""epaup's plugin in real vLLM, and vLLM's own loader where the plugin is missing or unsure."""

import json
import re
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from epaup.errors import RefusedError
from epaup.lora import CONFIG, WEIGHTS
from epaup_rx.engines import vllm_traffic
from epaup_rx.vllm_plugin import protocol
from tests.fleet import eventually
from tests.receiver.engines import families, models
from tests.receiver.engines.calls import TOLERANCE, distance, live, long_stream, opened
from tests.receiver.engines.real import RealVllm, VllmForks, needs_engines

pytestmark = [needs_engines, pytest.mark.timeout(1800)]

MIXED = "--enable-mixed-moe-lora-format"
TWO = ("--tensor-parallel-size", "2")
EXPERTS_AND_ATTENTION = r"experts|self_attn"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("base") / "tiny")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return families.save_family(tmp_path_factory.mktemp("base") / "mixture", "qwen3_moe")


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    with VllmForks(tmp_path_factory.mktemp("forks") / "log") as forks:
        yield forks


@pytest.fixture(scope="module")
def forks_without_plugin(tmp_path_factory):
    log = tmp_path_factory.mktemp("forks") / "log"
    with VllmForks(log, VLLM_PLUGINS="experts_on_cpu") as forks:
        yield forks


@pytest.fixture(scope="module")
def server(base, forks, tmp_path_factory):
    """With no metrics, so that only the plugin can tell when a request has ended."""
    log, flags = tmp_path_factory.mktemp("vllm") / "log", ("--max-cpu-loras", "3")
    with RealVllm(base, log, *flags, "--disable-log-stats", launch=forks.launch) as server:
        yield server


@pytest.fixture
def engine(server, tmp_path):
    with opened(f"vllm={server.url}", tmp_path) as engine:
        yield engine


def mappings(server, path):
    """The kernel's account of each mapping of this file in any of the server's processes."""
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        found += [each for each in process.memory_maps(grouped=False) if str(path) in each.path]
    return found


def assert_maps_its_own_file(server, loaded, release, workers=1):
    folder = release.path.parent / "store/engine" / loaded.name
    assert loaded.detail == "vllm, by the plugin, as it is"
    assert {path.name for path in folder.iterdir()} == {protocol.WEIGHTS, protocol.PLAN}
    assert (folder / protocol.WEIGHTS).samefile(release.path / WEIGHTS)
    found = mappings(server, folder / protocol.WEIGHTS)
    assert len(found) == workers
    assert all(each.rss and not each.anonymous for each in found), "a write would copy its page"


def assert_equals_peft(engine, loaded, model):
    assert distance(engine, loaded, model) < TOLERANCE
    with model.disable_adapter():
        assert distance(engine, loaded, model) > 10 * TOLERANCE


def saved_as(dtype, model, base, folder, version=1):
    """The model's factors are rounded to match."""
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(dtype).float()
    tensors = load_file(models.save(model, folder) / WEIGHTS)
    factors = {key: tensor.to(dtype) for key, tensor in tensors.items() if "lora_" in key}
    save_file(tensors | factors, folder / WEIGHTS)
    return models.release(folder, base, version)


def saved_by_expert(model, base, folder):
    """A module for each expert, as Megatron and older PEFT save them."""
    config, tensors = model.peft_config["default"], load_file(models.save(model, folder) / WEIGHTS)
    split = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
    for key in tensors.keys() - split.keys():
        stem, _, rest = key.partition(".experts.")
        projections = ("gate_proj", "up_proj") if "base_layer" in rest else ("down_proj",)
        if "lora_A" in rest:
            parts = [tensors[key].unflatten(0, (-1, config.r))] * len(projections)
        else:
            parts = (
                tensors[key]
                .unflatten(1, (config.r, -1))
                .permute(2, 0, 1)
                .chunk(len(projections), 1)
            )
        for projection, part in zip(projections, parts, strict=True):
            for number, factor in enumerate(part):
                ending = rest.removeprefix("base_layer.")
                split[f"{stem}.experts.{number}.{projection}.{ending}"] = (
                    factor.contiguous().clone()
                )
    save_file(split, folder / WEIGHTS)
    plain = {"peft_type": "LORA", "r": config.r, "lora_alpha": config.lora_alpha}
    (folder / CONFIG).write_text(json.dumps(plain | {"target_modules": models.SEVEN}))
    return models.release(folder, base, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("style", [*models.STYLES, "head"])
def test_the_releases_own_file_gives_pefts_answers(engine, server, base, tmp_path, style, dtype):
    options = models.STYLES.get(style, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]})
    model = models.randomise(models.wrap(base, **options), seed=1)
    release = saved_as(dtype, model, base, tmp_path / "v1")
    loaded = live(engine, release)
    assert_equals_peft(engine, loaded, model)
    assert_maps_its_own_file(server, loaded, release)


def test_more_adapters_than_slots_and_cache_take_turns_beside_a_strangers(
    engine, server, base, tmp_path
):
    made = [models.adapter(base, tmp_path, seed, r=seed) for seed in range(1, 7)]
    (strangers_model, strangers), *ours = made
    request = {"lora_name": "stranger", "lora_path": str(strangers.path)}
    server.client.post("/v1/load_lora_adapter", json=request).raise_for_status()
    running = [(live(engine, release), model) for model, release in ours]
    for loaded, model in running * 2:
        assert distance(engine, loaded, model) < TOLERANCE
        assert distance(engine, None, strangers_model, "stranger") < TOLERANCE
    assert not engine.lost([loaded for loaded, _ in running])
    assert server.client.post(protocol.FREE_ROUTE, json={"names": {"stranger": True}}).json() == {
        "names": []
    }
    server.client.post("/v1/unload_lora_adapter", json=request).raise_for_status()


def test_a_file_that_cannot_be_mapped_takes_vllms_own_loader(engine, base, tmp_path):
    model, release = models.adapter(base, tmp_path)
    data = (release.path / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    unaligned = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    (release.path / WEIGHTS).write_bytes(unaligned)
    loaded = live(engine, release)
    assert re.search(r"by its own loader \(the plugin stands down: .* not aligned", loaded.detail)
    assert_equals_peft(engine, loaded, model)


@pytest.mark.parametrize("ending", ["reads on", "hangs up"])
def test_a_folder_stays_exactly_while_a_request_can_use_it(engine, server, base, tmp_path, ending):
    first, *later = (models.adapter(base, tmp_path, seed)[1] for seed in range(1, 6))
    loaded, idle = live(engine, first), live(engine, later[0])
    folder, idle_folder = (tmp_path / "store/engine" / each.name for each in (loaded, idle))
    with long_stream(server, loaded) as lines:
        engine.unload(loaded)
        engine.unload(idle)
        shutil.rmtree(first.path)
        engine.lost([])
        assert folder.exists() and not idle_folder.exists()
        others = [live(engine, release) for release in later[1:]]
        if ending == "reads on":
            assert "data: [DONE]" in list(lines)
    eventually(lambda: not engine.lost(others) and not folder.exists())
    assert not mappings(server, folder)
    assert server.client.get("/health").is_success


def test_a_rollback_shares_the_adapter_with_a_request_that_outlived_it(
    engine, server, base, tmp_path
):
    model, release = models.adapter(base, tmp_path)
    loaded = live(engine, release)
    with long_stream(server, loaded) as lines:
        engine.unload(loaded)
        again = live(engine, release)
        assert distance(engine, again, model) < TOLERANCE
        assert "data: [DONE]" in list(lines)
    assert not engine.lost([again])
    assert_maps_its_own_file(server, again, release)


def test_its_routes_need_the_key_and_survive_bad_input(engine, server, base, tmp_path):
    routes = (protocol.CHECK_ROUTE, protocol.LOAD_ROUTE, protocol.FREE_ROUTE)
    wrong = {"Authorization": "Bearer wrong"}
    assert server.client.get(protocol.SETTINGS_ROUTE, headers=wrong).status_code == 401
    for route in routes:
        assert server.client.post(route, json={}, headers=wrong).status_code == 401
        assert server.client.post(route, json={}).status_code in (400, 422)
    assert server.client.post(protocol.CHECK_ROUTE, json={"plan": "{"}).json()["problem"]
    model, release = models.adapter(base, tmp_path)
    assert distance(engine, live(engine, release), model) < TOLERANCE
    facts = engine.facts()
    assert (facts.dtype, facts.max_lora_rank, facts.max_loras) == ("float32", 16, 2)


@pytest.mark.parametrize(
    "flags",
    [(), (MIXED,), TWO, (*TWO, "--enable-expert-parallel")],
    ids=lambda flags: " ".join(flags) or "alone",
)
def test_experts_are_mapped_fused_or_one_by_one(forks, mixture, tmp_path, flags):
    model, _ = families.family_adapter(mixture, tmp_path, only=EXPERTS_AND_ATTENTION)
    fused = saved_as(torch.bfloat16, model, mixture, tmp_path / "fused")
    one_by_one = saved_by_expert(model, mixture, tmp_path / "one-by-one")
    with (
        RealVllm(mixture, tmp_path / "log", *flags, launch=forks.launch) as server,
        opened(f"vllm={server.url}", tmp_path) as engine,
    ):
        for release in (fused, one_by_one):
            loaded = live(engine, release)
            assert_equals_peft(engine, loaded, model)
            assert_maps_its_own_file(server, loaded, release, workers=2 if "2" in flags else 1)


@pytest.mark.parametrize("launcher", ["forks", "forks_without_plugin"])
def test_unequal_shares_of_experts_are_right_or_refused(request, launcher, tmp_path):
    base = families.save_family(tmp_path / "base", "qwen3_moe", num_experts=5)
    model, release = families.family_adapter(base, tmp_path, only=EXPERTS_AND_ATTENTION)
    flags, launch = (*TWO, "--enable-expert-parallel"), request.getfixturevalue(launcher).launch
    with (
        RealVllm(base, tmp_path / "log", *flags, launch=launch) as server,
        opened(f"vllm={server.url}", tmp_path) as engine,
    ):
        if launcher == "forks":
            assert_equals_peft(engine, live(engine, release), model)
        else:
            with pytest.raises(RefusedError, match="misplace 5 experts on 2 workers"):
                engine.load(release)


def test_the_stages_of_a_pipeline_each_take_their_own_layers(forks, base, tmp_path):
    """The CPU build loads into a pipeline, but cannot answer from one."""
    release, flags = models.adapter(base, tmp_path)[1], ("--pipeline-parallel-size", "2")
    with (
        RealVllm(base, tmp_path / "log", *flags, launch=forks.launch) as server,
        opened(f"vllm={server.url}", tmp_path) as engine,
    ):
        assert_maps_its_own_file(server, engine.load(release), release, workers=2)


def test_a_base_that_vllm_was_told_to_change_is_another_base(forks, base, tmp_path):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    flags = ("--hf-overrides", json.dumps(rope))
    with (
        RealVllm(base, tmp_path / "log", *flags, launch=forks.launch) as server,
        opened(f"vllm={server.url}", tmp_path) as engine,
        pytest.raises(RefusedError, match="rope"),
    ):
        engine.load(models.adapter(base, tmp_path)[1])


def test_a_failed_load_on_two_workers_does_not_unsettle_the_plugin(forks, base, tmp_path):
    model, release = models.adapter(base, tmp_path)
    with (
        RealVllm(
            base, tmp_path / "log", *TWO, "--fully-sharded-loras", launch=forks.launch
        ) as server,
        opened(f"vllm={server.url}", tmp_path) as engine,
    ):
        absent = {"lora_name": "stranger", "lora_path": str(tmp_path / "absent")}
        assert not server.client.post("/v1/load_lora_adapter", json=absent).is_success
        loaded = live(engine, release)
        assert_equals_peft(engine, loaded, model)
        assert_maps_its_own_file(server, loaded, release, workers=2)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [((MIXED,), None), ((), f"{MIXED} would help"), ((*TWO, MIXED), "VLLM_SERVER_DEV_MODE")],
    ids=["flag", "no flag", "two workers"],
)
def test_without_the_plugin_experts_go_in_the_fastest_form_that_is_known_to_load(
    forks_without_plugin, mixture, tmp_path, monkeypatch, flags, advice
):
    monkeypatch.setattr(vllm_traffic, "SETTLE_SECONDS", 0)
    model, release = families.family_adapter(mixture, tmp_path, only=EXPERTS_AND_ATTENTION)
    with (
        RealVllm(mixture, tmp_path / "log", *flags, launch=forks_without_plugin.launch) as server,
        opened(f"vllm={server.url}", tmp_path) as engine,
    ):
        loaded = live(engine, release)
        assert_equals_peft(engine, loaded, model)
        assert "by its own loader" in loaded.detail and "no plugin" in loaded.detail
        assert advice in loaded.detail if advice else "expert by expert" not in loaded.detail
        weights = Path(tmp_path, "store/engine", loaded.name, WEIGHTS)
        assert weights.samefile(release.path / WEIGHTS) == (advice is None)
        engine.unload(loaded)
        eventually(lambda: not engine.lost([]) and not weights.exists())
