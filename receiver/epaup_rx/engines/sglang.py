"""SGLang. It keeps an adapter's weights in memory, and unloads them after their last request."""

from collections.abc import Mapping, Sequence
from typing import Any

from epaup.errors import UnavailableError
from epaup.lora import Module
from epaup.lora.compatibility import missing_partners
from epaup.transport.inference.client import Response, complaint
from epaup.transport.inference.routes import OPENAI_ROUTES
from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.remote import ASK_SECONDS, RemoteEngine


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

    def request_name(self, base: str, name: str) -> str:
        """Without the colon, any name is answered by the base model."""
        return f"{base}:{name}"

    def base_source(self, card: Mapping[str, Any]) -> str:
        """Its card gives only the served name."""
        response = self.server.call("/model_info", timeout=ASK_SECONDS)
        if response.status_code == 404:
            return str(card["id"])
        try:
            return str(response.json()["model_path"])
        except (ValueError, LookupError, TypeError):
            raise UnavailableError(
                f"{self.server.title} does not name its model: {complaint(response)}",
                "read its log",
            ) from None

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        return missing_partners(modules)

    def is_fault_of(self, adapter: Vetted, response: Response) -> bool:
        """Every failure is a 400, so only the one about a rank or a module counts."""
        return "incompatible with the current LoRA memory pool" in response.text

    def how_to_enable(self, kind: str) -> str:
        return f"add {kind.rpartition('.')[2]} to SGLang's --lora-target-modules"
