"""The front over real sockets, before a scripted stand-in for the receiver and its engine."""

import contextlib
import gzip
import json
import threading
from types import SimpleNamespace

import httpx
import openai
import pytest

from epaup.errors import InputError, UnavailableError
from epaup.limits import Limits
from epaup.transport.inference import request
from epaup.transport.inference.access import Access
from epaup_rx.front.app import Front, serve_front
from tests.fleet import eventually
from tests.receiver.front.scripted import ScriptedReceiver, openai_client, post_raw

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BODY = {"model": "support", "prompt": "hello"}


@pytest.fixture
def receiver():
    return ScriptedReceiver()


@pytest.fixture
def address(receiver):
    with serve_front(receiver, "127.0.0.1:0", None) as address:
        yield address


@pytest.fixture
def http(address):
    with httpx.Client(base_url=f"http://{address}", trust_env=False, verify=False) as client:
        yield client


@pytest.fixture
def client(http):
    return openai_client(http.base_url, "none")


def wait_for(receiver, event):
    eventually(lambda: event in receiver.events)


@pytest.mark.parametrize("model", ["support", "support@3"])
def test_the_openai_client_learns_which_version_answered(client, model):
    raw = client.completions.with_raw_response.create(model=model, prompt="hello")
    chat = client.chat.completions.create(model=model, messages=[])

    assert raw.parse().model == raw.headers["x-epaup-version"] == "support@3"
    assert raw.headers["x-epaup-digest"] == "ab" * 32
    assert (raw.parse().id, chat.id) == ("completions", "chat/completions")
    assert [(entry.id, entry.version) for entry in client.models.list()] == [("support", 3)]
    assert client.models.retrieve(model).digest == "ab" * 32


@pytest.mark.parametrize("model", ["other", "support@2", "org/Base-Model", "support@x", "", "../a"])
def test_an_unknown_model_is_404_and_never_reaches_the_engine(client, receiver, model):
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model=model, prompt="hello")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("support@2")
    assert not receiver.events


def test_other_weights_than_the_digest_asks_for_never_reach_the_engine(http, receiver):
    def post(digest):
        return http.post("/v1/completions", json=BODY, headers={"X-Epaup-Digest": digest})

    assert post("cd" * 32).status_code == 410 and receiver.events == ["leased", "released"]
    assert post("ab" * 32).status_code == 200


def test_a_receiver_that_is_starting_asks_for_a_retry(http, receiver):
    receiver.ready = False
    assert http.post("/v1/completions", json=BODY | {"model": "other"}).status_code == 503
    assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]


@pytest.mark.parametrize("receiver", [ScriptedReceiver(has_engine=False)])
def test_health_and_metrics_need_no_engine(http, receiver):
    assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/x")] == [200, 200, 404]
    assert http.get("/metrics").content.startswith(b"epaup_up 1\n")
    assert "--model" in http.post("/v1/completions", json=BODY).json()["error"]["message"]


def test_a_stream_flows_at_once_and_holds_its_lease_to_the_end(client, receiver):
    stream = client.completions.create(model="support", prompt="pause", stream=True)
    assert next(stream).model == "support@3" and receiver.events == ["leased"]

    receiver.go_on.set()
    assert not list(stream)
    wait_for(receiver, "released")
    assert receiver.events == ["leased", "stopped", "released"]


@pytest.mark.parametrize("prompt", ["think", "pause"])
def test_a_dropped_client_stops_the_work_and_then_frees_its_lease(address, receiver, prompt):
    with post_raw(address, BODY | {"prompt": prompt, "stream": True}) as connection:
        wait_for(receiver, "leased")
        assert prompt == "think" or connection.recv(12) == b"HTTP/1.1 200"
    wait_for(receiver, "released")
    assert receiver.events[1:-1] == ["stopped"] * (prompt == "pause")


def test_a_client_that_stops_reading_loses_its_lease(address, receiver, monkeypatch):
    monkeypatch.setattr("epaup.transport.http._STALL_SECONDS", 0.2)
    with post_raw(address, BODY | {"prompt": "flood", "stream": True}):
        wait_for(receiver, "released")
    assert receiver.events == ["leased", "stopped", "released"]


def test_stopping_turns_unready_and_lets_streams_finish(receiver):
    with contextlib.ExitStack() as serving:
        url = "http://" + serving.enter_context(
            Front(receiver, Access()).api.serving("127.0.0.1:0", 600)
        )
        stream = openai_client(url, "none").completions.create(
            model="support", prompt="pause", stream=True
        )
        stopping = threading.Thread(target=serving.pop_all().close)
        stopping.start()
    with httpx.Client(base_url=url, trust_env=False, verify=False) as http:
        eventually(lambda: http.get("/readyz").status_code == 503)
        assert http.get("/healthz").status_code == 200
        assert http.post("/v1/completions", json=BODY).status_code == 503
    receiver.go_on.set()
    assert [chunk.model for chunk in stream] == ["support@3"]
    stopping.join()


def test_stopping_ends_what_outlasts_the_grace_with_an_error(receiver, caplog):
    with Front(receiver, Access()).api.serving("127.0.0.1:0", 0.05) as address:
        client = openai_client(f"http://{address}", "none")
        stream = client.completions.create(model="support", prompt="pause", stream=True)
        thinking = post_raw(address, BODY | {"prompt": "think"})
        eventually(lambda: receiver.events.count("leased") == 2)

    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(stream)
    with thinking:
        assert thinking.recv(12) == b"HTTP/1.1 503"
    assert receiver.events.count("released") == 2
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(("prompt", "status"), [("down", 503), ("late", 503), ("bug", 500)])
def test_an_engines_failure_has_a_status_and_frees_the_lease(http, receiver, prompt, status):
    response = http.post("/v1/completions", json=BODY | {"prompt": prompt})
    assert (response.status_code, response.json()["error"]["type"]) == (status, "server_error")
    assert "secret" not in response.text and receiver.events[-1] == "released"


def test_an_answer_that_is_cut_never_looks_whole(client):
    with pytest.raises(openai.APIError, match="the engine went away"):
        list(client.completions.create(model="support", prompt="cut", stream=True))
    with pytest.raises(openai.InternalServerError, match="the engine went away"):
        client.completions.create(model="support", prompt="cut")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model": 3}', b"{}"]
)
def test_a_body_that_is_no_request_is_400(http, body):
    response = http.post("/v1/completions", content=body)
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_a_compressed_body_is_not_expanded(http):
    body = gzip.compress(json.dumps(BODY).encode())
    response = http.post("/v1/completions", content=body, headers={"Content-Encoding": "gzip"})
    assert response.status_code == 400


def test_a_body_past_the_limit_is_refused_before_it_has_all_come(address, http, monkeypatch):
    with post_raw(address, BODY, length=1 << 40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    monkeypatch.setattr(request, "LIMITS", Limits(request_bytes=1000))
    assert http.post("/v1/completions", content=iter([b" " * 600] * 2)).status_code == 413


@pytest.mark.parametrize("item", [b"{}", b"[]", b'"ab"', b"1e1"])
def test_millions_of_small_items_are_refused_without_being_built(receiver, item):
    body = b'{"model": "support", "prompt": [%b0]}' % ((item + b",") * 1_100_000)
    with pytest.MonkeyPatch.context() as patch, serve_front(receiver, "127.0.0.1:0", None) as at:
        patch.setattr(request, "json", SimpleNamespace(loads=loads_only_small))
        response = httpx.post(
            f"http://{at}/v1/completions", content=body, trust_env=False, verify=False, timeout=60
        )
    assert response.status_code == 413 and "items" in response.text


def loads_only_small(data):
    assert len(data) < 1000
    return json.loads(data)


def test_the_built_in_engine_keeps_its_two_routes(http, receiver):
    response = http.post("/v1/embeddings", json=BODY)
    assert response.status_code == 404 and "/v1/chat/completions" in response.text
    assert not receiver.events


def test_a_body_that_never_comes_is_given_up(address, monkeypatch):
    monkeypatch.setattr(request, "_ARRIVAL_SECONDS", 0.05)
    with post_raw(address, BODY, length=1000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "0.0.0.0:8000"}, 200),
        ({"Host": "0.0.0.0:8000", "Origin": "https://page.example"}, 403),
    ],
)
def test_with_no_key_a_web_page_is_not_answered(http, receiver, headers, status):
    assert http.post("/v1/completions", json=BODY, headers=headers).status_code == status
    assert http.get("/v1/models", headers=headers).status_code == status
    assert bool(receiver.events) == (status == 200)


def test_a_key_guards_all_but_health(receiver):
    with serve_front(receiver, "127.0.0.1:0", "sesame\n") as address:
        url, paths = f"http://{address}", ["/healthz", "/readyz", "/metrics", "/v1/models"]
        with httpx.Client(base_url=url, trust_env=False, verify=False) as http:
            assert [http.get(path).status_code for path in paths] == [200, 200, 401, 401]
            for wrong in [b"Bearer", b"sesame", b"Basic sesame", b"Bearer s\xe9same"]:
                assert http.get("/metrics", headers={b"Authorization": wrong}).status_code == 401
            named = {"Authorization": "bearer sesame", "Host": "adapters.example"}
            assert http.get("/metrics", headers=named).status_code == 200
        with pytest.raises(openai.AuthenticationError):
            openai_client(url, "sesam").completions.create(**BODY)
        assert not receiver.events
        assert openai_client(url, "sesame").completions.create(**BODY).model == "support@3"


@pytest.mark.parametrize("key", [None, "", " \n"])
@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_off_loopback_it_does_not_start_without_a_key(receiver, listen, key):
    with pytest.raises(InputError, match="EPAUP_API_KEY"), serve_front(receiver, listen, key):
        pass


def test_an_address_that_cannot_be_had_is_named(receiver, address):
    with pytest.raises(UnavailableError, match=address), serve_front(receiver, address, None):
        pass
    with pytest.raises(InputError, match="HOST:PORT"), serve_front(receiver, "8000", None):
        pass


def test_the_base_does_not_answer_for_an_adapter_of_its_name_that_is_on_its_way(receiver):
    receiver.facts = lambda: SimpleNamespace(base_name="gpt2")
    body = {"model": "gpt2", "prompt": "hello"}
    with (
        serve_front(receiver, "127.0.0.1:0", None) as address,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        receiver.ready = False
        assert http.post("/v1/completions", json=body).status_code == 503
        receiver.ready = True
        assert http.post("/v1/completions", json=body).status_code == 200
