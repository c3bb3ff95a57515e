"""A request that names a model, and reading one within limits.

Only the top level of a JSON body is taken apart. Each field stays bytes until someone asks for
it, so passing on millions of tokens costs no more than copying them.
"""

from __future__ import annotations

import asyncio
import codecs
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from epaup.errors import InputError
from epaup.limits import LIMITS
from epaup.transport.inference.answer import DIGEST_HEADER, TooLargeError
from epaup.transport.inference.form import Part, encode_form, parse_form
from epaup.transport.inference.routes import FORM_ROUTES

_ARRIVAL_SECONDS = 60
_COUNTED_AT_ONCE = 64 << 10
_PASSED_HEADERS = (
    "x-request-id",
    "x-session-id",
    "traceparent",
    "tracestate",
    "anthropic-version",
    "anthropic-beta",
)
# With these, SGLang and llama.cpp let a request choose an adapter whatever its `model` says.
_OTHER_ADAPTER_FIELDS = ("lora", "lora_path", "lora_id")
_RESPONSES = "/v1/responses"

_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw])


@dataclass(frozen=True)
class ModelRequest:
    path: str
    fields: Mapping[str, Any]
    """A value may be JSON that has yet to be decoded. Read it with `get`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Those of the client's that are passed on."""
    form: tuple[Part, ...] | None = None
    """For a multipart request, its parts other than `fields`."""
    digest: str = ""
    """If the client gives one, only the release that has this digest may answer."""

    @classmethod
    def of(cls, path: str, fields: Mapping[str, Any]) -> ModelRequest:
        return cls(path, dict(fields))

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    @property
    def model(self) -> str:
        model = self.get("model")
        if not isinstance(model, str):
            raise InputError("model must be an adapter's name, or name@version", "GET /v1/models")
        return model

    def get(self, key: str, default: Any = None) -> Any:
        value = self.fields.get(key, default)
        if isinstance(value, msgspec.Raw):
            return _decode(bytes(value))
        return value

    def encoded(self, key: str) -> bytes:
        """One field as JSON, without decoding it."""
        return msgspec.json.encode(self.fields.get(key))

    def as_dict(self) -> dict[str, Any]:
        """Every field, decoded."""
        return dict(_decode(msgspec.json.encode(self.fields)))

    def with_fields(self, **fields: Any) -> ModelRequest:
        return replace(self, fields={**self.fields, **fields})

    def encode(self) -> tuple[str, bytes]:
        """The content type, and the body."""
        if self.form is None:
            return "application/json", msgspec.json.encode(self.fields)
        return encode_form([Part("model", self.model.encode()), *self.form])


async def read_model_request(request: web.Request, path: str | None = None) -> ModelRequest:
    """The body is encoded anew when it is passed on, so an engine sees the `model` that we saw.

    `path` is the route to pass it on to, if that is not the one that it came by.
    """
    path = path or request.path
    data = await _read_body(request)
    headers = {name: value for name in _PASSED_HEADERS if (value := plain_header(request, name))}
    digest = request.headers.get(DIGEST_HEADER, "")
    if path in FORM_ROUTES:
        parts = parse_form(request.headers.get("content-type", ""), data)
        fields = {
            part.name: part.content.decode(errors="replace") for part in parts if part.is_text
        }
        others = tuple(part for part in parts if part.name != "model")
        found = ModelRequest(path, fields, headers, others, digest)
    else:
        found = ModelRequest(path, _split_object(data), headers, digest=digest)
    _check_fields(found)
    # An engine that stores responses gives each to whoever has its id, and clients can choose ids.
    return found.with_fields(store=False) if path.startswith(_RESPONSES) else found


async def read_json(request: web.Request) -> dict[str, Any]:
    """A small body that names no model."""
    fields = _split_object(await _read_body(request))
    return ModelRequest(request.path, fields).as_dict()


def plain_header(request: web.Request, name: str) -> str:
    """Its value, if that is fit to be sent on."""
    value = request.headers.get(name, "")
    return value if value.isascii() and value.isprintable() else ""


async def _read_body(request: web.Request) -> bytes:
    limit = LIMITS.request_bytes
    too_large = TooLargeError(f"the request is past the limit of {limit:,} bytes", "send less")
    if (request.content_length or 0) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS):
            async for chunk in request.content.iter_any():
                data += chunk
                if len(data) > limit:
                    raise too_large
    except TimeoutError:
        raise InputError(f"the request did not arrive within {_ARRIVAL_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InputError("the request's body is not valid HTTP") from None
    return bytes(data)


def _split_object(data: bytes) -> dict[str, msgspec.Raw]:
    _check_items(data, b"{[:")
    try:
        return _top_level.decode(data.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError:
        raise InputError("the request must be one JSON object") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def _decode(data: bytes) -> Any:
    _check_items(data, b"{[:,")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def _check_items(data: bytes, marks: bytes) -> None:
    if has_too_many_items(data, marks):
        limit = LIMITS.request_items
        raise TooLargeError(f"the request is past the limit of {limit:,} items", "send less")


def has_too_many_items(data: bytes, marks: bytes = b"{[:,") -> bool:
    """Decoded, an item takes some 30 times its bytes, so JSON's `marks` are counted beforehand."""
    limit = LIMITS.request_items
    if len(data) <= limit or sum(data.count(mark) for mark in marks) <= limit:
        return False
    # Those within a string are only text. Without its escapes, each quote opens or closes one.
    others = bytes(range(256)).translate(None, marks + b'"')
    outline = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, others)
    outline = outline.replace(b'""', b"")
    quotes = 0
    found = 0
    for start in range(0, len(outline), _COUNTED_AT_ONCE):
        pieces = outline[start : start + _COUNTED_AT_ONCE].split(b'"')
        found += len(b"".join(pieces[quotes % 2 :: 2]))
        quotes += len(pieces) - 1
        if found > limit:
            return True
    return False


def _check_fields(request: ModelRequest) -> None:
    for key in _OTHER_ADAPTER_FIELDS:
        if request.get(key):
            raise InputError(f"{key} cannot choose an adapter here", "name it in model")
    if not request.path.startswith(_RESPONSES):
        return
    for key in ("previous_response_id", "conversation"):
        if request.get(key) is not None:
            raise InputError(
                f"{key} cannot be used, since no response is stored here",
                "send the whole conversation as input",
            )
    if request.get("background"):
        raise InputError(
            "a background response would outlast its request's hold on a version",
            "stream it instead",
        )
