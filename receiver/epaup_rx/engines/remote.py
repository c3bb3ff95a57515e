"""An engine that runs as a server of its own, and loads PEFT folders by path over HTTP.

A load lists the server's models, vets the release, fills a folder and asks the server to read it.
The server never sees a release's own folder, only one of hard links that belongs to this class.
It may read that again long after loading, and vLLM dies if it is gone. So `lost` deletes a folder
only once the server has dropped the name and no request on it is left.

Calls for different releases may overlap. What was learned of the server is kept in a `_Run`,
which is replaced when the server restarts, since its model and its flags may have changed.
"""

import hashlib
import logging
import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from epaup.base.view import BaseView
from epaup.codec.expand import Embedding
from epaup.errors import RefusedError, UnavailableError
from epaup.lora import Module
from epaup.transport.inference.client import Response, complaint
from epaup.transport.inference.request import ModelRequest
from epaup.transport.inference.routes import OPENAI_ROUTES
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.checks.describe import describe_base
from epaup_rx.engines.checks.probe import Prober, Subject, make_trial
from epaup_rx.engines.checks.questions import Ask, Question, ask_server, takes_templates
from epaup_rx.engines.checks.structure import EngineNeeds, Structure
from epaup_rx.engines.checks.vetting import Vetted, Vetter
from epaup_rx.engines.convert.low_rank import Updates
from epaup_rx.engines.convert.peft_folder import fill_folder
from epaup_rx.engines.folders import Claim, EngineFolders
from epaup_rx.engines.forms import Form, peft_form
from epaup_rx.engines.own_chat import OwnChat, read_own_chat, refuse_clients_template
from epaup_rx.engines.protocol import Answer, Endpoint, EngineFacts, StoredRelease
from epaup_rx.engines.upstream import Upstream

log = logging.getLogger("epaup.engine")

TIDY_SECONDS, ASK_SECONDS, LOAD_SECONDS = 2.0, 10.0, 120.0
"""How long we wait for a call that only tidies up, for a fact, and for a load or a probe."""

_PASSING = re.compile(r"memory|timed? ?out|EngineDead|EngineCore|incomplete unload", re.I)
_SET_UP = re.compile(r"not enabled|data-parallel replicas")
_UNSEEN = re.compile(r"No adapter found|No such file|Permission denied|Repo id must", re.I)


@dataclass(eq=False)
class _Run:
    """What is known of the server from one start to the next."""

    base: BaseView
    facts: EngineFacts
    vetter: Vetter
    forms: WeakKeyDictionary[Structure, Form] = field(default_factory=WeakKeyDictionary)
    probers: dict[str, Prober] = field(default_factory=lambda: defaultdict(Prober))
    """By route, since what one of a server's loaders applies says nothing of another."""
    half_unloaded: set[str] = field(default_factory=set)
    """Names whose unload failed. The server may list them no longer, and still hold them."""
    takes_templates: bool | None = None
    is_in_doubt: bool = False
    """It was unreachable, or lacked the route for loading."""

    def goes_on(self, source: str, name: str, loaded: set[Claim], listed: set[str]) -> bool:
        """Whether the server that now has this base, and lists these names, is still this run."""
        if (self.facts.base_root, self.facts.base_name) != (source, name):
            return False
        if loaded:
            return any(claim.name in listed for claim in loaded)
        return not self.is_in_doubt  # With nothing loaded, a restart leaves no other sign.


@dataclass(frozen=True, eq=False)
class RemoteAdapter:
    claim: Claim
    engine_name: str
    detail: str
    vetted: Vetted
    form: Form
    chat: OwnChat
    run: _Run

    @property
    def name(self) -> str:
        """What the server lists it as, and the name of its folder."""
        return self.claim.name

    @property
    def label(self) -> str:
        return self.vetted.release.label


class RemoteEngine:
    """A subclass gives the server's name and routes, and overrides what it does differently."""

    kind: ClassVar[str]
    """As in `--engine KIND=URL` and `epaup.lora.compatibility`."""
    load_route: str
    unload_route: ClassVar[str]
    set_up: ClassVar[str]
    """How to start the server so that it loads adapters."""
    routes: Collection[str] = OPENAI_ROUTES
    """Those on which it applies the adapter that a request names."""
    takes_stop_tokens: ClassVar[bool] = False
    """Whether a request can have `stop_token_ids`."""
    concurrent = True

    def __init__(
        self, server: Upstream, folder: Path, seen_as: PurePosixPath, allow_base_mismatch: bool
    ) -> None:
        """`seen_as` is where the server finds `folder`."""
        self.server = server
        self._folders = EngineFolders(folder, seen_as)
        self._allow_base_mismatch = allow_base_mismatch
        self._describing = threading.Lock()
        self._run: _Run | None = None

    # What a subclass may override.

    def request_name(self, base: str, name: str) -> str:
        """The `model` of a request for an adapter."""
        return name

    def base_source(self, card: Mapping[str, Any]) -> str:
        """The path or Hub id that the server was started on."""
        return str(card.get("root") or card["id"])

    def more_facts(self, facts: EngineFacts) -> EngineFacts:
        """Add what the server tells elsewhere than in its list of models."""
        return facts

    def base_changes(self) -> tuple[str | None, Mapping[str, Any] | None]:
        """The base's revision and the overrides of its config, as far as `more_facts` learned."""
        return None, None

    def module_name(self, base: BaseView, name: str) -> str:
        """What the server calls a module."""
        return name

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        """Modules that the server needs a LoRA on, beside these."""
        return ()

    def lay_out(self, base: BaseView, updates: Updates) -> Updates:
        """The same updates, as the server's own form of the base needs them. May refuse."""
        return updates

    def load_options(self, base: BaseView, modules: Sequence[Module]) -> dict[str, Any]:
        """What a load must say beside the adapter's name and path."""
        return {}

    def choose_form(self, base: BaseView, adapter: Vetted) -> Form:
        """How the server gets this adapter, and every other of its structure. May refuse."""
        options = self.load_options(base, adapter.structure.modules)
        return peft_form(adapter, partial(self.lay_out, base), load_options=options)

    def is_fault_of(self, adapter: Vetted, response: Response) -> bool:
        """Whether a failed load shows that this adapter can never be loaded, as the server is."""
        return response.status_code in (400, 422) and not _PASSING.search(response.text)

    def how_to_enable(self, kind: str) -> str:
        """What to tell the operator about a kind of module that the server ignores."""
        return "check that it supports LoRA on such modules"

    def finished_with(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        """Of names dropped so many seconds ago, those whose folder it will not read again."""
        return dropped

    # What the receiver and the front call.

    def embedding(self) -> Embedding | None:
        try:
            return self._look()[0].base.embedding
        except UnavailableError:
            return None

    def check_base(self, base: Base) -> None:
        if not self._allow_base_mismatch:
            self._look()[0].vetter.check_base(base)

    def facts(self) -> EngineFacts | None:
        return self._run.facts if self._run else None

    def load(self, release: StoredRelease) -> RemoteAdapter:
        run, listed = self._look()
        vetted = run.vetter.vet(release)
        chat = self._own_chat(run, release)
        if vetted.structure not in run.forms:
            run.forms[vetted.structure] = self.choose_form(run.base, vetted)
        form = run.forms[vetted.structure]
        # Caches go by name, so a name must never mean other files, nor be another store's.
        unique = hashlib.sha256(f"{release.digest} {form} {self._folders.seen_as}".encode())
        claim = self._folders.claim(f"{release.label}-{unique.hexdigest()[:12]}")
        try:
            fill_folder(self._folders.root / claim.name, form.files(vetted))
            # An earlier receiver may have loaded it, and until the claim it could be tidied away.
            if claim.name not in listed or claim.name not in self._list_models()[1]:
                self._add(vetted, form, claim.name)
        except BaseException:
            self._folders.release(claim)
            raise
        claim.is_loaded = True
        engine_name = self.request_name(run.facts.base_name, claim.name)
        detail = f"{self.kind}, {form}{chat.remark}"
        return RemoteAdapter(claim, engine_name, detail, vetted, form, chat, run)

    def probe(self, loaded: RemoteAdapter) -> None:
        subject = Subject(
            adapter=partial(self._ask, loaded.engine_name),
            base=partial(self._ask, loaded.run.facts.base_name),
            trial=partial(self._trial, loaded.run.facts.base_name, loaded.vetted, loaded.form),
            how_to_enable=self.how_to_enable,
        )
        loaded.run.probers[loaded.form.route].probe(loaded.vetted, subject)

    def unload(self, loaded: RemoteAdapter) -> None:
        self._folders.release(loaded.claim)
        self._drop(loaded.name)

    def lost(self, loaded: Collection[RemoteAdapter]) -> list[RemoteAdapter]:
        run, listed = self._look()
        gone = [each for each in loaded if each.name not in listed or each.run is not run]
        for each in gone:
            self._folders.release(each.claim)
        try:
            self._tidy(run, listed)
        except UnavailableError as error:
            log.debug("old folders stay for now: %s", error.message)
        return gone

    async def answer(
        self, loaded: RemoteAdapter | None, endpoint: Endpoint, request: dict[str, Any]
    ) -> Answer:
        return await self.relay(loaded, ModelRequest.of(f"/v1/{endpoint}", request))

    async def relay(self, loaded: RemoteAdapter | None, request: ModelRequest) -> Answer:
        refuse_clients_template(request)
        if loaded is None:
            return await self.server.forward(request, request.model)
        request = loaded.chat.apply(request).with_fields(model=loaded.engine_name)
        return await self.server.forward(request, loaded.label)

    def close(self) -> None:
        """What is loaded stays, for the server's direct users and the next receiver."""
        self.server.close()

    # Learning what the server runs.

    def _look(self) -> tuple[_Run, set[str]]:
        """The server's present run, and the names that it lists from our folder."""
        loaded_before = self._folders.loaded()
        try:
            card, listed = self._list_models()
        except UnavailableError:
            if self._run:
                self._run.is_in_doubt = True
            raise
        source = self.base_source(card)
        with self._describing:
            loaded = loaded_before & self._folders.loaded()
            if self._run and self._run.goes_on(source, card["id"], loaded, listed):
                self._run.is_in_doubt = False
            else:
                self._run = self._describe(card, source)
                for claim in loaded:
                    claim.is_loaded = False
            return self._run, listed

    def _list_models(self) -> tuple[dict[str, Any], set[str]]:
        response = self.server.call("/v1/models", timeout=ASK_SECONDS)
        seen_as = self._folders.seen_as
        try:
            cards = response.json()["data"]
            base = next(card for card in cards if card["id"] and not card.get("parent"))
            roots = {card["id"]: card.get("root") for card in cards if card is not base}
            ours = {name for name, root in roots.items() if root == str(seen_as / name)}
        except (ValueError, LookupError, TypeError, StopIteration):
            raise UnavailableError(
                f"{self.server.title} lists no model at /v1/models: {complaint(response)}",
                f"check that the URL is that of a {self.kind} server",
            ) from None
        return base, ours

    def _describe(self, card: Mapping[str, Any], source: str) -> _Run:
        facts = self.more_facts(EngineFacts(card["id"], source, card.get("max_model_len")))
        base = describe_base(source, card["id"], *self.base_changes())
        needs = EngineNeeds(self.kind, partial(self.module_name, base), self.needs_zeros)
        vetter = Vetter(needs, base, self._allow_base_mismatch)
        return _Run(base, facts, vetter)

    def _own_chat(self, run: _Run, release: StoredRelease) -> OwnChat:
        chat = read_own_chat(release.label, release.path, run.base.chat)
        if chat.templates and run.takes_templates is None:
            run.takes_templates = takes_templates(partial(self._ask, run.facts.base_name))
        if chat.templates and not run.takes_templates:
            hint = "start the engine with --trust-request-chat-template and no --chat-template"
            if not run.base.config:
                hint += ", or if it is the base's, let the receiver read the base's files"
            chat = chat.refusing(f"{self.kind} does not take its chat template", hint)
        if chat.end_tokens and not self.takes_stop_tokens:
            chat = replace(chat, end_tokens=frozenset()).refusing(
                f"{self.kind} does not take its end tokens", "serve it with vLLM or --model"
            )
        return chat

    # Loading and unloading.

    def _add(self, adapter: Vetted, form: Form, name: str) -> None:
        path = str(self._folders.seen_as / name)
        body = {"lora_name": name, "lora_path": path, **form.load_options}
        response = self.server.call(self.load_route, body, timeout=LOAD_SECONDS)
        if response.is_success or re.search(r"already (been )?loaded", response.text):
            return
        said = complaint(response)
        problem = f"{self.server.title} did not load {adapter.release.label}: {said}"
        if _UNSEEN.search(said):
            hint = (
                f"let it read {self._folders.root}, and give --engine-path-map STORE=MOUNT "
                "if it sees the store at another path"
            )
        elif response.status_code in (404, 405) or _SET_UP.search(said):
            hint = self.set_up
            if self._run:
                self._run.is_in_doubt = True  # It may have come back with other routes.
        elif self.is_fault_of(adapter, response):
            raise RefusedError(problem, "change the adapter, or the engine's LoRA settings")
        else:
            hint = "read its log"
            self._ask_to_unload(name)  # What is half there can block the next try.
        raise UnavailableError(problem, hint)

    @contextmanager
    def _trial(
        self, base_name: str, adapter: Vetted, form: Form, kind: str, is_active: bool
    ) -> Iterator[Ask]:
        files = form.convert(make_trial(adapter.updates(), kind, is_active))
        claim = self._folders.claim(f"{adapter.release.label}-trial-{secrets.token_hex(8)}")
        try:
            fill_folder(self._folders.root / claim.name, files)
            self._add(adapter, form, claim.name)
            yield partial(self._ask, self.request_name(base_name, claim.name))
        finally:
            self._folders.release(claim)
            self._drop(claim.name)

    def _ask(self, model: str, question: Question) -> Response:
        return ask_server(self.server, model, question, LOAD_SECONDS)

    def _drop(self, name: str) -> bool:
        """Never waits long and never fails: `_tidy` finishes what this leaves."""
        with self._folders.removing(name) as is_free:
            return not is_free or self._ask_to_unload(name)

    def _ask_to_unload(self, name: str) -> bool:
        """Whether the server answered."""
        try:
            response = self.server.call(
                self.unload_route, {"lora_name": name}, timeout=TIDY_SECONDS
            )
        except UnavailableError as error:
            log.debug("%s is to be unloaded later: %s", name, error.message)
            return False
        is_gone = response.status_code in (200, 404) or "not exist" in response.text
        if self._run and is_gone:
            self._run.half_unloaded.discard(name)
        elif self._run:
            self._run.half_unloaded.add(name)
        return True

    def _tidy(self, run: _Run, listed: set[str]) -> None:
        """Unload what we no longer use, an earlier receiver's too, and delete what is safe to."""
        for name in listed | run.half_unloaded:
            if not self._drop(name):
                break
        unused = self._folders.unused(listed)
        if unused:
            for name in self.finished_with(unused, run.facts.base_name):
                self._folders.delete(name)
