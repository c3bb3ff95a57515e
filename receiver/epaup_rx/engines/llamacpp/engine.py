"""A running llama-server cannot load a file, so each load starts its successor.

The successor has every loaded adapter, and takes their requests once the new one has passed its
probe. The old server ends with its last answer. However many adapters there are, the base is
therefore in memory once, and twice during a change.

Each load builds on the one before it, so loads do not overlap. The lock guards the tables of
servers against the threads that answer, and is never held while a server starts.
"""

import asyncio
import shutil
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from epaup.base.view import EMBEDDING, HEAD
from epaup.codec.expand import Embedding
from epaup.errors import InputError, RefusedError, UnavailableError
from epaup.formats.chat import ChatFormat
from epaup.system.threads import Workers
from epaup.transport.inference.client import Response
from epaup.transport.inference.request import ModelRequest
from epaup.transport.inference.routes import OPENAI_ROUTES
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.checks.probe import Prober, Subject, make_trial
from epaup_rx.engines.checks.questions import ABOUT_TEXT, Ask, Question
from epaup_rx.engines.checks.structure import EngineNeeds
from epaup_rx.engines.checks.vetting import Vetted, Vetter
from epaup_rx.engines.convert.peft_folder import link_or_copy
from epaup_rx.engines.llamacpp.model import GgufModel, write_adapter
from epaup_rx.engines.llamacpp.server import Server
from epaup_rx.engines.own_chat import OwnChat, read_own_chat
from epaup_rx.engines.protocol import Answer, Endpoint, EngineFacts, StoredRelease
from epaup_rx.engines.remote import ASK_SECONDS, LOAD_SECONDS


@dataclass(frozen=True, eq=False)
class GgufAdapter:
    vetted: Vetted
    file: Path
    untied: Path | None
    """The copy of the base that it needs, if it adapts one half of a tied embedding and head."""
    trials: Mapping[str, Path]
    """By kind of module. Only the server that was started for it has them."""
    chat: OwnChat
    engine_name: str = ""

    @property
    def label(self) -> str:
        return self.vetted.release.label

    @property
    def detail(self) -> str:
        return f"llama.cpp, {self.vetted.structure.verdict}{self.chat.remark}"


class LlamaCpp:
    routes = (*OPENAI_ROUTES, "/tokenize", "/detokenize")

    def __init__(self, model: Path, allow_base_mismatch: bool) -> None:
        self._model = GgufModel(model)
        program = shutil.which("llama-server")
        if not program:
            raise InputError(
                "llama-server is not on the PATH", "install llama.cpp, or add its folder to PATH"
            )
        self._program = program
        self._vetter = Vetter(EngineNeeds("llama.cpp"), self._model.base, allow_base_mismatch)
        self._prober = Prober()
        self._chat_check = _ChatCheck()
        self._starting_base = threading.Lock()
        self._base_starter = Workers(1, "epaup-llama")
        self._lock = threading.Lock()
        self._servers: set[Server] = set()
        self._answering: Counter[Server] = Counter()
        self._server_of: dict[GgufAdapter | None, Server] = {}  # None stands for the base model.

    def embedding(self) -> Embedding | None:
        return self._model.base.embedding

    def check_base(self, base: Base) -> None:
        self._vetter.check_base(base)

    def facts(self) -> EngineFacts:
        return EngineFacts(self._model.base.names[0], str(self._model.path))

    def load(self, release: StoredRelease) -> GgufAdapter:
        vetted = self._vetter.vet(release)
        others = self._adapters()
        release.derived.mkdir(parents=True, exist_ok=True)
        untied = self._untie(vetted, others)
        file = release.derived / "adapter.gguf"
        write_adapter(vetted.updates(), self._model, file)
        trials = self._write_trials(vetted)
        model = untied or _untied_copy(others) or self._model.path
        files = [*(each.file for each in others), file, *trials.values()]
        server = Server(self._program, model, files)
        with server.starting():
            chat = self._chat_check.compare(release, server)
        loaded = GgufAdapter(vetted, file, untied, trials, chat)
        with self._lock:
            self._servers.add(server)
            self._server_of[loaded] = server
        return loaded

    def probe(self, loaded: GgufAdapter) -> None:
        server = self._server_of[loaded]
        subject = Subject(
            adapter=partial(_ask, server, loaded.file),
            base=partial(_ask, server, None),
            trial=partial(_trial, server, loaded),
            how_to_enable=lambda kind: "serve it with vLLM or --model",
        )
        self._prober.probe(loaded.vetted, subject)
        with self._lock:
            for each in self._server_of:
                if each is None or each.file in server.adapters:
                    self._server_of[each] = server
            self._stop_idle()

    def unload(self, loaded: GgufAdapter) -> None:
        """A server reads its adapters once, as it starts."""
        with self._lock:
            self._server_of.pop(loaded, None)
            self._stop_idle()

    def lost(self, loaded: Collection[GgufAdapter]) -> list[GgufAdapter]:
        with self._lock:
            routes = self._server_of.items()
            self._server_of = {each: server for each, server in routes if server.running}
            self._stop_idle()
            return [each for each in loaded if each not in self._server_of]

    async def answer(
        self, loaded: GgufAdapter | None, endpoint: Endpoint, request: dict[str, Any]
    ) -> Answer:
        return await self.relay(loaded, ModelRequest.of(f"/v1/{endpoint}", request))

    async def relay(self, loaded: GgufAdapter | None, request: ModelRequest) -> Answer:
        if loaded:
            loaded.chat.check(request)
        elif None not in self._server_of:
            await asyncio.wrap_future(self._base_starter.submit(self._serve_base))
        label = loaded.label if loaded else request.model
        with self._lock:
            server = self._server_of.get(loaded)
            if server is None:
                raise UnavailableError(
                    f"llama-server has stopped, and {label} is being loaded anew",
                    "try again in a few seconds",
                )
            self._answering[server] += 1
        request = request.with_fields(lora=server.choice(loaded.file if loaded else None))
        if request.get("cache_salt"):  # llama-server has no salt, so keys would share its cache.
            request = request.with_fields(cache_prompt=False)
        return await server.upstream.forward(request, label, partial(self._answered, server))

    def close(self) -> None:
        with self._lock:
            self._server_of.clear()
            servers = list(self._servers)
        for server in servers:
            server.stop()
            server.join()
            server.upstream.close()

    def _adapters(self) -> list[GgufAdapter]:
        with self._lock:
            return [each for each in self._server_of if each]

    def _serve_base(self) -> None:
        """Let the oldest adapter's server answer for the base, or else start one with none."""
        with self._starting_base:
            with self._lock:
                if self._server_of:
                    self._server_of.setdefault(None, next(iter(self._server_of.values())))
                    return
            server = Server(self._program, self._model.path, [])
            with server.starting(), self._lock:
                self._servers.add(server)
                self._server_of[None] = server

    def _write_trials(self, adapter: Vetted) -> dict[str, Path]:
        trials = {}
        for number, kind in enumerate(self._prober.trials_needed(adapter)):
            updates = adapter.updates()
            tried = {each.name: updates[each.name] for each in adapter.structure.kinds[kind]}
            trials[kind] = adapter.release.derived / f"trial-{number}.gguf"
            write_adapter(make_trial(tried, kind), self._model, trials[kind])
        return trials

    def _untie(self, adapter: Vetted, others: list[GgufAdapter]) -> Path | None:
        if not self._model.tied or {EMBEDDING, HEAD}.isdisjoint(adapter.structure.kinds):
            return None
        if not self._model.can_untie:
            raise RefusedError(
                f"{adapter.release.label} adapts the embedding or the head, "
                f"which llama.cpp cannot tell apart in {self._model.path.name}",
                "serve it with vLLM or `epaup-rx serve --model BASE`",
            )
        copy = adapter.release.derived / "untied.gguf"
        existing = _untied_copy(others)
        if existing == copy:
            return copy
        draft = copy.with_suffix(".partial")
        draft.unlink(missing_ok=True)
        if existing:
            link_or_copy(existing, draft)
        else:
            self._model.write_untied(draft)
        return draft.replace(copy)

    def _answered(self, server: Server) -> None:
        with self._lock:
            self._answering[server] -= 1
            self._stop_idle()

    def _stop_idle(self) -> None:
        """Call it with the lock held."""
        for server in self._servers.difference(self._server_of.values()):
            if not self._answering[server]:
                server.stop()
                server.upstream.close()
                if not server.running:
                    self._servers.remove(server)
                    del self._answering[server]


def _untied_copy(adapters: list[GgufAdapter]) -> Path | None:
    return next((each.untied for each in adapters if each.untied), None)


def _trial(
    server: Server, loaded: GgufAdapter, kind: str, is_active: bool
) -> AbstractContextManager[Ask]:
    return nullcontext(partial(_ask, server, loaded.trials[kind] if is_active else None))


def _ask(server: Server, adapter: Path | None, question: Question) -> Response:
    # It reports no probabilities for half a character. The bias does not change them.
    request = {**question.body, "lora": server.choice(adapter), "logit_bias": [["a", 1000]]}
    return server.upstream.call(question.route, request, timeout=LOAD_SECONDS)


class _ChatCheck:
    """Every server has the same model and options, so each question is asked only once."""

    def __init__(self) -> None:
        self._served: ChatFormat | None = None
        self._ends_answers: dict[int, bool] = {}

    def compare(self, release: StoredRelease, server: Server) -> OwnChat:
        """The result refuses chats if the server would not answer them as the adapter expects."""
        if self._served is None:
            self._served = _served_format(server)
        chat = read_own_chat(release.label, release.path, self._served)
        if chat.templates:
            return chat.refusing(
                "its chat template is not llama-server's",
                "name its template's file in LLAMA_ARG_CHAT_TEMPLATE_FILE, for all adapters",
            )
        for name, text in chat.special_tokens.items():
            if name in self._served.templates["default"]:
                return chat.refusing(
                    f"llama-server's template would not use its {name}, {text!r}",
                    "serve it with vLLM or --model",
                )
        for token in sorted(chat.end_tokens):
            if token not in self._ends_answers:
                self._ends_answers[token] = _ends_an_answer(server, token)
            if not self._ends_answers[token]:
                return chat.refusing(
                    f"llama-server would not stop at its end token, {token}",
                    "serve it with vLLM or --model",
                )
        return chat


def _served_format(server: Server) -> ChatFormat:
    settings = server.upstream.call("/props", timeout=ASK_SECONDS).json()
    templates = {
        "default": settings.get("chat_template", ""),
        "tool_use": settings.get("chat_template_tool_use", ""),
    }
    special_tokens = {name: settings.get(name, "") for name in ("bos_token", "eos_token")}
    return ChatFormat(templates, special_tokens)


def _ends_an_answer(server: Server, token: int) -> bool:
    """It stops at more tokens than the GGUF names, so it is made to say this one."""
    options = {"max_tokens": 2, "logit_bias": [[token, 1000]], "lora": server.choice(None)}
    request = {**ABOUT_TEXT.body, **options}
    response = server.upstream.call(ABOUT_TEXT.route, request, timeout=LOAD_SECONDS)
    return bool(response.json()["choices"][0]["finish_reason"] == "stop")
