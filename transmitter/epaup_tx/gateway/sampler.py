"""One sampler: a receiver's front, or a load balancer before many, and what we know of it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from epaup.errors import GoneError, RefusedError, UnavailableError
from epaup.transport.inference.answer import Answer
from epaup.transport.inference.client import InferenceClient, Response, complaint
from epaup.transport.inference.request import ModelRequest

log = logging.getLogger("epaup.gateway")

_POLL_SECONDS = 0.5
_ASK_SECONDS = 5.0
_METRICS_SECONDS = 3.0  # prime-rl waits 5 for the whole page.
_CONFIRM_SECONDS = 60.0  # A front holds this call for its --version-wait.
_GIVE_UP_SECONDS = 30.0  # Longer than a stopping front takes to finish its requests.


@dataclass(frozen=True)
class Weights:
    """One version. Only the digest says which: another fleet gives its number to others."""

    name: str
    version: int
    digest: str

    @property
    def label(self) -> str:
        return f"{self.name}@{self.version}"


class Sampler:
    def __init__(self, url: str, api_key: str) -> None:
        self.url = url
        self.fault: str | None = f"{url} has not answered yet"
        """Why it is passed over, if it is."""
        self.base: dict[str, Any] | None = None
        """The base model's card at /v1/models, as it last was."""
        self.reached: dict[str, int] = {}
        """For each name, the newest version that it was seen to run, or 0 if it had none of ours."""
        self.excuse = ""
        """What it last said when asked for a version that it did not have."""
        self._client = InferenceClient(f"the sampler {url}", url, api_key)
        self._client.key_hint = "set EPAUP_SAMPLER_API_KEY to its EPAUP_API_KEY"
        self._last_up = time.monotonic()
        self._waits: set[asyncio.Timeout] = set()

    @property
    def is_up(self) -> bool:
        return self.fault is None

    def has_reached(self, weights: Weights) -> bool:
        return self.reached.get(weights.name, 0) >= weights.version

    async def keep_polling(self, newest: Mapping[str, Weights]) -> None:
        """`newest` is what each name should run, as that changes."""
        while True:
            await self._poll(newest)
            await asyncio.sleep(_POLL_SECONDS)

    async def confirm(self, weights: Weights) -> bool:
        """Wait until it runs them. False if it is in another fleet, RefusedError if it refuses."""
        label = weights.label
        while True:
            with suppress(UnavailableError):
                response = await self._client.ask(f"/v1/models/{label}", timeout=_CONFIRM_SECONDS)
                if response.is_success and self._json(response).get("digest") == weights.digest:
                    self.reached[weights.name] = weights.version
                    return True
                if response.is_success or self._says_passed(response):
                    self.excuse = f"it has other weights as {label}: check its invite and store"
                    return False
                if response.status_code == 410:
                    raise RefusedError(f"{self.url} will not run {label}: {complaint(response)}")
                self.excuse = complaint(response)
            await asyncio.sleep(0.1)

    async def engine_metrics(self) -> str:
        """Empty if it has none, or does not answer in time."""
        with suppress(UnavailableError):
            response = await self._client.ask("/metrics/engine", timeout=_METRICS_SECONDS)
            if response.is_success:
                return response.text
        return ""

    async def forward(self, request: ModelRequest, label: str) -> Answer:
        """Raises UnavailableError, and is then passed over until it answers a poll."""
        try:
            async with self._while_up():
                answer = await self._client.forward(request, label)
        except UnavailableError as error:
            self._set_fault(error.line)
            raise
        if not answer.is_stream:
            return answer
        events = self._events(answer)
        await anext(events)  # Closing a generator runs its clean-up only once it has started.
        return replace(answer, body=events)

    async def _events(self, answer: Answer) -> AsyncGenerator[bytes, None]:
        async with aclosing(answer.body) as chunks:
            yield b""
            while True:
                async with self._while_up():
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield chunk

    @asynccontextmanager
    async def _while_up(self) -> AsyncIterator[None]:
        """An answer may take any time, but not from a machine that has frozen or been cut off."""
        wait = asyncio.timeout(None)
        self._waits.add(wait)
        try:
            async with wait:
                yield
        except TimeoutError:
            raise UnavailableError(f"the sampler {self.url} has stopped answering") from None
        finally:
            self._waits.discard(wait)

    async def _poll(self, newest: Mapping[str, Weights]) -> None:
        try:
            await self._look(newest)
        except UnavailableError as error:
            self._set_fault(error.line)
            if time.monotonic() - self._last_up > _GIVE_UP_SECONDS:
                while self._waits:
                    self._waits.pop().reschedule(0)
        else:
            self._set_fault(None)
            self._last_up = time.monotonic()

    async def _look(self, newest: Mapping[str, Weights]) -> None:
        ready = await self._client.ask("/readyz", timeout=_ASK_SECONDS)
        if not ready.is_success:
            raise UnavailableError(
                f"{self.url} is not ready (HTTP {ready.status_code})",
                "it must be the --listen address of `epaup-rx serve`, with its engine running",
            )
        if not self.is_up:
            self.base = await self._find_base()
            self.reached.clear()  # It may have come back with another store.
        for name, weights in list(newest.items()):
            if not self.has_reached(weights):
                live = await self._client.ask(f"/v1/models/{name}", timeout=_ASK_SECONDS)
                runs_it = live.is_success and self._json(live).get("digest") == weights.digest
                version = weights.version if runs_it else 0
                self.reached[name] = max(self.reached.get(name, 0), version)

    async def _find_base(self) -> dict[str, Any]:
        response = await self._client.ask("/v1/models", timeout=_ASK_SECONDS)
        for card in self._json(response).get("data", []):
            if "keep_versions" in card:
                return dict(card)
        raise UnavailableError(
            f"{self.url} lists no base model",
            "start it with --engine or --model, and give the gateway a key that may use the base",
        )

    def _says_passed(self, response: Response) -> bool:
        """A version that was just published can have passed only in another history."""
        error = self._json(response).get("error") if response.status_code == 410 else None
        return isinstance(error, dict) and error.get("code") == GoneError.status.lower()

    def _json(self, response: Response) -> dict[str, Any]:
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise UnavailableError(
                f"{self.url} is not a receiver's front: {complaint(response)}"
            ) from None

    def _set_fault(self, fault: str | None) -> None:
        if fault is None and not self.is_up:
            log.info("using the sampler %s", self.url)
        if fault is not None and fault != self.fault:
            log.warning("%s", fault)
        self.fault = fault
