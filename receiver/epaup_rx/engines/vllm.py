"""vLLM: its names for modules, its errors, and what it says of itself."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from epaup.base.view import BaseView
from epaup.errors import UnavailableError
from epaup.lora import Module
from epaup.lora.compatibility import is_in_tower
from epaup.lora.experts import is_fused_experts
from epaup.transport.inference.client import Response
from epaup.transport.inference.routes import INFERENCE_ROUTES
from epaup_rx.engines import vllm_families
from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.convert import experts
from epaup_rx.engines.convert.low_rank import Updates
from epaup_rx.engines.protocol import EngineFacts
from epaup_rx.engines.remote import ASK_SECONDS, RemoteEngine
from epaup_rx.engines.vllm_traffic import Traffic

log = logging.getLogger("epaup.engine")

SETTLE_SECONDS = 5.0
"""For a request that was accepted just before the unload to reach the scheduler."""

_RANK_LIMIT = re.compile(r"greater than max_lora_rank (\d+)")
_EXPERT_RANK_LIMIT = re.compile(r"above the MoE expert LoRA slot rank (\d+)")
_UNEXPECTED_MODULE = re.compile(r"but received \['([\w.]+)")
_VOCABULARY_SIZE = re.compile(r"embedding LoRA size\((\d+)\)")


class Vllm(RemoteEngine):
    kind = "vllm"
    load_route = "/v1/load_lora_adapter"
    unload_route = "/v1/unload_lora_adapter"
    set_up = (
        "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, "
        "and with --api-server-count 1 if it is data parallel"
    )
    routes = INFERENCE_ROUTES
    takes_stop_tokens = True
    _version = vllm_families.NEWEST

    def more_facts(self, facts: EngineFacts) -> EngineFacts:
        """It tells its settings only in its developer mode."""
        said = self.server.call("/version", timeout=ASK_SECONDS)
        self._version = vllm_families.read_version(
            said.json()["version"] if said.is_success else ""
        )
        try:
            response = self.server.call("/server_info?config_format=json", timeout=3 * ASK_SECONDS)
            config = response.json()["vllm_config"]
            return replace(
                facts,
                dtype=config["lora_config"]["lora_dtype"].removeprefix("torch."),
                max_lora_rank=config["lora_config"]["max_lora_rank"],
                max_loras=config["lora_config"]["max_loras"],
                logprobs_mode=config["model_config"].get("logprobs_mode"),
            )
        except (UnavailableError, ValueError, LookupError, TypeError) as error:
            log.debug("%s does not tell its settings: %r", self.server.title, error)
            return facts

    def module_name(self, base: BaseView, name: str) -> str:
        return vllm_families.module_name(base.config, name)

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        return experts.missing_projections([module.name for module in modules])

    def lay_out(self, base: BaseView, updates: Updates) -> Updates:
        updates = experts.complete_fused(vllm_families.correct(base.config, self._version, updates))
        if vllm_families.reads_fused_experts(base.config, self._version):
            return updates
        return experts.split_fused(updates, vllm_families.expert_projections(base.config))

    def load_options(self, base: BaseView, modules: Sequence[Module]) -> dict[str, Any]:
        """It takes our word for the layout."""
        has_fused = any(is_fused_experts(each.name) for each in modules)
        if has_fused and vllm_families.reads_fused_experts(base.config, self._version):
            return {"is_3d_lora_weight": True}
        return {}

    def is_fault_of(self, adapter: Vetted, response: Response) -> bool:
        """Every failure is a 500, and with tensor parallel it can be an earlier load's.

        So an error counts only if what it says is true of this adapter.
        """
        modules, said = adapter.structure.modules, response.text
        rank = max(module.rank for module in modules)
        limit = _RANK_LIMIT.search(said)
        if not limit and any(".experts." in module.name for module in modules):
            limit = _EXPERT_RANK_LIMIT.search(said)
        if limit:
            return rank > int(limit[1])
        unexpected = _UNEXPECTED_MODULE.search(said)
        if unexpected:
            return _has_module_like(adapter, unexpected[1])
        size = _VOCABULARY_SIZE.search(said)
        if size:
            return any(each.kind == "embedding" and each.inputs == int(size[1]) for each in modules)
        has_fused = any(is_fused_experts(module.name) for module in modules)
        return has_fused and "contains fused 3D MoE weights" in said

    def how_to_enable(self, kind: str) -> str:
        leaf = kind.rpartition(".")[2]
        targets = f"add {leaf} to --lora-target-modules if vLLM has that flag"
        if is_in_tower(kind):
            return f"start vLLM with --enable-tower-connector-lora, and {targets}"
        if leaf in ("embed_tokens", "lm_head"):
            return f"start vLLM 0.35 or later with --enable-lora-embedding-modules, or {targets}"
        return f"{targets}; if it has not, vLLM has no LoRA for that module of this model"

    def finished_with(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        """It reads an adapter's folder again after evicting it, even once the name is unloaded."""
        settled = {name: age for name, age in dropped.items() if age >= SETTLE_SECONDS}
        if not settled:
            return ()
        return self._traffic.finished_with(settled, base)

    @cached_property
    def _traffic(self) -> Traffic:
        return Traffic(self.server)


def _has_module_like(adapter: Vetted, name: str) -> bool:
    """vLLM names a module after changing its beginning, and perhaps its experts' layout."""
    kinds = adapter.structure.kinds
    if ".experts" in name:
        return any(kind.endswith(".experts") for kind in kinds)
    return any(kind.rpartition(".")[2] == name.rpartition(".")[2] for kind in kinds)
