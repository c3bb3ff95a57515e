"""SGLang. It keeps an adapter's weights in memory, and unloads them after their last request."""

from collections.abc import Mapping, Sequence
from typing import Any

from epaup.lora import Module
from epaup.lora.compatibility import missing_partners
from epaup_rx.engines.remote import ASK_SECONDS, RemoteEngine


class Sglang(RemoteEngine):
    kind = "sglang"
    load_route, unload_route = "/load_lora_adapter", "/unload_lora_adapter"
    set_up = (
        "start it with --enable-lora --max-lora-rank RANK --lora-target-modules all, "
        "and one data-parallel replica"
    )

    def request_name(self, base: str, name: str) -> str:
        """Without the colon, any name is answered by the base model."""
        return f"{base}:{name}"

    def base_source(self, card: Mapping[str, Any]) -> str:
        """Its card gives only the served name."""
        response = self.server.call("/model_info", timeout=ASK_SECONDS)
        return str(response.json()["model_path"] if response.is_success else card["id"])

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        return missing_partners(modules)
