"""The front before a real receiver and an external engine: routes, versions, keys and metrics."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from epaup.errors import RefusedError
from epaup.limits import LIMITS
from epaup.transport.http import serve_monitoring
from epaup.transport.inference.access import Access, Caller
from epaup.transport.inference.request import ModelRequest
from epaup.transport.inference.routes import FORM_ROUTES, INFERENCE_ROUTES
from epaup_rx.front.tenants import confine
from epaup_tx import Publisher
from tests.fleet import Fleet
from tests.samplers import Sampler, http_client, save_adapter, save_base

OPERATOR, ALICE, BOB = "operator-key", "alice-0123456789abcdef", "bob-0123456789abcdefgh"
KEYS = f"{ALICE} alice-*\n{BOB} bob\n"
JSON_ROUTES = [path for path in INFERENCE_ROUTES if path not in FORM_ROUTES]

# From the source of vLLM, SGLang and llama.cpp, and some ways to spell one as an inference route.
ADMINISTRATIVE_ROUTES = """
    /v1/load_lora_adapter /v1/unload_lora_adapter /load_lora_adapter /unload_lora_adapter /adapters
    /lora-adapters /update_weights /update_weights_from_disk /init_weight_transfer_engine /pause
    /resume /sleep /wake_up /collective_rpc /reset_prefix_cache /flush_cache /server_info /props
    /abort_requests /inference/v1/abort_requests /start_profile /scale_elastic_ep /invocations
    /v1/responses/resp_1 /v1/responses/resp_1/cancel /v1/completions/%2e%2e/load_lora_adapter
    /v1/completions/ /v1/completions%3f/../load_lora_adapter
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    folder = tmp_path_factory.mktemp("platform")
    base = save_base(folder / "base")
    keys = folder / "keys"
    keys.write_text(KEYS)
    with (
        Fleet(folder) as fleet,
        Sampler(
            fleet.home, base, folder / "store", Access(OPERATOR, keys), 60, keep_versions=3
        ) as sampler,
        Publisher(fleet.home) as publisher,
        http_client(sampler.address, OPERATOR) as operator,
        http_client(sampler.address, ALICE) as alice,
    ):

        def publish(name, seed, rank=8, **options):
            adapter = save_adapter(base, folder / f"{name}-{seed}", seed, rank)
            return publisher.publish(adapter, name, wait=True, **options)

        publish("alice-chat", 1, labels={"step": "7"})
        publish("bob", 2)
        yield SimpleNamespace(**locals(), engine=sampler.engine)


def complete(client, model, **fields):
    return client.post("/v1/completions", json={"model": model, "prompt": "hi", **fields})


def posted_to(engine, since):
    return [path for path, body in engine.calls[since:] if body is not None]


def series(page, metric, **labels):
    samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
    found = [s for s in samples if s.name == metric and labels.items() <= s.labels.items()]
    return sum(sample.value for sample in found) if found else None


@pytest.mark.parametrize("path", JSON_ROUTES)
def test_every_inference_route_reaches_the_adapter_for_its_owner_alone(platform, path):
    since = len(platform.engine.calls)
    assert platform.alice.post(path, json={"model": "bob"}).status_code == 403

    response = platform.alice.post(
        path, json={"model": "alice-chat"}, headers={"X-Request-Id": "r1"}
    )

    assert response.json()["model"] == response.headers["x-epaup-version"] == "alice-chat@1"
    assert response.json()["adapter"].startswith("alice-chat@1-")
    assert response.headers["x-request-id"] == "r1"
    assert posted_to(platform.engine, since) == [path]


def test_no_administrative_route_is_passed_on_even_for_the_operator(platform):
    since = len(platform.engine.calls)
    body = {"model": "bob", "lora_name": "bob", "lora_path": ""}
    for path in ADMINISTRATIVE_ROUTES:
        assert platform.operator.post(path, json=body).status_code == 404, path
        assert platform.operator.get(path).status_code == 404, path
    assert not posted_to(platform.engine, since)


def test_an_answers_own_objects_keep_their_model_field(platform):
    body = {"model": "bob", "metadata": {"model": "a car"}}
    answer = platform.operator.post("/v1/responses", json=body).json()
    assert (answer["model"], answer["echo"]) == ("bob@1", {"model": "a car"})


def test_the_base_answers_by_its_own_name_and_only_then(platform):
    base = str(platform.base)
    answer = complete(platform.operator, base)

    assert (answer.json()["model"], answer.json()["adapter"]) == (base, None)
    assert "x-epaup-version" not in answer.headers
    assert platform.operator.get("/v1/models").json()["data"][-1]["id"] == base
    statuses = [complete(platform.operator, model).status_code for model in ("", None, "base")]
    assert statuses == [404, 400, 404]
    assert complete(platform.alice, base).status_code == 403


def test_a_tenant_cannot_reach_another_by_any_spelling(platform):
    alice = platform.alice
    engine_name = complete(platform.operator, "bob").json()["adapter"]
    since = len(platform.engine.calls)
    for model in ("bob", "bob@1", "nobody", engine_name):
        assert complete(alice, model).status_code == 403
        assert alice.get(f"/v1/models/{model}").status_code == 403
    for model in (f"alice-chat:{engine_name}", f"alice-chat@1/../{engine_name}"):
        assert complete(alice, model).status_code == 404
    assert complete(alice, "alice-chat", lora_path=engine_name).status_code == 400
    assert complete(alice, "alice-chat", lora=[{"id": 1, "scale": 1}]).status_code == 400
    assert not posted_to(platform.engine, since)

    twice = b'{"model": "%b", "mod\\u0065l": "alice-chat"}' % engine_name.encode()
    assert alice.post("/v1/completions", content=twice).json()["adapter"].startswith("alice-chat@")


def test_a_tenant_sees_only_its_own_names_and_metrics(platform):
    complete(platform.operator, "bob")
    complete(platform.alice, "alice-chat")

    (card,) = platform.alice.get("/v1/models").json()["data"]
    page = platform.alice.get("/metrics").text

    assert (card["id"], card["labels"]) == ("alice-chat", {"step": "7"})
    assert series(page, "epaup_rx_requests_total", name="alice-chat", outcome="ok")
    assert all('name="alice-chat"' in line for line in page.splitlines() if line[0] != "#")
    assert 'name="bob"' in platform.operator.get("/metrics").text


def test_a_change_of_the_keys_file_holds_from_the_next_request(platform):
    try:
        platform.keys.write_text(f"{ALICE} bob\n")
        assert complete(platform.alice, "bob").status_code == 200
        assert complete(platform.alice, "alice-chat").status_code == 403
        with http_client(platform.sampler.address, BOB) as bob:
            assert complete(bob, "bob").status_code == 401
    finally:
        platform.keys.write_text(KEYS)


def test_a_version_is_waited_for_then_kept_in_a_window_then_gone(platform):
    operator = platform.operator
    with ThreadPoolExecutor() as pool:
        early = pool.submit(complete, operator, "policy@2")
        platform.publish("policy", 1)
        assert not early.done()
        platform.publish("policy", 2)
        assert early.result().json()["model"] == "policy@2"
    for seed in (3, 4):
        platform.publish("policy", seed)
    with pytest.raises(RefusedError):
        platform.publish("policy", 5, rank=32)

    statuses = [complete(operator, f"policy@{version}").status_code for version in range(1, 6)]

    assert statuses == [410, 200, 200, 200, 410]


def test_a_version_that_does_not_come_in_time_can_be_asked_for_again(platform, tmp_path):
    with (
        Sampler(
            platform.fleet.home, platform.base, tmp_path, version_wait=0.01, follow="bob"
        ) as hasty,
        http_client(hasty.address) as client,
    ):
        response = complete(client, "bob@2")
    assert (response.status_code, response.headers["retry-after"]) == (404, "1")


def test_metrics_tell_a_canary_from_the_stable_on_a_port_of_their_own(platform):
    operator, front = platform.operator, platform.sampler.front
    platform.publish("judged", 1)
    complete(operator, "judged")
    platform.publish("judged", 2, canary="100%")
    complete(operator, "judged")
    complete(operator, "judged", stream=True, stream_options={"include_usage": True})
    complete(operator, "judged", prompt="fail")
    complete(operator, "judged", max_tokens=0)
    for number in range(3):
        complete(operator, f"made-up-{number}")

    with (
        serve_monitoring("127.0.0.1:0", front.metrics, front.is_ready) as at,
        http_client(at) as open_,
    ):
        page = open_.get("/metrics").text
        assert complete(open_, "judged").status_code == 404

    def count(metric, track, **labels):
        return series(page, f"epaup_rx_{metric}", name="judged", track=track, **labels)

    outcomes = ("ok", "error", "rejected")
    assert [count("requests_total", "stable", outcome=each) for each in outcomes] == [1, 0, 0]
    assert [count("requests_total", "canary", outcome=each) for each in outcomes] == [2, 1, 1]
    assert count("tokens_total", "canary", kind="prompt") == 10
    assert count("tokens_total", "canary", kind="completion") == 6
    assert count("request_seconds_count", "canary") == 2
    assert count("first_token_seconds_count", "canary") == 1
    assert "made-up" not in page

    platform.publisher.retire("judged", wait=True)
    assert series(front.metrics().decode(), "epaup_rx_requests_total", name="judged") is None


def test_a_tenant_is_not_blamed_when_the_engine_refuses_the_receivers_key(platform):
    platform.engine.faults["/v1/messages"] = (401, {"error": "Unauthorized"})
    response = platform.alice.post("/v1/messages", json={"model": "alice-chat"})
    assert response.status_code == 503 and "EPAUP_ENGINE_API_KEY" in response.text


def passed_on(platform, key, path, **fields):
    """What the engine gets, from one of two tenants who share a name."""
    platform.keys.write_text(f"{ALICE} bob\n{BOB} bob\n")
    try:
        with http_client(platform.sampler.address, key) as client:
            assert client.post(path, json={"model": "bob", **fields}).status_code == 200
    finally:
        platform.keys.write_text(KEYS)
    return next(body for called, body in reversed(platform.engine.calls) if called == path)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/responses/render"])
def test_no_response_is_stored_or_taken_up(platform, path):
    assert passed_on(platform, ALICE, path)["store"] is False
    assert passed_on(platform, OPERATOR, path, store=True)["store"] is False
    since = len(platform.engine.calls)
    for key in ("previous_response_id", "conversation"):
        response = platform.alice.post(path, json={"model": "alice-chat", key: "resp_1"})
        assert response.status_code == 400 and key in response.text
    assert path not in posted_to(platform.engine, since)


def test_what_an_engine_caches_by_a_clients_id_is_kept_apart_by_key(platform):
    call = {"type": "tool_use", "input": {"uuid": "of a car", "content": [{"uuid": "its seat"}]}}
    fields = {
        "messages": [{"role": "user", "content": [{"image_url": None, "uuid": "scan"}, call]}],
        "features": {"mm_hashes": {"image": ["abc"]}, "kwargs_data": None},
        "session_id": "1",
        "cache_salt": "salt",
    }

    def ids(key):
        body = passed_on(platform, key, "/v1/messages", **fields)
        image, same_call = body["messages"][0]["content"]
        assert same_call == call and "kwargs_data" in body["features"]
        (digest,) = body["features"]["mm_hashes"]["image"]
        return {image["uuid"], digest, body["session_id"], body["cache_salt"]}

    assert ids(OPERATOR) == {"scan", "abc", "1", "salt"}
    assert ids(ALICE) == ids(ALICE) and len(ids(ALICE) | ids(BOB) | ids(OPERATOR)) == 12
    salts = {passed_on(platform, key, "/v1/messages")["cache_salt"] for key in (ALICE, BOB)}
    assert len(salts) == 2


def test_a_sessions_id_is_the_keys_own_wherever_vllm_looks_for_it():
    fields = {"session_id": "1", "vllm_xargs": {"session_id": "1", "other": 2}}
    request = ModelRequest("/v1/completions", fields, {"x-session-id": "1"})

    def ids(tenant):
        sent = confine(request, Caller(("a",), tenant))
        extras = sent.get("vllm_xargs")
        assert extras["other"] == 2
        return {sent.get("session_id"), sent.headers["x-session-id"], extras["session_id"]}

    assert len(ids(b"alice")) == 1 and len(ids(b"alice") | ids(b"bob") | {"1"}) == 3


def test_text_is_not_decoded_in_the_search_for_a_uuid_but_an_escaped_key_is_found():
    caller = Caller(("a",), b"alice")
    # Past the limit on what may be decoded.
    text = json.dumps('café "uuid" ' + "," * (LIMITS.request_items + 1)).encode()
    image = b'[{"content": [{"uu\\u0069d": "scan"}]}]'
    fields = {"prompt": msgspec.Raw(text), "messages": msgspec.Raw(image)}
    sent = confine(ModelRequest("/v1/completions", fields), caller)
    assert sent.encoded("prompt") == text
    assert sent.get("messages")[0]["content"][0]["uuid"] != "scan"


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"remote_block_ids": [1]}},
        {"vllm_xargs": {"ec_transfer_params": "x"}},
        {"sampling_params": {"extra_args": {"kv_transfer_params": {"remote_block_ids": [1]}}}},
        {"session_params": {"id": "1"}},
        {"bootstrap_room": 0},
        {"rid": ""},
    ],
)
def test_only_an_operator_may_take_up_another_requests_state(platform, fields):
    assert complete(platform.alice, "alice-chat", **fields).status_code == 403
    assert complete(platform.operator, "alice-chat", **fields).status_code == 200
