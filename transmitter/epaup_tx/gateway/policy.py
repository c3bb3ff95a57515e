"""The trainer's adapter: what it calls each version, and what a load does.

A load publishes the posted folder, waits until the samplers run it, and only then gives the
trainer's name to the new version. So after a failure, every name means what it did before.
"""

import asyncio
import logging
import re
from pathlib import Path

from epaup.errors import EpaupError, InputError, NotFoundError, RefusedError
from epaup.names import split_version
from epaup.transport.inference.request import ModelRequest
from epaup_tx.gateway.facts import EngineFlags, ServerFacts
from epaup_tx.gateway.pool import Pool
from epaup_tx.gateway.sampling import Aimed
from epaup_tx.publisher import Published, Publisher
from epaup_tx.reduce.budget import Budget

log = logging.getLogger("epaup.gateway")

_NUMBER_IN_NAME = re.compile(r"(?:-v|step[-_]?)([0-9]{1,12})$")  # As in trl-policy-v12.
_NUMBER_IN_PATH = re.compile(r"(?:step|checkpoint)[-_]([0-9]{1,12})")


class Policy:
    def __init__(self, name: str, publisher: Publisher, pool: Pool, flags: EngineFlags) -> None:
        self.name = name
        self.versions: dict[str, int] = {}
        """By the trainer's name for each."""
        self._publisher = publisher
        self._pool = pool
        self._flags = flags
        self._latest: int | None = None
        self._loads = 0
        self._one_load_at_a_time = asyncio.Lock()

    async def facts(self) -> ServerFacts:
        await self._pool.wait_until_up()
        return ServerFacts(self._pool.samplers, self._flags)

    async def aim(self, request: ModelRequest) -> Aimed:
        """Pin a request to the version that its model means now."""
        label = request.model
        version = self._version_of(label)
        if version is not None:
            return Aimed(request.with_fields(model=f"{self.name}@{version}"), label, version)
        if label == (await self.facts()).base_name:
            return Aimed(request, label, None)
        raise NotFoundError(f"no adapter is loaded as {label!r:.80}", "GET /v1/models")

    async def load(self, lora_name: object, lora_path: object) -> Published:
        if not (lora_name and isinstance(lora_name, str) and isinstance(lora_path, str)):
            raise InputError("a load needs lora_name and lora_path")
        async with self._one_load_at_a_time:
            facts = await self.facts()
            if lora_name == facts.base_name:
                raise InputError(
                    f"{lora_name!r} is the base model", "give the adapter another name"
                )
            labels = {"step": _step(lora_name, lora_path, default=self._loads)}
            try:
                published = await asyncio.to_thread(self._publish, lora_path, facts.dtype, labels)
                await self._roll_out(published)
            except (NotFoundError, RefusedError) as error:
                # A trainer takes a 404 to mean that the server cannot load adapters at all.
                raise InputError(error.message, error.hint) from None
            self.versions[lora_name] = published.version
            self._latest = published.version
            self._loads += 1
            self._pool.forget_versions(keep=set(self.versions.values()))
        self._log_load(lora_name, published, facts.dtype)
        return published

    def unload(self, lora_name: object) -> None:
        """The samplers drop a version by themselves, once it leaves their --keep-versions."""
        if not isinstance(lora_name, str) or self.versions.pop(lora_name, None) is None:
            raise NotFoundError(f"no adapter is loaded as {lora_name!r:.80}")

    def _version_of(self, model: str) -> int | None:
        if model in self.versions:
            return self.versions[model]
        if model == self.name:
            return self._latest
        if model.startswith(f"{self.name}@"):
            return split_version(model)[1]
        return None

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

    async def _roll_out(self, published: Published) -> None:
        try:
            await self._pool.wait_until_running(published.version, published.digest, self._latest)
        except RefusedError:
            if self._latest not in (None, published.version):
                await asyncio.to_thread(self._roll_back)
            raise

    def _roll_back(self) -> None:
        """So that no sampler stays on a version that another refused."""
        try:
            self._publisher.rollback(self.name, to=self._latest)
        except EpaupError as error:
            log.warning("could not go back to %s@%s: %s", self.name, self._latest, error.line)

    def _log_load(self, lora_name: str, published: Published, dtype: str | None) -> None:
        log.info(
            "%s is %s@%d: %d bytes", lora_name, self.name, published.version, published.wire_bytes
        )
        if dtype is None and self._loads == 1:
            log.info("adapters go as they were saved; give the samplers' --dtype to send less")


def _step(lora_name: str, lora_path: str, default: int) -> str:
    """The trainer's own number for a load, if it gives one."""
    numbers = _NUMBER_IN_NAME.findall(lora_name) or _NUMBER_IN_PATH.findall(lora_path)
    return numbers[-1] if numbers else str(default)
