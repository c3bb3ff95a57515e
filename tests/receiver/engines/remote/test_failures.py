"""What passes is never a refusal, and one release never holds up another."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import pytest

from epaup.base.fingerprint import identify_saved
from epaup.errors import BaseMismatchError, RefusedError, UnavailableError
from epaup_rx.engines import remote, vllm_traffic
from epaup_rx.engines.protocol import EngineFacts
from epaup_rx.engines.upstream import Upstream
from tests.receiver.engines import models
from tests.receiver.engines.calls import ask, live

UNEXPECTED = "While loading LoRA, expected target modules in {'o_proj'} but received ['%s']."


@pytest.mark.parametrize(
    "said",
    [
        "Internal Server Error",
        "",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
        # With tensor parallel, vLLM gives the errors of other adapters' loads.
        "LoRA rank 32 is greater than max_lora_rank 16.",
        UNEXPECTED % "model.layers.0.mlp.fc1",
        "The embedding LoRA size(130) must be consistent with the base model's vocabulary size",
    ],
)
def test_an_error_that_is_not_true_of_the_adapter_passes(engine, server, make, said):
    release = make()
    server.faults[engine.load_route] = server.error(500, said)
    with pytest.raises(UnavailableError, match="did not load"):
        engine.load(release)
    assert live(engine, release)


@pytest.mark.parametrize(
    "said",
    ["LoRA rank 8 is greater than max_lora_rank 1.", UNEXPECTED % "llm.layers.0.mlp.up_proj"],
)
def test_an_error_that_is_true_of_the_adapter_is_a_refusal(engine, server, make, said):
    server.faults[engine.load_route] = server.error(500, said)
    with pytest.raises(RefusedError, match="did not load"):
        engine.load(make())


@pytest.mark.parametrize("kind", ["sglang"])
@pytest.mark.parametrize("said", ["std::bad_alloc", "Connection reset by peer"])
def test_sglangs_400_for_its_own_trouble_passes(engine, server, make, said):
    server.faults[engine.load_route] = 400, {"success": False, "error_message": said}
    with pytest.raises(UnavailableError, match=said):
        engine.load(make())


def test_a_trial_that_fails_to_load_is_tried_again(engine, server, make, tmp_path):
    loaded = engine.load(make())
    server.faults[engine.load_route] = server.error(500, "Internal Server Error")
    with pytest.raises(UnavailableError):
        engine.probe(loaded)
    engine.probe(loaded)
    assert not engine.lost([loaded])
    assert [path.name for path in (tmp_path / "store/engine").iterdir()] == [loaded.name]


def test_a_server_that_never_answers_a_load_is_not_waited_for(engine, server, make, monkeypatch):
    monkeypatch.setattr(remote, "LOAD_SECONDS", 0.2)
    ended = threading.Event()
    server._load = lambda *request: ended.wait()
    with pytest.raises(UnavailableError, match="timed out"):
        engine.load(make())
    ended.set()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_other_releases_go_on_while_one_is_loading(engine, server, make):
    slow, quick = make(1), make(2)
    has_begun, may_end, route = threading.Event(), threading.Event(), server.route

    def route_slowly(path, body):
        """It is listed by now, but our call has not returned."""
        answer = route(path, body)
        if path == engine.load_route and body["lora_name"].startswith(slow.label):
            has_begun.set()
            may_end.wait(60)
        return answer

    server.route = route_slowly
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(engine.load, slow)
        assert has_begun.wait(60)
        other = live(engine, quick)
        assert not engine.lost([other])
        engine.unload(other)
        assert not engine.lost([]) and not loading.done()
        may_end.set()
        loaded = loading.result()
    assert list(server.paths) == [loaded.name] and Path(server.paths[loaded.name]).exists()


def test_a_late_word_about_an_old_load_does_not_undo_the_new_one(engine, server, make):
    release = make()
    old = live(engine, release)
    server.forget()
    new = live(engine, release)
    assert engine.lost([old]) == [old]
    engine.unload(old)
    assert not engine.lost([new]) and list(server.paths) == [new.name]


def test_the_metric_that_grows_is_read_rarely(engine, server, make, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_traffic, "BYTES_PER_SECOND", 1)
    for running, reads in [([], 0), (["other"], 1), (["other"], 0)]:
        engine.unload(engine.load(make(reads + len(running))))
        server.running = running
        server.calls.clear()
        engine.lost([])
        assert sum("lora_requests_info" in path for path, _ in server.calls) == reads
    assert len(list((tmp_path / "store/engine").iterdir())) == 1


@pytest.mark.parametrize(
    "state",
    [
        {"ranks": 2, "running": ["named by one rank only"]},
        {"running": ["other"], "waiting": 1},
        {"has_metrics": False},
    ],
)
def test_no_folder_goes_for_its_age_alone(engine, server, make, monkeypatch, caplog, state):
    monkeypatch.setattr(vllm_traffic, "LONG_SECONDS", 0)
    loaded = engine.load(make())
    folder = Path(server.paths[loaded.name])
    engine.unload(loaded)
    vars(server).update(state)
    for _ in range(3):
        engine.lost([])
    assert folder.exists() and caplog.text.count("old adapters stay on disk") == 1
    server.forget()
    engine.lost([])
    assert not folder.exists()


@pytest.mark.parametrize("kind", ["sglang"])
@pytest.mark.parametrize("receivers", [1, 2])
def test_a_version_whose_unload_failed_can_come_back(connect, server, make, receivers):
    release, engine = make(), connect()
    loaded = engine.load(release)
    server.fails_next_unload = True
    engine.unload(loaded)
    assert server.half_unloaded == {loaded.name}
    if receivers == 1:
        engine.lost([])
    else:
        engine = connect()
        with pytest.raises(UnavailableError, match="incomplete unload"):
            engine.load(release)
    assert not server.half_unloaded
    assert ask(engine, live(engine, release))[1]["adapter"] == loaded.name


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [
        ({"problem": "it does not know vLLM 0.99.0"}, "does not know vLLM 0.99.0"),
        ({"protocol": 0}, "install the same epaup"),
        ("<html>", "install the same epaup"),
    ],
)
def test_a_plugin_that_stands_down_leaves_vllms_own_loader(engine, server, make, greeting, reason):
    server.faults["/v1/epaup/settings"] = 200, greeting
    loaded = live(engine, make())
    assert "by its own loader" in loaded.detail and reason in loaded.detail


def test_a_proxy_that_forbids_routes_it_does_not_know_is_no_fault(engine, server, make):
    for route in ("/version", "/v1/epaup/settings"):
        server.faults[route] = 403, "Forbidden"
    assert "no plugin" in live(engine, make()).detail


def test_a_busy_server_is_not_taken_to_lack_the_plugin(engine, server, make):
    server.faults["/v1/epaup/settings"] = 503, "busy"
    with pytest.raises(UnavailableError, match="not ready"):
        engine.load(make())


def test_one_failed_load_does_not_cost_another_its_place(engine, server, make):
    failing, route = make(1), server.route

    def fail_another_meanwhile(path, body):
        if path == engine.load_route:
            server.route, server.faults[path] = route, server.error(500, "Internal Server Error")
            with pytest.raises(UnavailableError):
                engine.load(failing)
            engine.lost([])
        return route(path, body)

    server.route = fail_another_meanwhile
    assert not engine.lost([engine.load(make(2))])


def test_the_base_is_never_taken_for_an_adapter_of_ours(engine, server):
    engine.lost([])
    assert engine.unload_route not in dict(server.calls)


def test_another_base_is_told_before_any_weights_are_here(connect, base, tmp_path):
    other = identify_saved(str(models.save_model(tmp_path / "other" / "tiny", seed=1))).base
    connect().check_base(identify_saved(str(base)).base)
    connect(allow_base_mismatch=True).check_base(other)
    with pytest.raises(BaseMismatchError, match="differs"):
        connect().check_base(other)


def test_facts_come_from_the_server_or_are_unknown(connect, server, base):
    plain, developer = connect(), connect()
    assert plain.facts() is None
    plain.lost([])
    assert plain.facts() == EngineFacts(str(base), str(base))
    settings = {"lora_dtype": "torch.bfloat16", "max_lora_rank": 64, "max_loras": 4}
    model = {"logprobs_mode": "raw_logprobs"}
    server.server_info = {"vllm_config": {"lora_config": settings, "model_config": model}}
    developer.lost([])
    told = EngineFacts(str(base), str(base), None, "bfloat16", 64, 4, "raw_logprobs")
    assert developer.facts() == told


def test_a_subclass_with_only_its_routes_gets_every_check(server, make, tmp_path):
    class Acme(remote.RemoteEngine):
        kind = "acme"
        load_route, unload_route = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
        set_up = "start it with --enable-lora"

    folder = tmp_path / "engine"
    engine = Acme(Upstream("acme", server.url, "key"), folder, PurePosixPath(folder), False)
    loaded = live(engine, make(1, use_rslora=True))
    assert ask(engine, loaded, prompt="hi")[1]["adapter"] == loaded.name
    server.ignored_modules = ["lm_head"]
    with pytest.raises(RefusedError, match="lm_head"):
        live(engine, make(2, target_modules=["lm_head"]))
