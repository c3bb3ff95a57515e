"""Real SGLang against stock PEFT, beyond test_real.py. `make test-engines` runs these."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from epaup.errors import RefusedError
from tests.fleet import eventually
from tests.receiver.engines import models
from tests.receiver.engines.calls import ask, live, relay
from tests.receiver.engines.models import adapter
from tests.receiver.engines.real import needs_engines
from tests.receiver.engines.real_sglang import RealSglang
from tests.receiver.engines.test_real import (
    CASES,
    CHAT,
    PROMPT,
    TEMPLATE,
    TOLERANCE,
    assert_equals_peft,
    distance,
    opened,
)

pytestmark = [needs_engines, pytest.mark.timeout(1800)]

# SGLang stacks these, and finds some of them only through the others.
FORMS = CASES | {name: {"target_modules": [name]} for name in models.SEVEN}
OTHER_ROPE = ("--json-model-override-args", '{"rope_parameters": {"rope_theta": 123.0}}')
TRUSTING = ("--trust-request-chat-template",)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("base") / "tiny")


@pytest.fixture(scope="module")
def server(base, tmp_path_factory):
    with RealSglang(base, tmp_path_factory.mktemp("sglang") / "log") as server:
        yield server


@pytest.fixture
def engine(request, server, tmp_path):
    server.run_with(*getattr(request, "param", ()))
    with opened(f"sglang={server.url}", tmp_path) as engine:
        yield engine


@pytest.mark.parametrize("form", FORMS)
def test_logprobs_equal_pefts(engine, base, tmp_path, form):
    model, release = adapter(base, tmp_path, **FORMS[form])
    assert_equals_peft(engine, live(engine, release), model, form)


def test_versions_of_several_ranks_share_batches_and_slots_but_no_cache(engine, base, tmp_path):
    made = [adapter(base, tmp_path, seed, r=rank) for seed, rank in enumerate((16, 2, 8, 5), 1)]
    running = [(live(engine, release), model) for model, release in made]
    with ThreadPoolExecutor(4) as pool:
        gaps = pool.map(lambda each: distance(engine, *each), running * 3)
    assert max(gaps) < TOLERANCE


def test_scores_are_the_adapters(engine, base, tmp_path):
    model, release = adapter(base, tmp_path)
    request = {"query": PROMPT[:-1], "items": [PROMPT[-1:]], "label_token_ids": [3, 4, 5]}
    (scores,) = relay(engine, live(engine, release), "/v1/score", **request)["scores"]
    expected = models.logprobs(model, PROMPT)[-1, 3:6].exp().tolist()
    assert scores == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("engine", [OTHER_ROPE], indirect=True, ids=["overridden"])
def test_a_base_whose_config_was_overridden_is_refused(engine, base, tmp_path):
    with pytest.raises(RefusedError, match="rope"):
        engine.load(adapter(base, tmp_path)[1])


def test_too_high_a_rank_is_a_refusal(engine, base, tmp_path):
    with pytest.raises(RefusedError, match="--max-lora-rank"):
        engine.load(adapter(base, tmp_path, r=32)[1])


def test_a_direct_stream_outlives_unloading_and_eviction(engine, server, base, tmp_path):
    first, *later = (adapter(base, tmp_path, seed)[1] for seed in (1, 2, 3, 4))
    loaded = live(engine, first)
    request = {"prompt": PROMPT, "max_tokens": 500, "stream": True, "ignore_eos": True}
    with server.client.stream(
        "POST", "/v1/completions", json={**request, "model": loaded.engine_name}
    ) as response:
        lines = response.iter_lines()
        next(lines)
        engine.unload(loaded)
        engine.lost([])
        others = [live(engine, release) for release in later]
        *_, last, done = filter(None, lines)
    assert '"finish_reason":"length"' in last and done == "data: [DONE]"
    folder = tmp_path / "store" / "engine" / loaded.name
    eventually(lambda: not engine.lost(others) and not folder.exists())
    assert loaded.name not in server.adapters()


def test_a_client_cannot_pick_another_adapter(engine, base, tmp_path):
    first, second = (live(engine, adapter(base, tmp_path, seed)[1]) for seed in (1, 2))
    request = {"prompt": PROMPT, "max_tokens": 16, "temperature": 0}

    def text(loaded, **more):
        return ask(engine, loaded, **request, **more)[1]["choices"][0]["text"]

    assert text(second, lora_path=first.name) == text(second) != text(first)


def test_a_chat_never_runs_past_the_adapters_end_token(engine, base, tmp_path):
    release = adapter(base, tmp_path)[1]
    whole = ask(engine, live(engine, release), "chat/completions", **CHAT)[1]
    text = whole["choices"][0]["message"]["content"]
    ends = {"eos_token_id": models.LETTERS.index(text[-1])}
    (release.path / "generation_config.json").write_text(json.dumps(ends))
    loaded = live(engine, dataclasses.replace(release, version=2))
    longer = CHAT | {"max_tokens": 16}
    (choice,) = ask(engine, loaded, "chat/completions", **longer)[1]["choices"]
    assert choice["finish_reason"] == "stop"
    assert choice["message"]["content"] == text[: text.index(text[-1])]


@pytest.mark.parametrize("engine", [TRUSTING], indirect=True, ids=["trusting"])
def test_chats_and_their_tokens_use_the_adapters_template(engine, base, tmp_path):
    release = adapter(base, tmp_path, target_modules=["o_proj"])[1]
    (release.path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    loaded = live(engine, release)
    tokens = len("[user]hello") + 1
    assert relay(engine, loaded, "/v1/chat/completions", **CHAT)["usage"]["prompt_tokens"] == tokens
    assert relay(engine, loaded, "/tokenize", messages=CHAT["messages"])["count"] == tokens


def test_logprobs_equal_pefts_on_smollm2(tmp_path):
    files = ["*.json", "model.safetensors"]
    base = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files))
    with (
        RealSglang(base, tmp_path / "log") as server,
        opened(f"sglang={server.url}", tmp_path) as engine,
    ):
        for seed, style in enumerate(models.STYLES, 1):
            model, release = adapter(base, tmp_path, seed, 0.02, **models.STYLES[style])
            assert_equals_peft(engine, live(engine, release), model, f"SmolLM2-135M, {style}")
