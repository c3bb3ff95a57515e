"""A running llama-server cannot load a file, so each load starts its successor.

The successor has every loaded adapter, and takes their requests once the new one has passed its
probe. The old server ends with its last answer. However many adapters there are, the base is
therefore in memory once, and twice during a change.
"""

import shutil
import threading
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from epaup.codec.expand import Embedding
from epaup.errors import InputError, RefusedError, UnavailableError
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.checks import probe
from epaup_rx.engines.checks.vetting import EMBEDDING, HEAD, Vetted, check_identity, vet
from epaup_rx.engines.convert import link_or_copy
from epaup_rx.engines.llamacpp.adapter import write_adapter
from epaup_rx.engines.llamacpp.model import GgufModel
from epaup_rx.engines.llamacpp.server import Server
from epaup_rx.engines.protocol import Answer, Endpoint, StoredRelease
from epaup_rx.engines.upstream import complaint

_PROBE_SECONDS = 120.0


@dataclass(frozen=True, eq=False)
class GgufAdapter:
    label: str
    file: Path
    untied: Path | None
    """The copy of the base that it needs, if it adapts one half of a tied embedding and head."""
    vetted: Vetted
    engine_name: str = ""
    detail: str = "llama.cpp, converted exactly: to GGUF"


class LlamaCpp:
    def __init__(self, model: Path, allow_base_mismatch: bool) -> None:
        self._model, self._allow_base_mismatch = GgufModel(model), allow_base_mismatch
        if not (program := shutil.which("llama-server")):
            raise InputError(
                "llama-server is not on the PATH", "install llama.cpp, or add its folder to PATH"
            )
        self._program = program
        self._prober = probe.Prober()
        self._lock = threading.Lock()
        self._route: dict[GgufAdapter, Server] = {}
        self._servers: dict[Server, list[GgufAdapter]] = {}
        self._answering: Counter[Server] = Counter()

    def embedding(self) -> Embedding | None:
        return self._model.base.embedding

    def check_base(self, base: Base) -> None:
        if not self._allow_base_mismatch:
            check_identity(base, self._model.base)

    def load(self, release: StoredRelease) -> GgufAdapter:
        vetted = vet(release, "llama.cpp", self._model.base, self._allow_base_mismatch)
        release.derived.mkdir(parents=True, exist_ok=True)
        file = release.derived / "adapter.gguf"
        loaded = GgufAdapter(release.label, file, self._untie(release, vetted), vetted)
        write_adapter(vetted, self._model, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)
        adapters = [*self._route, loaded]
        model = next((each.untied for each in adapters if each.untied), self._model.path)
        server = Server(self._program, model, [each.file for each in adapters])
        try:
            server.wait_until_ready()
        except BaseException:
            server.stop()
            server.join()
            raise
        with self._lock:
            self._servers[server], self._route[loaded] = adapters, server
        return loaded

    def probe(self, loaded: GgufAdapter) -> None:
        server = self._route[loaded]
        self._prober.probe(loaded.label, loaded.vetted, partial(self._ask, server, loaded))
        with self._lock:
            self._route.update((a, server) for a in self._servers[server] if a in self._route)
            self._stop_idle()

    def unload(self, loaded: GgufAdapter) -> None:
        """A server reads its adapters once, as it starts."""
        with self._lock:
            self._route.pop(loaded, None)
            self._stop_idle()

    def lost(self, loaded: Collection[GgufAdapter]) -> list[GgufAdapter]:
        with self._lock:
            self._route = {each: server for each, server in self._route.items() if server.running}
            self._stop_idle()
            return [each for each in loaded if each not in self._route]

    async def answer(
        self, loaded: GgufAdapter, endpoint: Endpoint, request: dict[str, Any]
    ) -> Answer:
        with self._lock:
            if not (server := self._route.get(loaded)):
                raise UnavailableError(
                    f"llama-server has stopped, and {loaded.label} is being loaded anew",
                    "try again in a few seconds",
                )
            request = {**request, **self._choose(server, loaded, 1)}
            self._answering[server] += 1
        finished = partial(self._answered, server)
        return await server.upstream.relay(endpoint, request, loaded.label, finished)

    def close(self) -> None:
        with self._lock:
            self._route.clear()
            servers = list(self._servers)
        for server in servers:
            server.stop()
            server.join()
            server.upstream.close()

    def _untie(self, release: StoredRelease, vetted: Vetted) -> Path | None:
        if not self._model.tied or {EMBEDDING, HEAD}.isdisjoint(m.name for m in vetted.modules):
            return None
        if not self._model.can_untie:
            raise RefusedError(
                f"{release.label} adapts the embedding or the head, "
                f"which llama.cpp cannot tell apart in {self._model.path.name}",
                "serve it with vLLM or `epaup-rx serve --model BASE`",
            )
        copy, partial_copy = release.derived / "untied.gguf", release.derived / "untied.partial"
        made = next((each.untied for each in self._route if each.untied), None)
        partial_copy.unlink(missing_ok=True)
        if made is None:
            self._model.write_untied(partial_copy)
        elif made != copy:
            link_or_copy(made, partial_copy)
        return copy if made == copy else partial_copy.replace(copy)

    def _choose(self, server: Server, loaded: GgufAdapter, gain: float) -> dict[str, Any]:
        """The adapters that a request does not list are off. This replaces a client's own list."""
        return {"lora": [{"id": self._servers[server].index(loaded), "scale": gain}]}

    def _ask(self, server: Server, loaded: GgufAdapter, gain: float) -> Any:
        # It reports no probabilities for half a character; the bias does not change them.
        request = {
            **probe.REQUEST,
            **self._choose(server, loaded, gain),
            "logit_bias": [["a", 1000]],
        }
        response = server.upstream.call("/v1/completions", request, timeout=_PROBE_SECONDS)
        if not response.is_success:
            raise UnavailableError(
                f"llama-server failed the probe of {loaded.label}: {complaint(response)}",
                "check the model and any LLAMA_ARG_* variables",
            )
        return response.json()

    def _answered(self, server: Server) -> None:
        with self._lock:
            self._answering[server] -= 1
            self._stop_idle()

    def _stop_idle(self) -> None:
        for server in set(self._servers).difference(self._route.values()):
            if not self._answering[server]:
                server.stop()
                server.upstream.close()
                if not server.running:
                    del self._servers[server], self._answering[server]
