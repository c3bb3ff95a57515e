"""SGLang. It keeps an adapter's weights in memory, and unloads them after their last request."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from epaup.base.view import BaseView
from epaup.errors import RefusedError, UnavailableError
from epaup.lora import Module
from epaup.lora.compatibility import missing_partners
from epaup.transport.inference.client import Response, complaint
from epaup.transport.inference.routes import OPENAI_ROUTES
from epaup_rx.engines import sglang_families
from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.convert.low_rank import Updates
from epaup_rx.engines.remote import ASK_SECONDS, RemoteEngine

# It looks for an adapter's weights in the base's format. These may also reorder q and k.
_FORMATS_WITHOUT_LORA = ("gguf", "mistral")


class Sglang(RemoteEngine):
    kind = "sglang"
    load_route = "/load_lora_adapter"
    unload_route = "/unload_lora_adapter"
    set_up = (
        "start it with --enable-lora --max-lora-rank RANK --lora-target-modules all, "
        "and one data-parallel replica"
    )
    # Its routes for responses, reranking and classifying would answer as the base model.
    routes = (*OPENAI_ROUTES, "/v1/embeddings", "/v1/score", "/tokenize", "/detokenize")
    takes_stop_tokens = True
    _model_info: Mapping[str, Any] = MappingProxyType({})
    """As of the last look at the server, with which every load begins."""

    def request_name(self, base: str, name: str) -> str:
        """Without the colon, any name is answered by the base model."""
        return f"{base}:{name}"

    def base_source(self, card: Mapping[str, Any]) -> str:
        """Its card gives only the served name."""
        self._model_info = self._read("/model_info")
        return str(self._model_info.get("model_path") or card["id"])

    def base_changes(self) -> tuple[str | None, Mapping[str, Any] | None]:
        flags = self._read("/server_info")
        return flags.get("revision"), json.loads(flags.get("json_model_override_args") or "{}")

    def module_name(self, base: BaseView, name: str) -> str:
        return sglang_families.module_name(name)

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        return missing_partners(module.name for module in modules)

    def lay_out(self, base: BaseView, updates: Updates) -> Updates:
        """It chooses its code by the architecture, which it tells even if the base is not here."""
        told = self._model_info
        if told.get("load_format") in _FORMATS_WITHOUT_LORA:
            raise RefusedError(
                f"SGLang loads no adapter on a base in the format {told['load_format']!r}",
                "run it on the base's files in the format of transformers",
            )
        architectures = told.get("architectures") or base.config.get("architectures")
        architecture = str(architectures[0]) if architectures else "this model"
        return sglang_families.lay_out(architecture, base, updates)

    def is_fault_of(self, adapter: Vetted, response: Response) -> bool:
        """Every failure is a 400, so only the one about a rank or a module counts."""
        return "incompatible with the current LoRA memory pool" in response.text

    def how_to_enable(self, kind: str) -> str:
        """It would not have loaded the adapter if --lora-target-modules lacked that module."""
        return "SGLang has no LoRA for that module of this model: serve it with vLLM or --model"

    def _read(self, route: str) -> Mapping[str, Any]:
        """What it says of its model or its flags. Empty if it has no such route."""
        response = self.server.call(route, timeout=ASK_SECONDS)
        if response.status_code == 404:
            return {}
        with suppress(ValueError, TypeError):
            if "model_path" in (told := dict(response.json())):
                return told
        raise UnavailableError(
            f"{self.server.title} does not name its model: {complaint(response)}", "read its log"
        )
