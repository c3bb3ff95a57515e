"""An adapter's own chat template and end tokens, as they reach the server."""

import json
import shutil

import pytest

from epaup.errors import InputError
from tests.receiver.engines.calls import live, relay

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def load(engine, make):
    def load(**files):
        release = make(target_modules=["q_proj", "v_proj"])
        for stem, content in files.items():
            (release.path / f"{stem}.json").write_text(json.dumps(content))
        return live(engine, release)

    return load


@pytest.fixture
def sent(engine, server):
    def sent(loaded, path, **request):
        relay(engine, loaded, path, **request)
        return server.calls[-1][1]

    return sent


def test_a_copy_of_the_bases_tokenizer_changes_no_request(engine, base, make, sent):
    release = make()
    for file in base.glob("*"):
        if not file.name.endswith(".safetensors"):
            shutil.copy(file, release.path)
    assert sent(live(engine, release), CHAT, messages=HELLO).keys() == {"model", "messages"}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_chats_are_sent_the_template_that_fits_them(server, load, sent):
    server.trusts_templates = True
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    loaded = load(tokenizer_config={"chat_template": named})
    body = sent(loaded, CHAT, messages=HELLO, chat_template_kwargs={"enable_thinking": False})
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "chat_template": "plain"}
    assert sent(loaded, CHAT, messages=HELLO, tools=[{}])["chat_template"] == "tools"
    assert sent(loaded, "/v1/completions", prompt="a").keys() == {"model", "prompt"}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_an_untrusted_template_stops_chats_and_nothing_else(load, sent):
    loaded = load(chat_template={"chat_template": "own"})
    assert "no chats" in loaded.detail
    for path, request in [(CHAT, {"messages": HELLO}), ("/v1/responses", {"input": "a"})]:
        with pytest.raises(InputError, match="--trust-request-chat-template"):
            sent(loaded, path, **request)
    assert sent(loaded, "/v1/completions", prompt="a")


def test_a_server_that_accepts_a_template_and_ignores_it_is_found_out(server, load, sent):
    complete = server.complete
    server.complete = lambda model, adapter, body: complete(model, adapter, {})
    with pytest.raises(InputError, match="does not take its chat template"):
        sent(load(chat_template={"chat_template": "own"}), CHAT, messages=HELLO)


def test_end_tokens_join_the_clients_own(load, sent):
    tokenizer = {"eos_token": "<stop>", "added_tokens_decoder": {"9": {"content": "<stop>"}}}
    loaded = load(generation_config={"eos_token_id": [127, 5]}, tokenizer_config=tokenizer)
    body = sent(loaded, CHAT, messages=HELLO, stop_token_ids=[70])
    assert body["stop_token_ids"] == [70, 5, 9]
    assert body["chat_template_kwargs"] == {"eos_token": "<stop>"}
    body = sent(loaded, "/inference/v1/generate", sampling_params={"seed": 1})
    assert body["sampling_params"] == {"seed": 1, "stop_token_ids": [5, 9]}
    assert "stop_token_ids" not in sent(loaded, "/v1/completions", ignore_eos=True)
    with pytest.raises(InputError, match="/v1/messages cannot be given"):
        sent(loaded, "/v1/messages", messages=HELLO)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tokenizer_config": {"eos_token": "<stop>"}}, "which token '<stop>' is"),
        ({"generation_config": []}, "generation_config.json must hold one JSON object"),
    ],
)
def test_files_that_leave_the_end_in_doubt_stop_chats(load, sent, files, reason):
    with pytest.raises(InputError, match=reason):
        sent(load(**files), CHAT, messages=HELLO)


@pytest.mark.parametrize(
    "own", [{"chat_template": "a"}, {"chat_template_kwargs": {"chat_template": "a"}}]
)
def test_a_client_cannot_have_its_template_run(server, load, sent, own):
    server.trusts_templates = True
    for loaded in (load(), None):
        with pytest.raises(InputError, match="cannot bring a chat template"):
            sent(loaded, CHAT, messages=HELLO, **own)
