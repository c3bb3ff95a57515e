"""From a request to the engine's answer, under a lease on the version that it names."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from epaup.errors import GoneError, InputError, NotFoundError, RefusedError, UnavailableError
from epaup.names import is_name, split_version
from epaup.transport.inference.access import Caller
from epaup.transport.inference.answer import DIGEST_HEADER, VERSION_HEADER, Answer, NotYetError
from epaup.transport.inference.request import ModelRequest
from epaup.transport.inference.routes import OPENAI_ROUTES
from epaup_rx.engines.protocol import Endpoint, EngineFacts, Relaying, ServesBase
from epaup_rx.front.tenants import confine
from epaup_rx.front.traffic import BASE, CANARY, STABLE, Traffic, ask_for_usage

if TYPE_CHECKING:
    from epaup_rx.lease import Lease
    from epaup_rx.receiver import Receiver

_LOAD_SECONDS = 60  # For an adapter's download, and as long again for a place and its load.


class Dispatcher:
    def __init__(self, receiver: Receiver, traffic: Traffic, version_wait: float) -> None:
        self._receiver = receiver
        self._traffic = traffic
        self._version_wait = version_wait
        self._engine = receiver.engine
        # Checked once, since `isinstance` is slow with a protocol.
        self._relaying = self._engine if isinstance(self._engine, Relaying) else None
        self._base_server = self._engine if isinstance(self._engine, ServesBase) else None

    def facts(self) -> EngineFacts | None:
        return self._base_server.facts() if self._base_server else None

    def is_base(self, model: str) -> bool:
        """An adapter that has the base's name comes first."""
        facts = self.facts()
        if facts is None or model != facts.base_name:
            return False
        if is_name(model) and not self._receiver.ready:
            return False  # An adapter of that name may be on its way.
        return self._receiver.current(model) is None and not self._receiver.on_request(model)

    @asynccontextmanager
    async def leasing(self, model: str, session: str | None = None) -> AsyncIterator[Lease]:
        """Hold `name` or `name@version`. Only a version is waited for before it is published."""
        was_ready = self._receiver.ready
        version = None
        async with AsyncExitStack() as stack:
            try:
                version = _version_in(model)
                wait = 0 if version is None else self._version_wait
                using = self._receiver.use_async(model, wait, _LOAD_SECONDS, session=session)
                lease = await stack.enter_async_context(using)
            except RefusedError as error:
                if version is not None:
                    raise
                raise UnavailableError(error.message, error.hint) from None
            except (GoneError, UnavailableError):
                raise
            except NotFoundError as error:
                if not was_ready:
                    raise UnavailableError(error.message, "the receiver is not ready") from None
                if version is not None:
                    raise NotYetError(error.message, error.hint) from None
                raise
            yield lease

    @asynccontextmanager
    async def answering(self, request: ModelRequest, caller: Caller) -> AsyncIterator[Answer]:
        """The engine's answer. Leaving the block stops its work, and then ends the lease."""
        model = request.model
        async with AsyncExitStack() as stack:
            measure = stack.enter_context(self._traffic.measuring())
            self._check_route(request.path)
            if self._relaying:
                request = confine(request, caller)
            if self.is_base(model):
                measure.count_as(model, BASE)
                _check_digest(request, "")
                loaded = None
                headers = {}
            else:
                name = model.partition("@")[0]
                if self._receiver.current(name):  # Or clients could make up labels without end.
                    measure.count_as(name)
                lease = await stack.enter_async_context(self.leasing(model, _session_of(request)))
                measure.count_as(name, CANARY if lease.is_canary else STABLE)
                _check_digest(request, lease.digest)
                loaded = lease.loaded
                headers = {VERSION_HEADER: lease.label, DIGEST_HEADER: lease.digest}
            # A user's own engine may not know the option that asks for usage.
            counted = ask_for_usage(request) if self._relaying or self._base_server else request
            answer = await self._ask_engine(loaded, counted)
            await stack.enter_async_context(aclosing(answer.body))
            body = measure.watch(answer, hide_usage=counted is not request)
            yield replace(answer, body=body, headers={**answer.headers, **headers})

    def _check_route(self, path: str) -> None:
        if self._engine is None:
            raise NotFoundError("this receiver runs no model", "start it with --model or --engine")
        routes = self._relaying.routes if self._relaying else OPENAI_ROUTES
        if path not in routes:
            raise NotFoundError(
                f"this engine does not serve adapters at {path}", f"POST to {', '.join(routes)}"
            )

    async def _ask_engine(self, loaded: Any, request: ModelRequest) -> Answer:
        if self._relaying:
            return await self._relaying.relay(loaded, request)
        assert self._engine
        endpoint = cast(Endpoint, request.path.removeprefix("/v1/"))
        return await self._engine.answer(loaded, endpoint, request.as_dict())


def _session_of(request: ModelRequest) -> str | None:
    user = request.headers.get("x-session-id") or request.get("user")
    return user if isinstance(user, str) else None


def _check_digest(request: ModelRequest, digest: str) -> None:
    """Another fleet, or an earlier one, gives the same version numbers to other weights."""
    if request.digest and request.digest != digest:
        raise GoneError(
            f"this receiver has other weights as {request.model!r:.80} than the digest asks for",
            "check that its invite is to the right fleet",
        )


def _version_in(model: str) -> int | None:
    try:
        return split_version(model)[1]
    except InputError:
        raise NotFoundError(f"no model is named {model!r:.80}", "GET /v1/models") from None
