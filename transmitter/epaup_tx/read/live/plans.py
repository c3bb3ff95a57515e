"""What is worked out once for a model, so that each step only has to copy its tensors.

A plan refers to tensors by name, so it does not keep the model alive. With sharded weights every
rank makes it and takes each step, and only rank 0 keeps what was gathered.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from epaup import lora
from epaup.base.fingerprint import BaseIdentity
from epaup.base.loaded import identify_live
from epaup.errors import InputError
from epaup.formats.base_model import UNQUANTISED, Matrix
from epaup.formats.dtypes import CODES
from epaup.formats.safetensors import FileData, TensorEntry, read_floats
from epaup.lora import CONFIG, PREFIX, WEIGHTS
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.checks import note_no_effect
from epaup_tx.read.embedding import loaded_embedding
from epaup_tx.read.files import config_bytes, snapshot
from epaup_tx.read.from_e_paup import to_lora
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.cast import Cast
from epaup_tx.read.live.copier import Copier, Copy
from epaup_tx.read.live.ranks import is_first_rank
from epaup_tx.read.live.selection import listed, refuse_left_out, saved_by_peft, select
from epaup_tx.read.live.sharding import Weights
from epaup_tx.read.live.snapshot import ON_ANOTHER_RANK, Snapshot
from epaup_tx.read.live.tree import uncompiled
from epaup_tx.read.stock import stock_adapter

_FACTORS = {"left": "lora_B", "right": "lora_A"}


class PeftPlan:
    """Which tensor is which key, the config, the buffers, the checks and the base's identity."""

    def __init__(
        self, model: Any, adapter: str, weights: Weights, base: str | None, dtype: str | None
    ) -> None:
        self._adapter = adapter
        own_name = _base_name(model, adapter)
        live = LiveBase(model, weights, base or own_name or "")
        self._selection = select(model, adapter, live, weights.is_sharded)
        config = model.peft_config[adapter].to_dict()
        config.update(base_model_name_or_path=own_name, inference_mode=True)
        changes = []
        added = self._selection.added_modules
        if added:
            config["modules_to_save"] = [*(config["modules_to_save"] or ()), *added]
            changes.append(f"saved {listed(added)} whole, since the base's files lack those values")
        self._unchecked = Adapter(
            {CONFIG: config_bytes(config)}, base or "", changes=tuple(changes)
        )
        tensors = self._tensors(model, weights)
        rows = live.sample()
        weights.agree(functools.partial(self._prepare, model, live, tensors, rows, dtype))

    def take(self, model: Any, weights: Weights) -> Snapshot:
        tensors = self._tensors(model, weights)
        if weights.is_sharded and not is_first_rank():
            return ON_ANOTHER_RANK
        try:
            sample = self._cast.sample(tensors) if self._cast else None
            copy = self._copier.copy(list(tensors.values()))
        except Exception as error:
            if not weights.is_sharded:
                raise
            return Snapshot.failed(error)
        finish = functools.partial(self._finish, copy, sample)
        return Snapshot(finish, is_cast=sample is not None, is_gathered=weights.is_sharded)

    def _prepare(
        self,
        model: Any,
        live: LiveBase,
        tensors: Mapping[str, Tensor],
        rows: Mapping[str, Matrix],
        dtype: str | None,
    ) -> None:
        """What only the rank that publishes needs."""
        self._checks = _Checks(identify_live(model, live.name, tensors, rows))
        self._cast = _cast_for(dtype, lora.read_config(self._unchecked.files[CONFIG]), tensors)
        self._copier = Copier(tensors, self._cast.dtypes if self._cast else None)

    def _tensors(self, model: Any, weights: Weights) -> dict[str, Tensor]:
        sources = self._selection.sources
        tensors = dict(zip(sources, weights.gather(list(sources.values())), strict=True))
        if self._selection.is_computed:
            return saved_by_peft(model, self._adapter, weights.tree.tensors) | tensors
        return tensors

    def _finish(self, copy: Copy, sample: Copy | None, progress: Progress) -> Adapter:
        adapter = self._checks.run(_with_weights(self._unchecked, copy.wait()), progress)
        if self._cast and sample:
            return self._cast.describe(adapter, sample)
        return adapter


class EpaupPlan:
    """Only the coefficients are copied. Whoever finishes the snapshot factors them."""

    def __init__(self, model: Any, adapter: str, weights: Weights, base: str | None) -> None:
        if weights.is_sharded:
            raise InputError("an E-PAUP model cannot be sharded", "train it with DDP")
        state = model.epaup_state().converted(lambda tensor: tensor.cpu().float().numpy())
        self._state = dataclasses.replace(state, base=base or state.base, coefficients={})
        live = LiveBase(model, weights, self._state.base)
        refuse_left_out(live, [*live.changed_vocabulary(), *live.changed()])
        self._checks = _Checks(identify_live(model, live.name))
        self._embedding = loaded_embedding(model.get_input_embeddings().weight)
        names = {uncompiled(name): name for name in weights.tree.tensors}
        self._names = []
        for key in state.sides:
            module, _, side = key.rpartition(".")
            self._names.append(names[f"{PREFIX}{module}.{_FACTORS[side]}.{adapter}.coefficients"])
        like = dict(zip(state.sides, weights.gather(self._names), strict=True))
        self._copier = Copier(like, dict.fromkeys(like, "float32"))

    def take(self, model: Any, weights: Weights) -> Snapshot:
        copy = self._copier.copy(weights.gather(self._names))
        return Snapshot(functools.partial(self._finish, copy))

    def _finish(self, copy: Copy, progress: Progress) -> Adapter:
        state = dataclasses.replace(self._state, coefficients=read_floats(bytes(copy.wait())))
        factored = to_lora(state, self._embedding, progress)
        adapter = self._checks.run(factored, progress)
        return dataclasses.replace(adapter, expansions=factored.expansions)


class _Checks:
    """For the steps of one plan, which all have the same config and header."""

    def __init__(self, base: BaseIdentity) -> None:
        self._base = base
        self._passed: Adapter | None = None

    def run(self, step: Adapter, progress: Progress) -> Adapter:
        weights = step.files[WEIGHTS]
        if self._passed:
            return note_no_effect(_with_weights(self._passed, weights))
        config = bytes(snapshot(step.files[CONFIG]))
        adapter = stock_adapter(config, weights, step.base or None, progress, step.changes)
        adapter = dataclasses.replace(adapter, live_base=self._base)
        if adapter.files[WEIGHTS] is weights:  # Or else each step's values must be converted.
            self._passed = _with_weights(adapter, b"")
        return note_no_effect(adapter)


def _with_weights(adapter: Adapter, weights: FileData) -> Adapter:
    return dataclasses.replace(adapter, files={**adapter.files, WEIGHTS: weights})


def _base_name(model: Any, adapter: str) -> str | None:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    name = model.peft_config[adapter].base_model_name_or_path
    return name or getattr(inner, "name_or_path", None)


def _cast_for(dtype: str | None, config: lora.Config, tensors: Mapping[str, Tensor]) -> Cast | None:
    """None if there is nothing to cast, or if reducing must decide what a cast may do."""
    if not dtype or lora.rewrites_base(config):
        return None
    entries = {}
    for key, tensor in tensors.items():
        code = CODES.get(str(tensor.dtype).removeprefix("torch."), "")
        entries[key] = TensorEntry(key, code, tuple(tensor.shape), 0, 0)
    modules = lora.modules(config, entries)
    codes = {entries[key].dtype for module in modules for key in (module.a, module.b)}
    if codes <= {CODES[dtype]} or not codes.issubset(UNQUANTISED):
        return None
    if any(config.get(variant) for variant in lora.VARIANTS if variant != "use_dora"):
        return None
    if any(module.kind == "convolution" or math.isnan(module.scale) for module in modules):
        return None
    return Cast(dtype, modules, tensors)
