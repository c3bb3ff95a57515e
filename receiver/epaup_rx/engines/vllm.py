"""vLLM: the fastest form in which a server takes an adapter, and what its errors mean.

There are two routes. epaup's plugin maps the release's own file. Where the plugin is missing or
unsure, vLLM's own loader reads a PEFT folder. Both get their modules from `lay_out`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec

from epaup.base.fingerprint import TrainedOn
from epaup.base.view import BaseView
from epaup.errors import RefusedError
from epaup.lora import Module
from epaup.lora.compatibility import Verdict, is_in_tower
from epaup.lora.experts import is_fused_experts
from epaup.transport.inference.client import Response
from epaup.transport.inference.routes import INFERENCE_ROUTES
from epaup_rx.engines import vllm_families
from epaup_rx.engines.checks.structure import kind_of
from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.convert import experts
from epaup_rx.engines.convert.low_rank import Updates
from epaup_rx.engines.convert.peft_folder import Files
from epaup_rx.engines.convert.plan import Unmappable, buffer_of, make_plan
from epaup_rx.engines.forms import Form, peft_form
from epaup_rx.engines.protocol import EngineFacts
from epaup_rx.engines.remote import ASK_SECONDS, LOAD_SECONDS, RemoteEngine
from epaup_rx.engines.vllm_setup import Setup, read_parallelism, read_setup
from epaup_rx.engines.vllm_traffic import SETTLE_SECONDS, Traffic, read_load
from epaup_rx.vllm_plugin import protocol as plugin

_MIXED_FLAG = "--enable-mixed-moe-lora-format"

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
    _setup: Setup
    _base_name: str

    def more_facts(self, facts: EngineFacts) -> EngineFacts:
        self._setup, self._base_name = read_setup(self.server), facts.base_name
        self.load_route = Vllm.load_route if self._setup.plugin_problem else plugin.LOAD_ROUTE
        lora = self._setup.settings.lora_config
        return replace(
            facts,
            dtype=lora.lora_dtype and lora.lora_dtype.removeprefix("torch."),
            max_lora_rank=lora.max_lora_rank,
            max_loras=lora.max_loras,
            logprobs_mode=self._setup.settings.model_config.logprobs_mode,
        )

    def base_changes(self) -> tuple[str | None, Mapping[str, Any] | None]:
        model = self._setup.settings.model_config
        return model.revision, model.hf_overrides if isinstance(model.hf_overrides, dict) else None

    def module_name(self, base: BaseView, name: str) -> str:
        return vllm_families.module_name(base.config, name)

    def needs_zeros(self, modules: Sequence[Module]) -> Sequence[str]:
        return experts.missing_projections([module.name for module in modules])

    def lay_out(self, base: BaseView, updates: Updates) -> Updates:
        corrected = vllm_families.correct(base.config, self._version, updates)
        is_reordered = any(update.is_reordered for update in corrected.values())
        if is_reordered and self._setup.settings.model_config.model_impl == "transformers":
            raise RefusedError(
                "the order of this model's rows is known only for vLLM's own code for it",
                "start vLLM without --model-impl transformers",
            )
        if self._setup.version is None:
            for_oldest = vllm_families.correct(base.config, plugin.OLDEST, updates)
            if _scales(for_oldest) != _scales(corrected):
                raise RefusedError(
                    "vLLM's versions need this adapter in different forms, and it does not say which it is",
                    "let the receiver reach its /version, or pip install epaup beside it",
                )
        return experts.complete_fused(corrected)

    def choose_form(self, base: BaseView, adapter: Vetted) -> Form:
        trained_on = TrainedOn.of(adapter.release.base, adapter.release.path)
        if not base.config and vllm_families.needs_config(trained_on.settings):
            raise RefusedError(
                f"vLLM rearranges the weights of {base.names[0]!r}, whose config is unknown here",
                "put its config.json on this machine at the engine's path, and restart the receiver",
            )
        reason = self._setup.plugin_problem
        if not reason:
            try:
                return self._plugins_form(base, adapter)
            except Unmappable as doubt:
                reason = f"the plugin stands down: {doubt}"
        return self._own_form(base, adapter, reason)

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
        if self._setup.plugin_problem:
            return self._traffic.finished_with(dropped, base)
        names = {name: age >= SETTLE_SECONDS for name, age in dropped.items()}
        response = self.server.call(plugin.FREE_ROUTE, {"names": names}, timeout=ASK_SECONDS)
        return dropped.keys() & response.json()["names"] if response.is_success else ()

    async def load_metrics(self) -> bytes:
        return await read_load(self.server)

    def _plugins_form(self, base: BaseView, adapter: Vetted) -> Form:
        projections = None
        if not self._setup.fuses_gate_and_up:
            if base.config.get("model_type") == "gpt_oss":
                raise Unmappable("this model's gate and up take turns, and its slots part them")
            projections = vllm_families.expert_projections(base.config)

        def convert(updates: Updates) -> Files:
            buffer = buffer_of(updates)
            plan = make_plan(self.lay_out(base, updates), buffer, projections)
            return {plugin.WEIGHTS: buffer.data, plugin.PLAN: msgspec.json.encode(plan)}

        plan = convert(adapter.updates())[plugin.PLAN]
        assert isinstance(plan, bytes)
        said = self.server.call(plugin.CHECK_ROUTE, {"plan": plan.decode()}, timeout=LOAD_SECONDS)
        problem = said.json()["problem"] if said.is_success else f"it answers {said.status_code}"
        if problem:
            raise Unmappable(problem)
        settings = {plugin.PLAN: plan}
        return Form(Verdict("serves"), convert, settings, plugin.WEIGHTS, route="by the plugin")

    def _own_form(self, base: BaseView, adapter: Vetted, reason: str) -> Form:
        """vLLM takes our word for the experts' layout, and loads fused ones many times faster."""
        lay_out, route = partial(self.lay_out, base), f"by its own loader ({reason})"
        parallelism = None
        if experts.count(adapter.structure.modules):
            parallelism = read_parallelism(self.server, self._base_name)
            _check_equal_shares(adapter, parallelism or {})
        names = [each.name for each in adapter.structure.modules if is_fused_experts(each.name)]
        if not names:
            return peft_form(adapter, lay_out, route=route)
        fused = peft_form(adapter, lay_out, route=route, load_options={"is_3d_lora_weight": True})
        if vllm_families.reads_fused_experts(base.config, self._version):
            return fused
        has_flag = self._setup.settings.lora_config.enable_mixed_moe_lora_format
        # After a load that fails on several workers, vLLM mixes up their later answers.
        if has_flag is None and parallelism == {}:
            has_flag = self._loads(adapter, fused, kind_of(names[0]))
        if has_flag:
            return fused
        advice = _MIXED_FLAG if has_flag is False else f"{_MIXED_FLAG} and VLLM_SERVER_DEV_MODE=1"
        route = f"by its own loader, expert by expert ({reason}; {advice} would help)"
        projections = vllm_families.expert_projections(base.config)
        return peft_form(
            adapter, lambda updates: experts.split_fused(lay_out(updates), projections), route=route
        )

    def _loads(self, adapter: Vetted, form: Form, kind: str) -> bool:
        try:
            with self._trial(self._base_name, adapter, form, kind, is_active=False):
                return True
        except RefusedError:
            return False

    @property
    def _version(self) -> vllm_families.Version:
        return self._setup.version or plugin.NEWEST

    @cached_property
    def _traffic(self) -> Traffic:
        return Traffic(self.server)


def _scales(updates: Updates) -> dict[str, float]:
    return {name: update.scale for name, update in updates.items()}


def _check_equal_shares(adapter: Vetted, parallelism: Mapping[str, int]) -> None:
    """Otherwise vLLM's own loader gives a worker the factors of other experts than it runs."""
    count = experts.count(adapter.structure.modules)
    workers = parallelism.get("tp", 1) * parallelism.get("dp", 1)
    if "ep" in parallelism and count % workers:
        raise RefusedError(
            f"vLLM's own loader would misplace {count} experts on {workers} workers",
            "pip install epaup beside vLLM, or start it without --enable-expert-parallel",
        )


def _has_module_like(adapter: Vetted, name: str) -> bool:
    """vLLM names a module after changing its beginning, and perhaps its experts' layout."""
    kinds = adapter.structure.kinds
    if ".experts" in name:
        return any(kind.endswith(".experts") for kind in kinds)
    return any(kind.rpartition(".")[2] == name.rpartition(".")[2] for kind in kinds)
