"""Keeping tenants apart in what an engine remembers from one request to the next.

An engine knows nothing of our keys, and finds what it has kept by ids that the client chooses. So
each such id is made the caller's own, or refused where that cannot be done.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from epaup.errors import ScopeError
from epaup.names import digest_of
from epaup.transport.inference.access import Caller
from epaup.transport.inference.request import ModelRequest

# These take up another request's state, or run the client's own code in the engine. When SGLang
# aborts a request, it aborts every other whose `rid` begins with that one's.
_OPERATORS_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "session_params",
    "bootstrap_room",
    "rid",
    "custom_logit_processor",
)
_SESSION_HEADER = "x-session-id"


def confine(request: ModelRequest, caller: Caller) -> ModelRequest:
    """The request as an engine that serves other tenants too may see it."""
    if caller.sees_all:
        return request
    _check_fields(request)

    def own(chosen: Any) -> str:
        return digest_of(f"{caller.tenant.hex()} {chosen!a}".encode())

    # Without a salt, how much of a prompt was cached tells what others have sent.
    fields: dict[str, Any] = {"cache_salt": own(request.get("cache_salt"))}
    # vLLM takes a session's id from any of three places.
    if session := request.get("session_id"):
        fields["session_id"] = own(session)
    if session := request.headers.get(_SESSION_HEADER):
        request = replace(request, headers={**request.headers, _SESSION_HEADER: own(session)})
    if session := _object_in(request, "vllm_xargs").get("session_id"):
        fields["vllm_xargs"] = request.get("vllm_xargs") | {"session_id": own(session)}
    # vLLM caches an image or a sound by its uuid, or by the hash that the client gives for it.
    for key in request.fields.keys() - {"metadata", "chat_template_kwargs", "model", *fields}:
        if _may_have_uuid(request.encoded(key)):
            value = request.get(key)
            for part in _parts(value):
                if part.get("uuid") is not None:
                    part["uuid"] = own(part["uuid"])
                    fields[key] = value
    features = request.get("features")
    if hashes := _object_in(features, "mm_hashes"):
        owned = {kind: list(map(own, ids)) for kind, ids in hashes.items() if isinstance(ids, list)}
        fields["features"] = {**features, "mm_hashes": owned}
    return request.with_fields(**fields)


def _check_fields(request: ModelRequest) -> None:
    sampling = _object_in(request, "sampling_params")
    for place in (request, _object_in(request, "vllm_xargs"), _object_in(sampling, "extra_args")):
        for key in _OPERATORS_FIELDS:
            if place.get(key) not in (None, {}):
                raise ScopeError(f"{key} needs an API key that may use every name", "leave it out")


def _may_have_uuid(encoded: bytes) -> bool:
    """As a key, or with a letter escaped. Text cannot match, so most fields are never decoded."""
    return any(mark in encoded for mark in (b'"uuid"', b"\\u006", b"\\u007"))


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    """Messages and the parts of their content, but nothing of a tool's arguments."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            yield item
            pending += [item.get("content"), item.get("output")]


def _object_in(outer: Any, key: str) -> dict[str, Any]:
    value = outer.get(key) if isinstance(outer, dict | ModelRequest) else None
    return value if isinstance(value, dict) else {}
