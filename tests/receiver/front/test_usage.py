"""Reading token counts from answers, in the shapes that engines give them."""

import json

import pytest

from epaup.transport.inference.request import ModelRequest
from epaup_rx.front.traffic import ask_for_usage, tokens_in, without_usage_event

DETAILS = {"prompt_tokens_details": {"cached_tokens": 2}}


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [
        (
            {"usage": {**DETAILS, "prompt_tokens": 5, "completion_tokens": 3}},
            {"prompt": 5, "completion": 3},
        ),
        (
            {"response": {"usage": {"input_tokens": 5, "output_tokens": 3}}},
            {"prompt": 5, "completion": 3},
        ),
        ({"usage": {"cache_read_input_tokens": 9, "output_tokens": 3}}, {"completion": 3}),
        ({"text": '"usage": {"prompt_tokens": 99}', "top": {"usage": -1.5}, "usage": None}, {}),
    ],
)
def test_tokens_are_read_from_usage_and_never_from_text(answer, tokens):
    assert tokens_in(json.dumps(answer).encode()) == tokens


def test_a_client_that_did_not_ask_for_usage_does_not_get_its_event():
    plain = ModelRequest.of("/v1/completions", {"stream": True})
    asked = ask_for_usage(plain)
    assert asked.get("stream_options") == {"include_usage": True}
    assert ask_for_usage(asked) is asked

    token = b'data: {"choices":[{"text":"a"}],"usage":null}\n\n'
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":5}}\n\n'
    assert without_usage_event(token + usage + b"data: [DONE]\n\n") == token + b"data: [DONE]\n\n"
