"""All the samplers: which one gets a request, and waiting for them to run a version."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Any

from epaup.errors import UnavailableError, WaitError
from epaup.system.retry import backoff
from epaup.transport.inference.answer import Answer
from epaup.transport.inference.request import ModelRequest
from epaup_tx.gateway.sampler import Sampler

log = logging.getLogger("epaup.gateway")


class Pool:
    """No wait is longer than `timeout` seconds, but for an answer from a sampler that is up."""

    def __init__(self, samplers: Sequence[Sampler], timeout: float) -> None:
        self.samplers = samplers
        self._timeout = timeout

    @asynccontextmanager
    async def polling(self) -> AsyncIterator[None]:
        tasks = [asyncio.ensure_future(sampler.keep_polling()) for sampler in self.samplers]
        try:
            yield
        finally:
            await cancel_all(tasks)

    @property
    def is_up(self) -> bool:
        return any(sampler.is_up for sampler in self.samplers)

    async def wait_until_up(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not self.is_up:
            if time.monotonic() > deadline:
                raise self.why_down()
            await asyncio.sleep(0.05)

    def why_down(self) -> UnavailableError:
        faults = [sampler.fault for sampler in self.samplers if sampler.fault]
        return UnavailableError("no sampler can answer", "; ".join(faults[:3]))

    def ranked(self, affinity: bytes, version: int | None) -> list[Sampler]:
        """The samplers that are up, those that run the version first.

        Among equals the order is by rendezvous hashing, so when a sampler comes or goes, only
        its own share of the prompts moves.
        """

        def rank(sampler: Sampler) -> tuple[bool, bytes]:
            is_behind = version is not None and version not in sampler.versions
            return is_behind, hashlib.sha256(affinity + sampler.url.encode()).digest()

        return sorted((sampler for sampler in self.samplers if sampler.is_up), key=rank)

    async def forward(
        self, request: ModelRequest, label: str, affinity: bytes, version: int | None
    ) -> Answer:
        """The first real answer. While every sampler is down or behind, it keeps trying."""
        deadline = time.monotonic() + self._timeout
        rounds = 0
        while True:
            failure: Answer | None = None
            passing: Answer | None = None
            for sampler in self.ranked(affinity, version):
                try:
                    answer = await sampler.forward(request, label)
                except UnavailableError:
                    continue
                if answer.is_stream:
                    return answer
                if _may_pass(answer):
                    passing = answer
                elif answer.status in (410, 500):  # Another may have the version, or an engine.
                    failure = answer
                else:
                    return answer
            if failure and not passing:
                return failure
            if time.monotonic() > deadline:
                if passing:
                    return passing
                raise self.why_down()
            rounds += 1
            await asyncio.sleep(backoff(rounds, longest=0.5))

    async def wait_until_running(self, version: int, digest: str, previous: int | None) -> None:
        """Return once every sampler that is up and ran `previous` runs this version, and one does.

        One that is still behind at the timeout is left to catch up. Raises RefusedError as soon
        as one refuses it.
        """
        awaited = [each for each in self.samplers if previous is None or previous in each.versions]
        pending = {
            asyncio.ensure_future(each.confirm(version, digest)): each for each in self.samplers
        }
        tasks = list(pending)
        deadline = time.monotonic() + self._timeout
        try:
            while time.monotonic() < deadline:
                done, _ = await asyncio.wait(pending, timeout=0.05, return_when="FIRST_COMPLETED")
                for task in done:
                    task.result()
                    del pending[task]
                late = [each for each in pending.values() if each.is_up and each in awaited]
                if len(pending) < len(tasks) and not late:
                    return
        finally:
            await cancel_all(tasks)
        reasons = [f"{each.url}: {each.fault or each.excuse}" for each in pending.values()]
        if len(pending) == len(tasks):
            raise WaitError(
                f"no sampler ran version {version} within {self._timeout:g} s",
                "; ".join(reasons[:3]),
            )
        for reason in reasons:
            log.warning("going on without a sampler until it has caught up. %s", reason)

    def forget_versions(self, keep: Collection[int]) -> None:
        for sampler in self.samplers:
            sampler.versions.intersection_update(keep)


async def cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _may_pass(answer: Answer) -> bool:
    is_on_its_way = answer.status == 404 and "retry-after" in answer.headers
    return is_on_its_way or answer.status in (429, 502, 503, 504)
