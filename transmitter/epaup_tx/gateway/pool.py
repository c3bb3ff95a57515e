"""All the samplers: which one gets a request, and waiting for them to run a version."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from epaup.errors import RefusedError, UnavailableError, WaitError
from epaup.system.retry import backoff
from epaup.transport.inference.answer import Answer
from epaup.transport.inference.request import ModelRequest
from epaup_tx.gateway.sampler import Sampler, Weights

log = logging.getLogger("epaup.gateway")


class Pool:
    """No wait is longer than `timeout` seconds, but for an answer from a sampler that is up."""

    def __init__(self, samplers: Sequence[Sampler], timeout: float) -> None:
        self.samplers = samplers
        self.timeout = timeout
        self.newest: dict[str, Weights] = {}
        """What each name last loaded, which every sampler should come to run."""

    @asynccontextmanager
    async def polling(self) -> AsyncIterator[None]:
        tasks = [asyncio.ensure_future(each.keep_polling(self.newest)) for each in self.samplers]
        try:
            yield
        finally:
            await cancel_all(tasks)

    @property
    def is_up(self) -> bool:
        return any(sampler.is_up for sampler in self.samplers)

    async def wait_until_up(self) -> None:
        deadline = time.monotonic() + self.timeout
        while not self.is_up:
            if time.monotonic() > deadline:
                raise self.why_down()
            await asyncio.sleep(0.05)

    def why_down(self) -> UnavailableError:
        faults = [sampler.fault for sampler in self.samplers if sampler.fault]
        return UnavailableError("no sampler can answer", "; ".join(faults[:3]))

    def ranked(self, affinity: bytes, weights: Weights | None) -> list[Sampler]:
        """The samplers that are up, those that run the weights first.

        Among equals the order is by rendezvous hashing, so when a sampler comes or goes, only
        its own share of the prompts moves.
        """

        def rank(sampler: Sampler) -> tuple[bool, bytes]:
            is_behind = weights is not None and not sampler.has_reached(weights)
            return is_behind, hashlib.sha256(affinity + sampler.url.encode()).digest()

        return sorted((sampler for sampler in self.samplers if sampler.is_up), key=rank)

    async def forward(
        self, request: ModelRequest, label: str, affinity: bytes, weights: Weights | None
    ) -> Answer:
        """The first real answer. While every sampler is down or behind, it keeps trying."""
        deadline = time.monotonic() + self.timeout
        rounds = 0
        while True:
            failure: Answer | None = None
            passing: Answer | None = None
            foreign: Answer | None = None
            for sampler in self.ranked(affinity, weights):
                try:
                    answer = await sampler.forward(request, label)
                except UnavailableError:
                    continue
                if answer.is_stream:
                    return answer
                if _may_pass(answer):
                    passing = answer
                elif answer.status == 410 and weights and not sampler.has_reached(weights):
                    foreign = answer  # It never ran them, so those that did are waited for.
                elif answer.status in (410, 500):  # Another may have the version, or an engine.
                    failure = answer
                else:
                    return answer
            if failure and not passing:
                return failure
            if time.monotonic() > deadline:
                if last := passing or foreign:
                    return last
                raise self.why_down()
            rounds += 1
            await asyncio.sleep(backoff(rounds, longest=0.5))

    async def wait_until_running(self, weights: Weights) -> None:
        """Return once one sampler runs them, and every other that is up and was not behind.

        One that is still behind at the timeout is left to catch up. Raises RefusedError as soon
        as one refuses them.
        """
        previous = self.newest.get(weights.name)
        awaited = [each for each in self.samplers if not _was_behind(each, previous)]
        pending = {asyncio.ensure_future(each.confirm(weights)): each for each in self.samplers}
        tasks = list(pending)
        strangers: list[Sampler] = []
        late: list[Sampler] = []
        is_running = False
        deadline = time.monotonic() + self.timeout
        try:
            while pending and time.monotonic() < deadline:
                done, _ = await asyncio.wait(pending, timeout=0.05, return_when="FIRST_COMPLETED")
                for task in done:
                    sampler = pending.pop(task)
                    if task.result():
                        is_running = True
                    else:
                        strangers.append(sampler)
                late = [each for each in pending.values() if each.is_up and each in awaited]
                if is_running and not late:
                    break
        finally:
            await cancel_all(tasks)
        if is_running:
            for sampler in strangers + late:
                log.warning("going on without the sampler %s", _excuse(sampler))
            return
        reasons = "; ".join(map(_excuse, [*strangers, *pending.values()][:3]))
        if not pending:
            raise RefusedError(f"no sampler follows this fleet's {weights.name}", reasons)
        raise WaitError(f"no sampler ran {weights.label} within {self.timeout:g} s", reasons)


def _was_behind(sampler: Sampler, previous: Weights | None) -> bool:
    if previous is None or previous.name not in sampler.reached:
        return False
    return not sampler.has_reached(previous)


def _excuse(sampler: Sampler) -> str:
    return f"{sampler.url}: {sampler.fault or sampler.excuse}"


async def cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _may_pass(answer: Answer) -> bool:
    is_on_its_way = answer.status == 404 and "retry-after" in answer.headers
    return is_on_its_way or answer.status in (429, 502, 503, 504)
