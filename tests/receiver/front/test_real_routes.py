"""The official `openai` client, through the front, on every route that real vLLM serves."""

import contextlib
from types import SimpleNamespace

import openai
import pytest

from epaup.transport.inference.routes import INFERENCE_ROUTES
from epaup_tx import Publisher
from tests.fleet import Fleet, eventually
from tests.receiver.engines import models
from tests.receiver.engines.real import KEY, RealVllm, needs_engines
from tests.receiver.front.scripted import openai_client
from tests.receiver.front.test_tenants import ALICE, OPERATOR, series
from tests.samplers import http_client

pytestmark = [
    needs_engines,
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 4}
RANKING = {"query": "ab", "documents": ["cd", "ef"]}
SCORING = {"text_1": "ab", "text_2": "cd"}


@contextlib.contextmanager
def front_of_vllm(folder, *flags):
    """Two tenants, on a vLLM that has its administrative routes open."""
    base = models.save_model(folder / "tiny")
    (folder / "keys").write_text(f"{ALICE} alice\n")
    with (
        pytest.MonkeyPatch.context() as patch,
        Fleet(folder) as fleet,
        Publisher(fleet.home) as publisher,
    ):
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        with RealVllm(base, folder / "vllm.log", *flags) as vllm:
            options = ("--engine", f"vllm={vllm.url}", "--api-keys", folder / "keys")
            keys = {"EPAUP_API_KEY": OPERATOR, "EPAUP_ENGINE_API_KEY": KEY}
            daemon = fleet.spawn("epaup-rx", "serve", "--listen", "127.0.0.1:0", *options, env=keys)
            address = daemon.wait_for(r"answering on http://(\S+)")[1]
            daemon.wait_for("connected to")
            for seed, name in enumerate(["alice", "bob"], 1):
                adapter = models.adapter(base, folder, seed)[1].path
                publisher.publish(adapter, name, wait=True, timeout=120)
            with http_client(address, OPERATOR) as http:
                eventually(lambda: http.get("/readyz").is_success)
                yield SimpleNamespace(
                    base=str(base),
                    vllm=vllm,
                    http=http,
                    alice=openai_client(f"http://{address}", ALICE),
                    operator=openai_client(f"http://{address}", OPERATOR),
                )


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with front_of_vllm(tmp_path_factory.mktemp("generating"), "--enable-scale-out") as running:
        yield running


def post(client, path, **body):
    """As the client's own documents say to call a route that it has no method for."""
    return client.post(str(client.base_url.join(path)), body=body, cast_to=object)


def test_completions_and_chat(front):
    alice = front.alice
    headers = {"X-Request-Id": "mine"}
    whole = alice.completions.create(model="alice", prompt="Hello", extra_headers=headers, **GREEDY)
    pieces = list(alice.completions.create(model="alice", prompt="Hello", stream=True, **GREEDY))
    chat = alice.chat.completions.create(model="alice@1", messages=MESSAGES, **GREEDY)
    turns = list(
        alice.chat.completions.create(model="alice", messages=MESSAGES, stream=True, **GREEDY)
    )
    base = front.operator.completions.create(model=front.base, prompt="Hello", **GREEDY)

    text = whole.choices[0].text
    assert {each.model for each in [whole, chat, *pieces, *turns]} == {"alice@1"}
    assert "".join(piece.choices[0].text for piece in pieces) == text != base.choices[0].text
    assert "".join(turn.choices[0].delta.content for turn in turns) == text
    assert chat.choices[0].message.content == text
    assert "mine" in whole.id and base.model == front.base
    page = front.http.get("/metrics").text
    assert series(page, "epaup_rx_tokens_total", name="alice", kind="completion") == 16
    assert series(page, "epaup_rx_tokens_total", name="alice", kind="prompt") == 20


def test_responses_and_messages(front):
    alice = front.alice
    text = alice.completions.create(model="alice", prompt="Hello", **GREEDY).choices[0].text
    asked = {"model": "alice", "input": "Hello", "temperature": 0, "max_output_tokens": 4}

    response = alice.responses.create(**asked)
    events = list(alice.responses.create(**asked, stream=True))
    message = post(alice, "/v1/messages", model="alice", messages=MESSAGES, **GREEDY)
    counted = post(alice, "/v1/messages/count_tokens", model="alice", messages=MESSAGES)

    assert (response.model, response.output_text) == ("alice@1", text)
    assert (events[-1].response.model, events[-1].response.output_text) == ("alice@1", text)
    assert (message["model"], message["content"][0]["text"]) == ("alice@1", text)
    assert counted["input_tokens"] == 5


def test_routes_in_tokens(front):
    alice = front.alice
    text = alice.completions.create(model="alice", prompt="Hello", **GREEDY).choices[0].text

    tokens = post(alice, "/tokenize", model="alice", prompt="Hello")["tokens"]
    made = post(
        alice, "/inference/v1/generate", model="alice", token_ids=tokens, sampling_params=GREEDY
    )
    back = post(alice, "/detokenize", model="alice", tokens=made["choices"][0]["token_ids"])
    batch = post(
        alice, "/v1/chat/completions/batch", model="alice", messages=[MESSAGES] * 2, **GREEDY
    )
    rendered = post(alice, "/v1/chat/completions/render", model="alice", messages=MESSAGES)
    scoring = {"query": "He", "items": ["llo"], "label_token_ids": [5, 7]}
    scores = [
        post(front.operator, "/generative_scoring", model=name, **scoring)
        for name in ("alice", "bob")
    ]

    assert back["prompt"] == text and rendered["token_ids"] == tokens
    assert [choice["message"]["content"] for choice in batch["choices"]] == [text, text]
    assert scores[0]["data"] != scores[1]["data"]


def test_each_of_vllms_routes_is_for_its_tenant_alone_or_is_refused(front):
    paths = set(front.vllm.client.get("/openapi.json").json()["paths"])
    others = paths - set(INFERENCE_ROUTES) - {"/v1/models", "/metrics"}
    assert {"/v1/load_lora_adapter", "/collective_rpc", "/sleep", "/server_info"} <= others
    for path in others:
        assert front.http.post(path, json={"model": "alice"}).status_code == 404, path
        assert front.http.get(path).status_code == 404, path
    for path in paths & set(INFERENCE_ROUTES):
        with pytest.raises(openai.PermissionDeniedError):
            post(front.alice, path, model="bob")
        # The engine itself gets it, and finds the rest of the request missing.
        response = front.http.post(path, json={"model": "alice"})
        assert (response.status_code, response.headers["x-epaup-version"]) == (400, "alice@1"), path
    assert [model.id for model in front.alice.models.list()] == ["alice"]
    print("refused:", *sorted(others), "\npassed on:", *sorted(paths & set(INFERENCE_ROUTES)))


def test_the_base_card_tells_what_the_engine_told(front):
    card = front.operator.models.retrieve(front.base)
    assert (card.max_model_len, card.max_lora_rank, card.max_loras) == (1024, 16, 2)
    assert card.dtype == "float32"


def test_embeddings_and_ranking(tmp_path):
    with front_of_vllm(tmp_path, "--runner", "pooling", "--convert", "embed") as pooling:
        ours = pooling.alice.embeddings.create(model="alice", input="Hello")
        theirs = [
            pooling.operator.embeddings.create(model=name, input="Hello")
            for name in ("bob", pooling.base)
        ]
        ranked = post(pooling.alice, "/v1/rerank", model="alice", **RANKING)
        scored = post(pooling.alice, "/v1/score", model="alice", **SCORING)
        with pytest.raises(openai.PermissionDeniedError):
            pooling.alice.embeddings.create(model="bob", input="Hello")

    assert ours.model == ranked["model"] == scored["model"] == "alice@1"
    assert len({tuple(each.data[0].embedding) for each in [ours, *theirs]}) == 3
    assert len(ranked["results"]) == 2
