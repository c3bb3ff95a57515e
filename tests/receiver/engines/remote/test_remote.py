"""The vLLM and SGLang engines, against stand-ins."""

import asyncio
import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from epaup.codec.expand import Embedding
from epaup.errors import InputError, RefusedError, UnavailableError
from epaup.formats.base_model import SavedModel
from epaup.lora import WEIGHTS
from epaup_rx.engines import remote
from epaup_rx.engines.registry import open_engine
from tests.receiver.engines import models
from tests.receiver.engines.calls import ask, live, rewrite
from tests.receiver.engines.standins import VllmStandIn

CASES = {
    **models.STYLES,
    "rslora-pattern": models.STYLES["rslora"] | models.STYLES["pattern"],
    "regex": {"target_modules": r".*\.1\.(mlp\.up|self_attn\.k)_proj"},
    "q-only": {"target_modules": ["q_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "unused-bias": {"bias": "all"},
}
both = pytest.mark.parametrize("kind", ["vllm", "sglang"])
only_sglang = pytest.mark.parametrize("kind", ["sglang"])


def folders(tmp_path):
    return {path.name for path in (tmp_path / "store" / "engine").iterdir()}


@both
@pytest.mark.parametrize("case", CASES)
def test_the_engine_reads_the_update_that_peft_computes(engine, server, base, tmp_path, case):
    model, release = models.adapter(base, tmp_path, **CASES[case])
    loaded, expected = live(engine, release), models.updates(model)
    read = server.updates[loaded.name]
    assert expected.keys() <= read.keys()
    for module, update in read.items():
        np.testing.assert_allclose(update, expected.get(module, 0), atol=1e-7)


@both
def test_a_plain_lora_is_linked_and_not_copied(engine, server, make):
    release = make()
    loaded = live(engine, release)
    assert Path(server.paths[loaded.name], WEIGHTS).samefile(release.path / WEIGHTS)
    assert loaded.detail.endswith("as it is")


@both
def test_each_version_gets_its_own_answer_under_its_label(engine, make):
    first = make(1)
    again = dataclasses.replace(first, version=3)
    loaded = [live(engine, release) for release in (first, make(2), again)]
    assert len({each.engine_name for each in loaded}) == 3
    for version, each in enumerate(loaded, 1):
        _, body = ask(engine, each, prompt="hi", lora_path=loaded[0].name)
        assert (body["model"], body["adapter"]) == (f"support@{version}", each.name)


def test_a_stream_is_relabelled_and_its_text_is_left_alone(engine, make):
    loaded = live(engine, make())
    text = json.dumps({"model": loaded.engine_name, "é": "\n"}, separators=(",", ":"))
    status, events = ask(engine, loaded, prompt=text, stream=True, max_tokens=3)
    assert status == 200
    assert [(e["model"], e["choices"][0]["text"]) for e in events] == [("support@1", text)] * 3


def test_a_clients_mistake_gets_the_engines_own_error(engine, make):
    status, body = ask(engine, live(engine, make()), prompt="hi", max_tokens=0)
    assert (status, body["error"]["message"]) == (400, "max_tokens must be at least 1")


def test_closing_an_unread_answer_stops_the_engines_work(engine, server, make):
    loaded = live(engine, make())

    async def leave():
        answer = await engine.answer(loaded, "completions", {"stream": True, "max_tokens": 9999})
        await answer.body.aclose()
        return await asyncio.to_thread(server.aborted.wait, 10)

    assert asyncio.run(leave())


def test_a_stream_that_the_engine_cuts_does_not_pass_for_whole(engine, server, make):
    loaded = live(engine, make())
    server.cut_streams = True
    with pytest.raises(UnavailableError):
        ask(engine, loaded, stream=True)


@both
def test_the_probe_refuses_an_adapter_that_is_accepted_but_ignored(engine, server, make):
    live(engine, make(1))
    server.ignores_adapters = True
    with pytest.raises(RefusedError, match="as the base model does"):
        live(engine, make(2))


@both
def test_the_probe_passes_an_adapter_where_the_base_answers_with_other_adapters(
    engine, server, make
):
    loaded = engine.load(make())
    server.updates[None] = server.updates[loaded.name]
    engine.probe(loaded)


@pytest.mark.parametrize("size", [0, 1e-4])
def test_the_probe_passes_an_update_that_rounding_hides(engine, server, make, tmp_path, size):
    loaded = live(engine, make(size=size))
    assert not engine.lost([loaded])
    assert set(server.paths) == folders(tmp_path) == {loaded.name}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda key, t: (key, t[:, :64] if "lora_A" in key else t), r"is \(\d+, 64\), but"),
        (lambda key, t: (key.replace("layers.1", "layers.2"), t), "which .* lacks"),
        (lambda key, t: (key.replace("model.model.", "model."), t), "which .* lacks"),
        (lambda key, t: (key, t * np.float32("nan")), "NaN"),
        (lambda key, t: (key.replace("q_proj.lora_B", "q_proj.B"), t), "but no"),
    ],
)
def test_what_vllm_would_accept_and_misread_never_reaches_it(engine, server, make, change, reason):
    with pytest.raises(RefusedError, match=reason):
        engine.load(rewrite(make(), change))
    assert {body for _, body in server.calls} == {None}


def test_shapes_are_checked_against_a_config_with_no_weights(engine, server, base, make, tmp_path):
    (tmp_path / "tiny").mkdir()
    config = json.loads((base / "config.json").read_text()) | {"intermediate_size": 4}
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(config))
    server.base = str(tmp_path / "tiny")
    with pytest.raises(RefusedError, match=r"down_proj is \(128, \d+\), but \(128, 4\)"):
        engine.load(make())


def test_dora_is_refused_with_the_reason(engine, make):
    with pytest.raises(RefusedError, match="vllm cannot run support@1: DoRA"):
        engine.load(make(use_dora=True))


def test_a_changed_copy_of_the_head_is_refused(engine, make):
    release = make(target_modules=["lm_head"])
    rewrite(release, lambda key, t: (key, t[::-1] if "base_layer" in key else t))
    with pytest.raises(RefusedError, match="its own lm_head"):
        engine.load(release)


@both
def test_another_base_is_refused_unless_allowed(connect, tmp_path):
    other = models.save_model(tmp_path / "other" / "tiny", seed=1)
    release = models.adapter(other, tmp_path)[1]
    with pytest.raises(RefusedError, match="--allow-base-mismatch"):
        connect().load(release)
    assert live(connect(allow_base_mismatch=True), release)


def test_a_base_on_another_machine_is_known_by_its_path_or_served_name(engine, server, make):
    server.base = server.served_name = "/absent/other"
    with pytest.raises(RefusedError, match="trained on 'tiny'"):
        engine.load(make())
    server.served_name = "Tiny"
    assert live(engine, make())
    assert engine.embedding() is None


@only_sglang
def test_zero_factors_of_an_unknown_shape_are_refused(engine, server, make):
    server.base = "/absent/tiny"
    with pytest.raises(RefusedError, match="v_proj too"):
        engine.load(make(target_modules=["q_proj"]))


def test_the_embedding_of_a_base_on_this_machine_is_offered(engine, base):
    matrix = SavedModel.at(base).weight("model.embed_tokens")
    assert engine.embedding().digest == Embedding(matrix).digest


@both
def test_too_high_a_rank_is_a_refusal(engine, make):
    with pytest.raises(RefusedError, match="rank 32"):
        engine.load(make(r=32))


@pytest.mark.parametrize(
    ("fault", "hint"),
    [
        ((404, {"detail": "Not Found"}), "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        (VllmStandIn.error(500, "CUDA out of memory."), "read its log"),
        ((500, "Internal Server Error"), "read its log"),
        ((503, "no healthy upstream"), "not ready"),
    ],
)
def test_a_fault_of_the_server_passes(engine, server, make, fault, hint):
    release, server.faults["/v1/load_lora_adapter"] = make(), fault
    with pytest.raises(UnavailableError, match=hint):
        engine.load(release)
    assert live(engine, release)


@both
def test_a_server_that_cannot_load_any_adapter_does_not_refuse_this_one(engine, server, make):
    said = "data-parallel replicas are not supported for dynamic lora loading"  # SGLang's words.
    server.faults[engine.load_route] = 400, {"success": False, "error_message": said}
    with pytest.raises(UnavailableError, match="start it with"):
        engine.load(make())


@both
def test_a_wrong_key_names_the_variable_and_not_the_key(connect, make):
    with pytest.raises(UnavailableError, match="EPAUP_ENGINE_API_KEY") as raised:
        connect(api_key="secret").load(make())
    assert "secret" not in str(raised.value)


@both
def test_a_store_mounted_elsewhere_needs_a_path_map(connect, server, make, tmp_path):
    server.mount = tmp_path
    with pytest.raises(UnavailableError, match="--engine-path-map"):
        connect().load(make())
    engine = connect(path_map=f"{tmp_path}=/mnt")
    loaded = live(engine, make())
    assert server.paths == {loaded.name: f"/mnt/store/engine/{loaded.name}"}
    assert not engine.lost([loaded])


@both
def test_a_restart_is_noticed_and_never_answered_by_the_base(engine, server, make):
    release = make()
    loaded = live(engine, release)
    server.__exit__()
    for call in (lambda: engine.lost([loaded]), lambda: ask(engine, loaded)):
        with pytest.raises(UnavailableError, match="does not answer"):
            call()
    server.forget()
    server.__enter__()
    with pytest.raises(UnavailableError, match="has lost support@1"):
        ask(engine, loaded)
    assert engine.lost([loaded]) == [loaded]
    assert ask(engine, live(engine, release))[1]["adapter"] == loaded.name


@both
def test_a_new_receiver_adopts_the_live_and_removes_only_its_own_leftovers(
    connect, server, make, tmp_path
):
    current, earlier = make(2), connect()
    live(earlier, make(1))
    live(earlier, current)
    neighbour = live(connect(store=tmp_path / "another"), current)
    engine = connect()
    server.calls.clear()
    adopted = engine.load(current)
    assert not any("load" in path for path, _ in server.calls)
    assert not engine.lost([adopted]) and not engine.lost([adopted])
    assert set(server.paths) == {adopted.name, neighbour.name}
    assert folders(tmp_path) == {adopted.name}


def test_a_folder_stays_while_vllm_may_read_it_again(engine, server, make, tmp_path):
    release = make()
    loaded = live(engine, release)
    weights = Path(server.paths[loaded.name], WEIGHTS)
    server.faults["/v1/unload_lora_adapter"] = 503, "busy"
    engine.unload(loaded)
    shutil.rmtree(release.path)
    assert loaded.name in server.paths
    for server.running, server.waiting, server.has_metrics in [
        ([], 0, True),  # Still listed.
        (["other", loaded.name], 0, True),
        (["other"], 1, True),  # The request that waits may be for it.
        ([], 0, False),
    ]:
        engine.lost([])
        assert weights.exists() and not server.paths
    server.running, server.has_metrics = ["other"], True
    engine.lost([])
    assert not folders(tmp_path)


@only_sglang
def test_an_unload_that_sglang_holds_up_does_not_hang(engine, server, make, monkeypatch):
    monkeypatch.setattr(remote, "TIDY_SECONDS", 0.2)
    old, new = live(engine, make(1)), live(engine, make(2))
    server.idle.clear()
    engine.unload(old)
    assert ask(engine, new)[1]["adapter"] == new.name
    server.idle.set()
    assert not engine.lost([new])


@pytest.mark.parametrize(
    ("spec", "options", "reason"),
    [
        ("vllm", {}, "names no engine"),
        ("tgi=http://127.0.0.1", {}, "names no engine"),
        ("vllm=ftp://127.0.0.1", {}, "not a server's URL"),
        ("vllm=http://127.0.0.1:port", {}, "not a server's URL"),
        ("vllm=http://me:secret@127.0.0.1", {}, "holds a password"),
        ("vllm=127.0.0.1:8000", {"api_key": "a\nb"}, "cannot carry"),
        ("vllm=127.0.0.1:8000", {"path_map": "/elsewhere=/mnt"}, "does not say where"),
        ("vllm=127.0.0.1:8000", {"path_map": "/"}, "does not say where"),
        ("llama.cpp=absent.gguf", {}, "cannot be read as GGUF"),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, spec, options, reason):
    with pytest.raises(InputError, match=reason):
        open_engine(spec, store=tmp_path, **options)


def test_a_url_as_openai_clients_take_it_works(server, make, tmp_path):
    engine = open_engine(f"vllm={server.url}/v1/", store=tmp_path, api_key="key\n")
    with contextlib.closing(engine):
        assert live(engine, make())
