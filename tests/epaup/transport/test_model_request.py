"""A request says the same after it has been read and encoded again, but for its model."""

import asyncio
import email
import json
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from epaup.errors import InputError
from epaup.limits import Limits
from epaup.transport.inference import request as reading
from epaup.transport.inference.request import has_too_many_items, read_model_request

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)
AUDIO = "/v1/audio/transcriptions"


def read(path, data, headers=()):
    async def chunks():
        yield data

    content = SimpleNamespace(iter_any=chunks)
    request = SimpleNamespace(
        path=path, headers=CIMultiDict(headers), content=content, content_length=len(data)
    )
    return asyncio.run(read_model_request(request))


@given(
    st.dictionaries(st.text().filter(lambda key: "lora" not in key), VALUES, max_size=4),
    st.booleans(),
)
def test_json_is_passed_on_unchanged(fields, escaped):
    data = json.dumps({**fields, "model": "a"}, ensure_ascii=escaped).encode()
    request = read("/v1/completions", data).with_fields(model="b")
    assert json.loads(request.encode()[1]) == request.as_dict() == {**fields, "model": "b"}


PUNCTUATION = st.text('{[:,"\\a')


@given(st.dictionaries(PUNCTUATION, st.lists(PUNCTUATION, min_size=1), min_size=1))
def test_punctuation_in_a_string_is_no_item(fields):
    # A key has a colon, a bracket, and a brace or a comma before it. A comma parts list items.
    marks = sum(3 + len(texts) - 1 for texts in fields.values())
    data = json.dumps(fields).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_COUNTED_AT_ONCE", 7)
        for limit in (marks - 1, marks):
            patch.setattr(reading, "LIMITS", Limits(request_items=limit))
            assert has_too_many_items(data) == (limit < marks)


def test_a_pasted_document_is_one_item():
    prompt = '{"a":[1]}, ' * 400_000
    data = json.dumps({"model": "a", "prompt": prompt}).encode()
    assert read("/v1/completions", data).as_dict()["prompt"] == prompt


def test_only_the_headers_that_name_a_request_are_passed_on():
    headers = {"X-Request-Id": "r1", "Authorization": "Bearer k", "Cookie": "c", "traceparent": "t"}
    assert read("/tokenize", b"{}", headers).headers == {"x-request-id": "r1", "traceparent": "t"}


@given(st.binary() | st.just(b"\r\n--\r\n\r\n"))
def test_a_form_keeps_its_file_and_has_one_model(sound):
    fields = {"model": ["other", "a"], "timestamp_granularities[]": ["word", "segment"]}
    sent = httpx.Request("POST", "http://front", data=fields, files={"file": ("a b.wav", sound)})
    request = read(AUDIO, sent.read(), sent.headers)
    assert request.model == "a"

    content_type, data = request.with_fields(model="b").encode()

    form = email.message_from_bytes(b"Content-Type: %b\r\n\r\n%b" % (content_type.encode(), data))
    names = [part.get_param("name", header="content-disposition") for part in form.get_payload()]
    assert names == ["model", *["timestamp_granularities[]"] * 2, "file"]
    assert [part.get_payload() for part in form.get_payload()[:3]] == ["b", "word", "segment"]
    boundary = form.get_boundary().encode()
    assert data.endswith(b"\r\n\r\n%b\r\n--%b--\r\n" % (sound, boundary))
    assert form.get_payload()[3].get_filename() == "a_b.wav"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"--x\r\n\r\nno name\r\n--x--",
        b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\ncut',
    ],
)
def test_a_broken_form_is_refused(data):
    with pytest.raises(InputError):
        read(AUDIO, data, {"Content-Type": "multipart/form-data; boundary=x"})
