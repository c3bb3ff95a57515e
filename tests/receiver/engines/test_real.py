"""Real vLLM and llama.cpp against stock PEFT, and SGLang where it must do the same.

`make test-engines` runs these.
"""

import contextlib
import dataclasses
import json
import math
import shutil
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from epaup.base.view import BaseView
from epaup.errors import InputError, RefusedError, UnavailableError
from epaup_rx.engines import remote, vllm_traffic
from epaup_rx.engines.registry import open_engine
from tests.fleet import eventually
from tests.receiver.engines import models
from tests.receiver.engines.calls import (
    PROMPT,
    TOLERANCE,
    ask,
    distance,
    live,
    long_stream,
    opened,
    relay,
    rewrite,
)
from tests.receiver.engines.models import adapter
from tests.receiver.engines.real import KEY, RealVllm, llama_environment, needs_engines
from tests.receiver.engines.real_sglang import RealSglang

pytestmark = [needs_engines, pytest.mark.timeout(1800)]

CASES = {
    **models.STYLES,
    "head": {"target_modules": ["lm_head"]},
    "embedding-and-head": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "tied": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "regex": {"target_modules": r".*\.1\.(mlp\.up|self_attn\.k)_proj"},
    "unused-bias": {"bias": "all"},
}
# The first is how vLLM 0.35 and later run by default, with no LoRA on the embedding or the head.
NARROWED = (
    *("--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
    "--trust-request-chat-template",
)
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8, "temperature": 0}
every = pytest.mark.parametrize("kind", ["vllm", "sglang", "llama.cpp"])
both = pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
servers = pytest.mark.parametrize("kind", ["vllm", "sglang"])
only_llama = pytest.mark.parametrize("kind", ["llama.cpp"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("base") / "tiny")


@pytest.fixture(scope="module")
def vllm(base, tmp_path_factory):
    with RealVllm(base, tmp_path_factory.mktemp("vllm") / "log") as server:
        yield server


@pytest.fixture(autouse=True)
def _llama(monkeypatch):
    for name, value in llama_environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def sglang(base, tmp_path_factory):
    with RealSglang(base, tmp_path_factory.mktemp("sglang") / "log") as server:
        yield server


@pytest.fixture
def kind():
    """Unless a test is marked for others."""
    return "vllm"


@pytest.fixture
def server(request, kind):
    return request.getfixturevalue(kind)


@pytest.fixture
def engine(request, kind, base, tmp_path):
    if kind == "llama.cpp":
        where = models.save_gguf(base, tmp_path / "tiny.gguf")
    else:
        server = request.getfixturevalue("server")
        server.run_with()
        where = server.url
    with opened(f"{kind}={where}", tmp_path) as engine:
        yield engine


def assert_equals_peft(engine, loaded, model, title):
    gap = distance(engine, loaded, model)
    with model.disable_adapter():
        effect = distance(engine, loaded, model)
    print(f"\n{title}, {loaded.detail}: {gap:.1e} from PEFT, {effect:.2f} from the base")
    assert gap < TOLERANCE < effect / 10


@both
@pytest.mark.parametrize("case", CASES)
def test_logprobs_equal_pefts(engine, base, tmp_path, case):
    model, release = adapter(base, tmp_path, **CASES[case])
    assert_equals_peft(engine, live(engine, release), model, case)


@both
def test_versions_side_by_side_share_no_cache(engine, base, tmp_path):
    made = [adapter(base, tmp_path, seed) for seed in (1, 2, 3)]
    running = [(live(engine, release), model) for model, release in made]
    for loaded, model in running * 2:
        assert distance(engine, loaded, model) < TOLERANCE


@every
def test_chat_and_streams_name_the_release(engine, base, tmp_path):
    loaded = live(engine, adapter(base, tmp_path)[1])
    chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8, "temperature": 0}
    _, whole = ask(engine, loaded, "chat/completions", **chat)
    _, events = ask(engine, loaded, "chat/completions", stream=True, **chat)
    assert {body["model"] for body in (whole, *events)} == {"support@1"}
    streamed = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    assert streamed == whole["choices"][0]["message"]["content"] != ""


@every
@pytest.mark.parametrize("size", [0, 1e-5])
def test_a_first_step_too_small_to_see_passes_the_probe(engine, base, tmp_path, size):
    model, release = adapter(base, tmp_path, size=size)
    assert distance(engine, live(engine, release), model) < TOLERANCE


@every
def test_an_adapter_that_overflows_is_refused_and_harms_no_other(engine, base, tmp_path):
    model, release = adapter(base, tmp_path)
    good = live(engine, release)
    bad = engine.load(adapter(base, tmp_path, seed=2, size=1e25)[1])
    with pytest.raises(RefusedError, match="NaN"):
        engine.probe(bad)
    engine.unload(bad)
    assert distance(engine, good, model) < TOLERANCE


@every
def test_another_base_of_the_same_shape_is_refused(engine, tmp_path):
    other = models.save_model(tmp_path / "other" / "tiny", seed=1)
    with pytest.raises(RefusedError, match="differs"):
        engine.load(adapter(other, tmp_path)[1])


def test_the_probe_catches_names_that_vllm_ignores(engine, base, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "describe_base", lambda *names: BaseView(names[:2]))
    release = adapter(base, tmp_path)[1]
    rewrite(release, lambda key, tensor: (key.replace(".layers.", ".blocks."), tensor))
    with pytest.raises(RefusedError, match=r"as the base model does|did not load"):
        live(engine, release)


def test_too_high_a_rank_is_a_refusal(engine, base, tmp_path):
    with pytest.raises(RefusedError, match="max_lora_rank"):
        engine.load(adapter(base, tmp_path, r=32)[1])


@servers
def test_a_wrong_key_or_path_is_a_passing_failure(kind, server, base, tmp_path):
    server.run_with()
    release = adapter(base, tmp_path)[1]
    for options, hint in [
        ({"api_key": "wrong"}, "EPAUP_ENGINE_API_KEY"),
        ({"api_key": KEY, "path_map": f"{tmp_path}={tmp_path}/absent"}, "--engine-path-map"),
    ]:
        engine = open_engine(f"{kind}={server.url}", store=tmp_path, **options)
        with contextlib.closing(engine), pytest.raises(UnavailableError, match=hint):
            engine.load(release)


def test_a_direct_stream_outlives_unloading_and_eviction(
    engine, server, base, tmp_path, monkeypatch
):
    monkeypatch.setattr(vllm_traffic, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(vllm_traffic, "BYTES_PER_SECOND", math.inf)
    first, *later = (adapter(base, tmp_path, seed)[1] for seed in (1, 2, 3, 4))
    loaded = live(engine, first)
    folder = tmp_path / "store" / "engine" / loaded.name
    with long_stream(server, loaded) as lines:
        engine.unload(loaded)
        shutil.rmtree(first.path)
        engine.lost([])
        assert folder.exists()
        others = [live(engine, release) for release in later]
        assert "data: [DONE]" in list(lines)
    eventually(lambda: not engine.lost(others) and not folder.exists())
    assert server.client.get("/health").is_success


@servers
def test_a_new_receiver_adopts_what_is_live_and_unloads_the_rest(
    kind, engine, server, base, tmp_path
):
    releases = [adapter(base, tmp_path, seed)[1] for seed in (1, 2)]
    old, current = (live(engine, release) for release in releases)
    with opened(f"{kind}={server.url}", tmp_path) as restarted:
        adopted = live(restarted, releases[1])
        assert not restarted.lost([adopted])
    assert adopted.name == current.name in server.adapters()
    assert old.name not in server.adapters()


def test_counting_requests_does_not_read_the_metric_that_grows(engine, server, base, tmp_path):
    live(engine, adapter(base, tmp_path)[1])
    counts = server.client.get(vllm_traffic._COUNTS).text
    assert "vllm:num_requests_running{" in counts and "lora_requests_info" not in counts
    assert "vllm:lora_requests_info{" in server.client.get(vllm_traffic._ADAPTERS).text


@every
def test_the_base_answers_by_its_own_name(engine, base, tmp_path):
    model, release = adapter(base, tmp_path)
    live(engine, release)
    with model.disable_adapter():
        assert distance(engine, None, model) < TOLERANCE


@both
def test_the_bases_own_tokenizer_in_an_adapter_changes_no_chat(engine, base, tmp_path):
    release = adapter(base, tmp_path)[1]
    for name in ("chat_template.jinja", "tokenizer*.json", "generation_config.json"):
        for file in base.glob(name):
            shutil.copy(file, release.path)
    status, body = ask(engine, live(engine, release), "chat/completions", **CHAT)
    assert (status, body["usage"]["prompt_tokens"]) == (200, len("hello"))


@every
def test_a_template_that_the_engine_does_not_take_stops_only_chats(engine, base, tmp_path):
    model, release = adapter(base, tmp_path)
    (release.path / "chat_template.jinja").write_text(TEMPLATE)
    loaded = live(engine, release)
    with pytest.raises(InputError, match=r"--trust-request-chat-template|CHAT_TEMPLATE_FILE"):
        ask(engine, loaded, "chat/completions", **CHAT)
    assert distance(engine, loaded, model) < TOLERANCE


@both
def test_a_chat_never_runs_past_the_adapters_end_token(engine, base, tmp_path):
    release = adapter(base, tmp_path)[1]
    whole = ask(engine, live(engine, release), "chat/completions", **CHAT)[1]
    text = whole["choices"][0]["message"]["content"]
    ends = {"eos_token_id": models.LETTERS.index(text[-1])}
    (release.path / "generation_config.json").write_text(json.dumps(ends))
    loaded = live(engine, dataclasses.replace(release, version=2))
    if loaded.engine_name:
        (choice,) = ask(engine, loaded, "chat/completions", **CHAT)[1]["choices"]
        assert choice["finish_reason"] == "stop"
        assert choice["message"]["content"] in text[: text.index(text[-1]) + 1]
    else:
        with pytest.raises(InputError, match="would not stop at its end token"):
            ask(engine, loaded, "chat/completions", **CHAT)


@servers
def test_after_a_restart_adapters_come_back_and_nothing_stays_proven(
    kind, engine, server, base, tmp_path
):
    flags, complaint = {
        "vllm": (NARROWED, "lm_head"),
        "sglang": (("--lora-target-modules", "qkv_proj", "o_proj"), "--lora-target-modules"),
    }[kind]
    model, release = adapter(base, tmp_path, target_modules=["q_proj", "o_proj"])
    with_head = adapter(base, tmp_path, 2, target_modules=["lm_head", "q_proj"])[1]
    loaded = live(engine, release)
    engine.unload(live(engine, with_head))
    server.stop()
    with pytest.raises(UnavailableError):
        engine.lost([loaded])
    server.run_with(*flags)
    with pytest.raises(UnavailableError, match="has lost"):
        ask(engine, loaded, prompt=PROMPT)
    assert engine.lost([loaded]) == [loaded]
    assert distance(engine, live(engine, release), model) < TOLERANCE
    with pytest.raises(RefusedError, match=complaint):
        live(engine, with_head)


@pytest.fixture
def narrowed(server, tmp_path):
    server.run_with(*NARROWED)
    with opened(f"vllm={server.url}", tmp_path) as engine:
        yield engine


@pytest.mark.parametrize("ignored", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("size", [0.05, 1e-5])
def test_no_adapter_is_live_while_part_of_it_is_ignored(narrowed, base, tmp_path, ignored, size):
    release = adapter(base, tmp_path, size=size, target_modules=[*models.SEVEN, ignored])[1]
    with pytest.raises(RefusedError, match=f"{ignored} it answers") as refusal:
        live(narrowed, release)
    assert "--enable-lora-embedding-modules" in refusal.value.hint
    assert f"add {ignored} to --lora-target-modules" in refusal.value.hint


def test_every_route_for_chats_uses_the_adapters_template(narrowed, base, tmp_path):
    release = adapter(base, tmp_path)[1]
    (release.path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    loaded = live(narrowed, release)
    tokens = len("[user]hello") + 1
    usage = relay(narrowed, loaded, "/v1/chat/completions", **CHAT)["usage"]
    assert usage["prompt_tokens"] == tokens
    usage = relay(narrowed, loaded, "/v1/responses", input="hello", max_output_tokens=2)["usage"]
    assert usage["input_tokens"] == tokens
    assert relay(narrowed, loaded, "/v1/messages", **CHAT)["usage"]["input_tokens"] == tokens
    assert relay(narrowed, loaded, "/tokenize", messages=CHAT["messages"])["count"] == tokens


def llama_servers():
    children = psutil.Process().children(recursive=True)
    found = []
    for child in children:
        with contextlib.suppress(psutil.Error):
            found += [child] if child.name() == "llama-server" else []
    return found


@only_llama
def test_adapters_come_back_after_llama_server_dies(engine, base, tmp_path):
    model, release = adapter(base, tmp_path)
    loaded = live(engine, release)
    (process,) = llama_servers()
    process.kill()
    eventually(lambda: engine.lost([loaded]))
    assert distance(engine, live(engine, release), model) < TOLERANCE
    engine.close()
    assert not llama_servers()


@only_llama
def test_a_salted_request_learns_nothing_from_the_prompt_cache(engine, base, tmp_path):
    loaded = live(engine, adapter(base, tmp_path)[1])

    def cached(**salt):
        return ask(engine, loaded, prompt=PROMPT, max_tokens=1, **salt)[1]["timings"]["cache_n"]

    cached()
    assert cached() > 0 and cached(cache_salt="another key's") == 0


@only_llama
def test_a_client_cannot_pick_another_adapter(engine, base, tmp_path):
    _, second = (live(engine, adapter(base, tmp_path, seed)[1]) for seed in (1, 2))
    request = {"prompt": PROMPT, "max_tokens": 16, "temperature": 0}
    answers = [
        ask(engine, second, **request, **more)[1]
        for more in ({}, {"lora": [{"id": 0, "scale": 1}]})
    ]
    assert answers[0]["choices"][0]["text"] == answers[1]["choices"][0]["text"]


def test_a_quantised_base_takes_a_lora_on_its_tied_head(base, tmp_path):
    model, release = adapter(base, tmp_path, size=0.1, target_modules=["lm_head", "v_proj"])
    file = models.save_gguf(base, tmp_path / "tiny-Q8_0.gguf", quantised=True)
    with opened(f"llama.cpp={file}", tmp_path) as engine:
        loaded = live(engine, release)
        gap = distance(engine, loaded, model)
        with model.disable_adapter():
            assert gap < distance(engine, loaded, model) / 5


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
def test_logprobs_equal_pefts_on_smollm2(kind, tmp_path):
    files = ["*.json", "model.safetensors"]
    base = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files))
    with contextlib.ExitStack() as stack:
        if kind == "vllm":
            where = stack.enter_context(RealVllm(base, tmp_path / "log")).url
        else:
            where = models.save_gguf(base, tmp_path / "SmolLM2-135M-F32.gguf")
        engine = stack.enter_context(opened(f"{kind}={where}", tmp_path))
        for seed, style in enumerate(models.STYLES, 1):
            model, release = adapter(base, tmp_path, seed, 0.02, **models.STYLES[style])
            assert_equals_peft(engine, live(engine, release), model, f"SmolLM2-135M, {style}")
