"""Keeping tenants apart in what an engine remembers from one request to the next.

An engine knows nothing of our keys, and finds what it has kept by ids that the client chooses. So
each such id is made the caller's own, or refused where that cannot be done.
"""

from collections.abc import Iterator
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


def confine(request: ModelRequest, caller: Caller) -> ModelRequest:
    """The request as an engine that serves other tenants too may see it."""
    if caller.sees_all:
        return request
    _check_fields(request)

    def own(chosen: Any) -> str:
        return digest_of(f"{caller.tenant.hex()} {chosen!a}".encode())

    # Without a salt, how much of a prompt was cached tells what others have sent.
    fields: dict[str, Any] = {"cache_salt": own(request.get("cache_salt"))}
    if request.get("session_id"):
        fields["session_id"] = own(request.get("session_id"))
    # vLLM caches an image or a sound by its uuid, or by the hash that the client gives for it.
    for key in request.fields.keys() - {"metadata", "chat_template_kwargs", "model", *fields}:
        encoded = request.encoded(key)
        if b"uuid" in encoded or b"\\u00" in encoded:  # Most fields need not be decoded.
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
