"""One run's adapter: what its trainer calls each version, and what a load does.

A load publishes the posted folder, waits until the samplers run it, and only then gives the
trainer's name to the new version. So after a failure, every name means what it did before.

The gateway stores nothing. A version's signed label says what the trainer calls it, and the
transmitter marks it as loaded until the trainer is done with it. That mark keeps it servable, and
tells a restarted gateway the trainer's names.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TypeVar

from epaup.errors import EpaupError, InputError, NotFoundError, RefusedError
from epaup.names import split_version
from epaup.system.retry import retry
from epaup.transport.inference.answer import Answer
from epaup.transport.inference.request import ModelRequest
from epaup_tx.gateway.facts import ServerFacts
from epaup_tx.gateway.pool import Pool
from epaup_tx.gateway.sampler import Weights
from epaup_tx.gateway.sampling import Aimed, sample
from epaup_tx.heads.versions import VersionInfo
from epaup_tx.publisher import Published, Publisher
from epaup_tx.reduce.budget import Budget

log = logging.getLogger("epaup.gateway")

T = TypeVar("T")

_RETRY_SECONDS = 0.5
_TRAINERS_NAME = "lora_name"
_STEP_IN_NAME = re.compile(r"(?:trl-policy-v|(?:.*[-_])?step[-_]?)([0-9]{1,12})")
_STEP_IN_FOLDER = re.compile(r"(?:(?:global_)?step|checkpoint|iter)[-_]([0-9]{1,12})")


class Policy:
    def __init__(self, name: str, publisher: Publisher, pool: Pool) -> None:
        self.name = name
        self._publisher = publisher
        self._pool = pool
        self._loaded: dict[str, Weights] | None = None
        self._marked: set[Weights] = set()
        self._recalling: asyncio.Future[None] | None = None
        self._one_change_at_a_time = asyncio.Lock()

    async def loaded(self) -> dict[str, Weights]:
        """By the trainer's name for each. Calls that come while it is being recalled share that."""
        while self._loaded is None:
            if self._recalling is None or self._recalling.done():
                self._recalling = asyncio.ensure_future(self._recall())
            await asyncio.shield(self._recalling)
        return self._loaded

    async def answer(self, request: ModelRequest) -> Answer:
        """A sampler's 410 is not the last word while the trainer's name still means something."""
        deadline = time.monotonic() + self._pool.timeout
        aimed = await self._aim(request)
        while (answer := await sample(self._pool, aimed)).status == 410:
            refused = aimed.weights
            aimed = await self._aim(request)  # Others may have been loaded in their place.
            if aimed.weights != refused:
                continue
            # An older version must be fetched again, which waits for a transmitter that is away.
            is_older = refused != self._pool.newest.get(self.name) and refused in self._marked
            if not is_older or request.digest or time.monotonic() > deadline:
                break
            await asyncio.sleep(_RETRY_SECONDS)
        return answer

    async def load(self, lora_name: str, lora_path: str, facts: ServerFacts) -> Weights:
        if lora_name == facts.base_name:
            raise InputError(f"{lora_name!r} is the base model", "give the adapter another name")
        labels = {_TRAINERS_NAME: lora_name, **_step_label(lora_name, lora_path)}
        async with self._one_change_at_a_time:
            loaded = await self.loaded()
            published = await self._call(lambda: self._publish(lora_path, facts.dtype, labels))
            weights = Weights(self.name, published.version, published.digest)
            await self._roll_out(weights)
            self._marked.add(weights)
            await self._call(lambda: self._publisher.mark_loaded(weights.label, True))
            is_first = self.name not in self._pool.newest
            loaded[lora_name] = self._pool.newest[self.name] = weights
            await self._let_go(loaded)
        log.info("%s is %s: %d bytes", lora_name, weights.label, published.wire_bytes)
        if is_first and facts.dtype is None:
            log.info("adapters go as they were saved; give the samplers' --dtype to send less")
        return weights

    async def unload(self, lora_name: object) -> None:
        """The samplers drop a version by themselves, once it leaves their --keep-versions."""
        async with self._one_change_at_a_time:
            loaded = await self.loaded()
            if not isinstance(lora_name, str) or loaded.pop(lora_name, None) is None:
                raise NotFoundError(f"no adapter is loaded as {lora_name!r:.80}")
            await self._let_go(loaded)

    async def _recall(self) -> None:
        """Of two under one name, the newer was loaded over the older."""
        loaded = {}
        for version in reversed(await self._call(self._kept_versions)):
            if version.loaded and _TRAINERS_NAME in version.labels:
                weights = Weights(self.name, version.version, version.digest)
                loaded[version.labels[_TRAINERS_NAME]] = self._pool.newest[self.name] = weights
                self._marked.add(weights)
        self._loaded = loaded

    async def _aim(self, request: ModelRequest) -> Aimed:
        """Pin a request to the weights that its model means now."""
        label = request.model
        weights = await self._weights_of(label)
        if weights is None:
            raise NotFoundError(f"no adapter is loaded as {label!r:.80}", "GET /v1/models")
        # A digest of the client's own is checked by the sampler just the same.
        request = replace(request, digest=request.digest or weights.digest)
        return Aimed(request.with_fields(model=weights.label), label, weights)

    async def _weights_of(self, model: str) -> Weights | None:
        loaded = await self.loaded()
        if model in loaded:
            return loaded[model]
        if model == self.name:
            return self._pool.newest.get(self.name)
        if not model.startswith(f"{self.name}@"):
            return None
        number = split_version(model)[1]
        known = list(loaded.values())
        if all(weights.version != number for weights in known):
            kept = await self._call(self._kept_versions)
            known = [Weights(self.name, each.version, each.digest) for each in kept]
        return next((weights for weights in known if weights.version == number), None)

    async def _call(self, call: Callable[[], T]) -> T:
        """Wait for a transmitter that is away, since most trainers give up at the first error."""
        return await asyncio.to_thread(retry, call, self._pool.timeout)

    def _kept_versions(self) -> list[VersionInfo]:
        try:
            return self._publisher.versions(self.name)
        except NotFoundError:
            return []

    def _publish(self, lora_path: str, dtype: str | None, labels: dict[str, str]) -> Published:
        folder = Path(lora_path)
        # Anything else would be looked for on the Hub, and signed.
        if not (lora_path and folder.is_dir()):
            raise InputError(
                f"{lora_path!r:.200} is not a folder on the gateway's machine",
                "run the gateway beside the trainer, and give it an absolute path",
            )
        # An engine rounds an adapter to its own dtype, so rounding it first changes no answer.
        budget = Budget(dtype=dtype if dtype in ("bfloat16", "float16") else None)
        return self._publisher.publish(folder.resolve(), self.name, budget=budget, labels=labels)

    async def _roll_out(self, weights: Weights) -> None:
        try:
            await self._pool.wait_until_running(weights)
        except RefusedError:
            previous = self._pool.newest.get(self.name)
            if previous and previous != weights:
                await asyncio.to_thread(self._roll_back, previous)
            raise

    def _roll_back(self, previous: Weights) -> None:
        """So that no sampler stays on a version that another refused."""
        try:
            self._publisher.rollback(self.name, to=previous.version)
        except EpaupError as error:
            log.warning("could not go back to %s: %s", previous.label, error.line)

    async def _let_go(self, loaded: dict[str, Weights]) -> None:
        """Unmark what the trainer is done with. What fails is tried again at the next change."""
        for weights in self._marked - set(loaded.values()):
            try:
                with contextlib.suppress(NotFoundError):  # The name has been deleted.
                    await asyncio.to_thread(self._publisher.mark_loaded, weights.label, False)
            except (EpaupError, OSError) as error:
                log.warning("%s is kept for now: %s", weights.label, error)
                return
            self._marked.discard(weights)


def _step_label(lora_name: str, lora_path: str) -> dict[str, str]:
    """The trainer's own number for a load, if it gives one."""
    folders = reversed(PurePath(lora_path).parts)
    found = [_STEP_IN_NAME.fullmatch(lora_name), *map(_STEP_IN_FOLDER.fullmatch, folders)]
    return next(({"step": str(int(match[1]))} for match in found if match), {})
