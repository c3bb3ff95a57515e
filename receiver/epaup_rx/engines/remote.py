"""An engine that runs as a server of its own, and loads PEFT folders by path over HTTP.

The server never sees a release's folder, only one of hard links that belongs to this class.
A server may read it again long after loading, and vLLM dies if it is gone, so it is deleted
only once the server has dropped the name and no request on it is left.
"""

import asyncio
import hashlib
import logging
import re
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import httpx

from epaup.codec.expand import Embedding
from epaup.errors import RefusedError, UnavailableError
from epaup.lora import Module
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.checks import probe
from epaup_rx.engines.checks.describe import describe_base
from epaup_rx.engines.checks.vetting import ServedBase, Vetted, check_identity, vet
from epaup_rx.engines.convert import stage
from epaup_rx.engines.protocol import Answer, Destination, Endpoint, EngineFacts, StoredRelease
from epaup_rx.engines.upstream import Upstream, complaint

log = logging.getLogger("epaup.engine")

TIDY_SECONDS, ASK_SECONDS, LOAD_SECONDS = 2.0, 10.0, 120.0
"""How long we wait for a call that only tidies up, for a fact, and for a load or its probe."""

_PASSING = re.compile(r"out of memory|timed? ?out|EngineDead|EngineCore|incomplete unload", re.I)
_SET_UP = re.compile(r"not enabled|data-parallel replicas")
_UNSEEN = re.compile(r"No adapter found|No such file|Permission denied|Repo id must", re.I)


@dataclass(frozen=True, eq=False)
class RemoteAdapter:
    label: str
    name: str
    """What the server lists it as, and the name of its folder."""
    engine_name: str
    detail: str
    vetted: Vetted
    base: ServedBase


class RemoteEngine:
    """A subclass gives the server's name and routes, and overrides what it does differently."""

    kind: ClassVar[str]
    """As in `--engine KIND=URL` and `epaup.support`."""
    load_route: ClassVar[str]
    unload_route: ClassVar[str]
    set_up: ClassVar[str]
    """How to start the server so that it loads adapters."""

    def __init__(
        self, server: Upstream, folder: Path, seen_as: PurePosixPath, allow_base_mismatch: bool
    ) -> None:
        """`seen_as` is where the server finds `folder`."""
        self.server = server
        self._folder, self._seen_as = folder, seen_as
        self._allow_base_mismatch = allow_base_mismatch
        self._base: ServedBase | None = None
        self._prober = probe.Prober()
        self._in_use: set[str] = set()
        self._dropped: dict[str, float] = {}

    def request_name(self, base: str, name: str) -> str:
        """The `model` of a request for an adapter."""
        return name

    def base_source(self, card: Mapping[str, Any]) -> str:
        """The path or Hub id that the server was started on."""
        return str(card.get("root") or card["id"])

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        """Modules that the server needs a LoRA on, beside these."""
        return ()

    def finished_with(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        """Of names dropped so many seconds ago, those whose folder it will not read again."""
        return dropped

    def embedding(self) -> Embedding | None:
        try:
            return self._describe(self._list()[0]).embedding
        except UnavailableError:
            return None

    def check_base(self, base: Base) -> None:
        if not self._allow_base_mismatch:
            check_identity(base, self._describe(self._list()[0]))

    async def facts(self) -> EngineFacts:
        if self._base is None:
            await asyncio.to_thread(lambda: self._describe(self._list()[0]))
        assert self._base
        return EngineFacts((self._base.names[-1],), self._base.names[0])

    def destination(
        self, loaded: RemoteAdapter | None, path: str, body: dict[str, Any]
    ) -> Destination:
        body = {key: value for key, value in body.items() if key != "lora_path"}
        if loaded is None:
            return Destination(self.server, body, body["model"])
        return Destination(self.server, {**body, "model": loaded.engine_name}, loaded.label)

    def load(self, release: StoredRelease) -> RemoteAdapter:
        card, listed = self._list()
        base = self._describe(card)
        vetted = vet(release, self.kind, base, self._allow_base_mismatch)
        # Caches go by name, so a name must never mean other weights, nor be another store's.
        unique = hashlib.sha256(f"{release.digest} {self._seen_as}".encode()).hexdigest()[:12]
        name = f"{release.label}-{unique}"
        request_name, detail = self.request_name(card["id"], name), f"{self.kind}, {vetted.verdict}"
        loaded = RemoteAdapter(release.label, name, request_name, detail, vetted, base)
        self._add(loaded, name, listed=name in listed)
        self._in_use.add(name)
        return loaded

    def probe(self, loaded: RemoteAdapter) -> None:
        self._prober.probe(loaded.label, loaded.vetted, partial(self._ask, loaded))

    def unload(self, loaded: RemoteAdapter) -> None:
        self._in_use.discard(loaded.name)
        self._drop(loaded.name)

    def lost(self, loaded: Collection[RemoteAdapter]) -> list[RemoteAdapter]:
        card, listed = self._list()
        base = self._describe(card)
        gone = [each for each in loaded if each.name not in listed or each.base is not base]
        self._in_use.difference_update(each.name for each in gone)
        if gone and not self._in_use:
            self._base = None  # A restart: there may be another model at the same path.
        try:
            self._tidy(listed, card["id"])
        except UnavailableError as error:
            log.debug("old folders stay for now: %s", error.message)
        return gone

    async def answer(
        self, loaded: RemoteAdapter, endpoint: Endpoint, request: dict[str, Any]
    ) -> Answer:
        request = {**request, "model": loaded.engine_name}
        return await self.server.relay(endpoint, request, loaded.label)

    def close(self) -> None:
        """What is loaded stays, for the server's direct users and the next receiver."""
        self.server.close()

    def _list(self) -> tuple[dict[str, Any], set[str]]:
        """The base's card, and the names of the adapters that came from our folder."""
        response = self.server.call("/v1/models", timeout=ASK_SECONDS)
        try:
            cards = response.json()["data"]
            base = next(card for card in cards if card["id"] and not card.get("parent"))
            ours = {c["id"] for c in cards if c.get("root") == str(self._seen_as / c["id"])}
        except (ValueError, LookupError, TypeError, StopIteration):
            raise UnavailableError(
                f"{self.server.title} lists no model at /v1/models: {complaint(response)}",
                f"check that the URL is that of a {self.kind} server",
            ) from None
        return base, ours

    def _describe(self, card: Mapping[str, Any]) -> ServedBase:
        source, base = self.base_source(card), self._base
        if base is None or (base.names[0], base.names[-1]) != (source, card["id"]):
            base = self._base = describe_base(source, card["id"])
            self._prober = probe.Prober()
        return base

    def _add(self, loaded: RemoteAdapter, name: str, listed: bool, gain: float = 1.0) -> None:
        self._dropped.pop(name, None)
        zeros = self.needs_zeros(loaded.vetted.modules)
        stage(loaded.vetted, self._folder / name, loaded.base, zeros, gain)
        if listed:
            return
        body = {"lora_name": name, "lora_path": str(self._seen_as / name)}
        response = self.server.call(self.load_route, body, timeout=LOAD_SECONDS)
        if not response.is_success and not re.search(r"already (been )?loaded", response.text):
            raise self._load_failure(loaded.label, response)

    def _load_failure(self, label: str, response: httpx.Response) -> Exception:
        """Only a fault of the adapter is a refusal: the others pass once the server is mended."""
        said = complaint(response)
        problem = f"{self.server.title} did not load {label}: {said}"
        if _UNSEEN.search(said):
            return UnavailableError(
                problem,
                f"let it read {self._folder}, and give --engine-path-map STORE=MOUNT "
                "if it sees the store at another path",
            )
        if response.status_code in (404, 405) or _SET_UP.search(said):
            return UnavailableError(problem, self.set_up)
        if _PASSING.search(said) or "json" not in response.headers.get("content-type", ""):
            return UnavailableError(problem, "read its log")
        return RefusedError(problem, "change the adapter, or the engine's LoRA settings")

    def _ask(self, loaded: RemoteAdapter, gain: float) -> Any:
        base = loaded.base.names[-1]
        if gain in (0, 1):
            return self._complete(loaded.engine_name if gain else base, loaded.label)
        name = f"{loaded.name}-probe"
        try:
            self._add(loaded, name, listed=False, gain=gain)
            return self._complete(self.request_name(base, name), loaded.label)
        finally:
            self._drop(name)

    def _complete(self, model: str, label: str) -> Any:
        request = {**probe.REQUEST, "model": model}
        response = self.server.call("/v1/completions", request, timeout=LOAD_SECONDS)
        if response.is_success:
            return response.json()
        if "not JSON compliant" in response.text:
            return probe.NOT_A_NUMBER
        raise UnavailableError(
            f"{self.server.title} failed the probe of {label}: {complaint(response)}",
            "read its log",
        )

    def _drop(self, name: str) -> bool:
        """Never waits long and never fails: `_tidy` finishes what this leaves."""
        try:
            self.server.call(self.unload_route, {"lora_name": name}, timeout=TIDY_SECONDS)
        except UnavailableError as error:
            log.debug("%s is to be unloaded later: %s", name, error.message)
            return False
        return True

    def _tidy(self, listed: set[str], base: str) -> None:
        """Unload what we no longer use, an earlier receiver's too, and delete what is safe to."""
        for name in listed - self._in_use:
            if not self._drop(name):
                break
        now = time.monotonic()
        unlisted = {path.name for path in self._folder.glob("*")} - listed - self._in_use
        self._dropped = {name: self._dropped.get(name, now) for name in unlisted}
        ages = {name: now - since for name, since in self._dropped.items()}
        for name in self.finished_with(ages, base) if ages else ():
            shutil.rmtree(self._folder / name, ignore_errors=True)
