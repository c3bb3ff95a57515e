"""What is worked out once for a model, so that each step only has to copy its tensors.

A plan refers to tensors by name, so it does not keep the model alive. With sharded weights every
rank makes it and takes each step, and only rank 0 keeps what was gathered.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from epaup import lora
from epaup.errors import InputError
from epaup.formats.base_model import UNQUANTISED
from epaup.formats.dtypes import CODES
from epaup.formats.fingerprint import BaseIdentity, identify_live
from epaup.formats.safetensors import TensorEntry, read_floats
from epaup.lora import PREFIX, WEIGHTS
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.checks import note_no_effect
from epaup_tx.read.embedding import loaded_embedding
from epaup_tx.read.files import config_bytes
from epaup_tx.read.from_e_paup import to_lora
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.cast import Cast
from epaup_tx.read.live.copier import Copier, Copy
from epaup_tx.read.live.ranks import is_first_rank
from epaup_tx.read.live.selection import refuse_left_out, saved_by_peft, select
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
        self._adapter, self._given_base = adapter, base
        own_name = _base_name(model, adapter)
        live = LiveBase(model, weights, base or own_name or "")
        self._selection = select(model, adapter, live, weights.is_sharded)
        config = model.peft_config[adapter].to_dict()
        config.update(base_model_name_or_path=own_name, inference_mode=True)
        if self._selection.added_modules:
            listed = config["modules_to_save"] or ()
            config["modules_to_save"] = [*listed, *self._selection.added_modules]
        self._config = config_bytes(config)
        self._identity = _identify(model, live, weights, self._selection.sources)
        self._dtype = dtype
        self._copier: Copier | None = None
        self._cast: Cast | None = None
        self._checked: Adapter | None = None

    def take(self, model: Any, weights: Weights) -> Snapshot:
        sources = self._selection.sources
        tensors = dict(zip(sources, weights.gather(list(sources.values())), strict=True))
        if weights.is_sharded and not is_first_rank():
            return ON_ANOTHER_RANK
        if self._selection.is_computed:
            tensors = saved_by_peft(model, self._adapter, weights.tree.tensors) | tensors
        if self._copier is None:
            self._cast = _cast_for(self._dtype, self._config, tensors)
            self._copier = Copier(tensors, self._cast.dtypes if self._cast else None)
        sample = self._cast.sample(tensors) if self._cast else None
        copy = self._copier.copy(list(tensors.values()))
        finish = functools.partial(self._finish, copy, sample)
        return Snapshot(finish, is_cast=sample is not None, is_gathered=weights.is_sharded)

    def _finish(self, copy: Copy, sample: Copy | None, progress: Progress) -> Adapter:
        adapter = note_no_effect(self._as_stock(copy.wait(), progress))
        if self._cast and sample:
            adapter = self._cast.describe(adapter, sample)
        return adapter

    def _as_stock(self, file: memoryview, progress: Progress) -> Adapter:
        if self._checked:
            return dataclasses.replace(self._checked, files={**self._checked.files, WEIGHTS: file})
        added = self._selection.added_modules
        changes = [f"saved {', '.join(added)} whole, since the base's files lack those values"]
        adapter = stock_adapter(
            self._config, file, self._given_base, progress, changes if added else []
        )
        adapter = dataclasses.replace(adapter, live_base=self._identity)
        # Unless the values had to be converted, the checks depend only on the config and header.
        if adapter.files[WEIGHTS] is file:
            self._checked = dataclasses.replace(adapter, files={**adapter.files, WEIGHTS: b""})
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
        self._identity = _identify(model, live, weights, ())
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
        adapter = note_no_effect(to_lora(state, self._embedding, progress))
        return dataclasses.replace(adapter, live_base=self._identity)


def _base_name(model: Any, adapter: str) -> str | None:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    name = model.peft_config[adapter].base_model_name_or_path
    return name or getattr(inner, "name_or_path", None)


def _identify(
    model: Any, live: LiveBase, weights: Weights, shipped: Iterable[str]
) -> BaseIdentity | None:
    """The base as it is in memory, which may not be as it is on disk. None on other ranks."""
    rows = weights.sample(live.unchanged_weights())
    if weights.is_sharded and not is_first_rank():
        return None
    gathered = {live.plain(name): matrix for name, matrix in rows.items()}
    return identify_live(model, live.name, shipped, gathered)


def _cast_for(dtype: str | None, text: bytes, tensors: Mapping[str, Tensor]) -> Cast | None:
    """None if there is nothing to cast, or if reducing must decide what a cast may do."""
    config = lora.read_config(text)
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
