"""The plugin's part in each of vLLM's workers: it fills a slot from views of a mapped file.

vLLM's layers still take their own share of each factor, and copy it into the slot. Its manager
still decides which adapter has a slot. An adapter that has none holds only its two mappings.
"""

import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.utils import parse_fine_tuned_lora_name

from epaup_rx.vllm_plugin.protocol import PLAN, WEIGHTS, Plan, Update
from epaup_rx.vllm_plugin.views import Experts, MappedFile, Views

_REMEMBERED = 16


class Unsure(Exception):
    """Why vLLM's own loader should take an adapter."""


@dataclass(frozen=True)
class Filling:
    """What goes into the slot of one of vLLM's layers."""

    parts: Sequence[Update | None]
    is_packed: bool
    """Whether the layer takes lists of factors."""
    experts: Experts = None
    """Those that this worker runs."""


@dataclass(frozen=True)
class Placed:
    """A plan, matched with this worker's layers."""

    plan: Plan
    fillings: dict[str, Filling]
    left_over: Sequence[str]


def answer(runner: Any, plan: str) -> dict[str, Any]:
    """Get ready for a receiver's adapters, and say what this worker makes of a plan, if given one."""
    loader = runner.lora_manager
    manager = loader._adapter_manager
    try:
        if torch.device(manager.device).type not in ("cpu", "cuda"):
            raise Unsure(f"it does not know the device {manager.device}")
        _take_part(loader.__class__, manager.__class__)
        left_over = _place(manager, plan.encode()).left_over if plan else []
    except Unsure as doubt:
        return {"problem": str(doubt)}
    return {
        "mark": zlib.crc32(plan.encode()),
        "left_over": left_over,
        "fuses_gate_and_up": bool(manager._is_3d_moe_model),
    }


@functools.cache
def _take_part(loader_class: Any, manager_class: Any) -> None:
    """Wrap three of vLLM's methods. For any other adapter, each only calls the original."""
    own_load, own_add = loader_class._load_adapter, manager_class._add_adapter
    own_activate = manager_class.activate_adapter

    def load(loader: Any, request: Any) -> Any:
        folder = Path(request.lora_path)
        if os.path.isfile(folder / PLAN):  # noqa: PTH113 (This one never raises.)
            return MappedAdapter(request.lora_int_id, folder)
        return own_load(loader, request)

    def add(manager: Any, adapter: Any) -> None:
        if isinstance(adapter, MappedAdapter):
            manager._registered_adapters[adapter.id] = adapter  # With nothing to pack or pin.
        else:
            own_add(manager, adapter)

    def activate(manager: Any, lora_id: int) -> Any:
        if lora_id not in manager._active_adapters:
            adapter = manager.get_adapter(lora_id)
            if isinstance(adapter, MappedAdapter):
                with adapter.opened(manager):
                    return own_activate(manager, lora_id)
        return own_activate(manager, lora_id)

    loader_class._load_adapter, manager_class._add_adapter = load, add
    manager_class.activate_adapter = activate


class MappedAdapter(LoRAModel):  # type: ignore[misc]
    """Makes each layer's factors as vLLM asks for them, and keeps none."""

    def __init__(self, lora_id: int, folder: Path) -> None:
        super().__init__(lora_id, rank=1, loras={})
        self._plan = MappedFile(folder / PLAN)
        self._weights = MappedFile(folder / WEIGHTS)
        self._views: Views | None = None

    @contextmanager
    def opened(self, manager: Any) -> Iterator[None]:
        placed = _place(manager, self._plan.data.numpy().tobytes())
        device, dtype = torch.device(manager.device), manager.lora_config.lora_dtype
        self._views = Views(self._weights, placed.plan, device, dtype)
        self.loras = placed.fillings
        try:
            yield
        finally:
            self.loras, self._views = {}, None

    def get_lora(self, module_name: str) -> Any:
        filling = self.loras.get(module_name)
        if filling is None or self._views is None:
            return None
        all_a: list[Tensor | None] = []
        all_b: list[Tensor | None] = []
        for part in filling.parts:
            a, b = self._views.factors(part, filling.experts) if part else (None, None)
            all_a.append(a)
            all_b.append(b)
        if filling.is_packed:
            return LoRALayerWeights(module_name, 1, 1, all_a, all_b)
        return LoRALayerWeights(module_name, 1, 1, all_a[0], all_b[0])


@functools.lru_cache(_REMEMBERED)
def _place(manager: Any, text: bytes) -> Placed:
    """Names are matched by vLLM's own functions, so each means what it would in a PEFT file."""
    plan = msgspec.json.decode(text, type=Plan)
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    renames = mapper and mapper.get_rename_mapper()
    named = {parse_fine_tuned_lora_name(each.key, renames)[0]: each for each in plan.updates}
    adapter = LoRAModel(1, 1, named)
    fillings = {}
    for name, layer in manager.modules.items():
        parts = [
            manager._get_lora_layer_weights(adapter, part) for part in _parts(manager, name, layer)
        ]
        if isinstance(layer, FusedMoEWithLoRA):
            if any(parts):
                fillings[name] = _of_experts(manager, name, layer, parts)
        elif any(parts):
            fillings[name] = Filling(parts, is_packed=True)
        elif whole := manager._get_lora_layer_weights(adapter, name):
            fillings[name] = Filling([whole], is_packed=False)
    left_over = {each.key for each in plan.updates}
    for name, filling in fillings.items():
        for update in filter(None, filling.parts):
            _check_fit(manager, manager.modules[name], plan, update)
            left_over.discard(update.key)
    return Placed(plan, fillings, sorted(left_over))


def _parts(manager: Any, name: str, layer: Any) -> Sequence[str]:
    """The modules that vLLM packs into a layer. Of experts, those of the first."""
    if isinstance(layer, FusedMoE3DWithLoRA):
        return [f"{name}.base_layer", name]
    parts: list[str] = manager.packed_modules.get(name, [])
    if isinstance(layer, FusedMoEWithLoRA):
        return parts[: len(parts) // layer.global_num_experts]
    return parts


def _of_experts(manager: Any, name: str, layer: Any, parts: list[Any]) -> Filling:
    if manager.lora_config.enable_moe_shared_loras:
        raise Unsure("it does not know --enable-moe-shared-loras")
    if not all(parts):
        raise Unsure(f"the adapter lacks a projection of {name}")
    if len(parts) == 2 and not isinstance(layer, FusedMoE3DWithLoRA):
        parts = [*parts, parts[0]]  # Experts with no gate: the layer takes a third, and skips it.
    return Filling(parts, True, _own_experts(layer))


def _own_experts(layer: Any) -> Experts:
    """By the map that the kernels follow. vLLM's own loader takes every share to be equal."""
    places = layer.base_layer.routed_experts.expert_map_manager.expert_map
    if places is None:
        return None
    by_place = {place: expert for expert, place in enumerate(places.tolist()) if place >= 0}
    own = [by_place[place] for place in range(layer.local_num_experts)]
    if own[-1] >= layer.global_num_experts:
        raise Unsure("vLLM runs shared experts among the routed ones")
    return slice(own[0], own[-1] + 1) if own == list(range(own[0], own[-1] + 1)) else own


def _check_fit(manager: Any, layer: Any, plan: Plan, update: Update) -> None:
    """What vLLM's own loader would refuse, it should be the one to refuse."""
    rank, limit = update.a.shape[-2], manager.lora_config.max_lora_rank
    if rank > getattr(layer, "expert_lora_slot_rank", limit):
        raise Unsure(f"vLLM has no room for the rank {rank}")
    is_for_experts = isinstance(layer, FusedMoEWithLoRA)
    if len(update.a.shape) != (3 if is_for_experts else 2):
        raise Unsure(f"vLLM's layer for {update.key} is of another kind")
    if is_for_experts and plan.length(update.a, 0) != layer.global_num_experts:
        raise Unsure("the adapter has another number of experts")
    if is_for_experts and layer.fully_sharded and rank % layer.tp_size:
        raise Unsure(f"vLLM cannot share out the rank {rank}")
    if update.key.endswith("embedding_A") and plan.length(update.a, 1) != manager.vocab_size:
        raise Unsure("the adapter has another vocabulary")
