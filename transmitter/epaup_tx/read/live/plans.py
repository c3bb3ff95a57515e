"""What is worked out once for a model, so that each step only has to copy.

A plan refers to tensors by name, so it does not keep the model alive. With sharded weights every
rank makes it and takes each step, and only rank 0 keeps what was gathered.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from epaup import lora
from epaup.errors import InputError
from epaup.formats.base_model import UNQUANTISED
from epaup.formats.dtypes import CODES
from epaup.formats.safetensors import FileData, TensorEntry, read_floats
from epaup.lora import CONFIG, PREFIX, WEIGHTS
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import base_name
from epaup_tx.read.checks import note_no_effect
from epaup_tx.read.e_paup.settings import SCALE
from epaup_tx.read.embedding import loaded_embedding
from epaup_tx.read.files import config_bytes, snapshot
from epaup_tx.read.foreign import unsloth
from epaup_tx.read.from_e_paup import to_lora
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.constants import Constants
from epaup_tx.read.live.copier import Cast, Copier
from epaup_tx.read.live.layers import Applied, Layers
from epaup_tx.read.live.ranks import is_first_rank
from epaup_tx.read.live.selection import listed, refuse_left_out, saved_by_peft, select
from epaup_tx.read.live.sharding import Weights
from epaup_tx.read.live.snapshot import ON_ANOTHER_RANK, Snapshot
from epaup_tx.read.live.tree import uncompiled
from epaup_tx.read.live.watch import BaseWatch, History
from epaup_tx.read.live.windows import Arriving, Window
from epaup_tx.read.stock import stock_adapter

_FACTORS = {"left": "lora_B", "right": "lora_A"}

_Finish = Callable[[Adapter, Progress], Adapter]


class PeftPlan:
    """Which tensor is which key, and the buffers that they are copied to."""

    def __init__(
        self,
        model: Any,
        adapter: str,
        weights: Weights,
        base: str | None,
        dtype: str | None,
        history: History,
    ) -> None:
        self._adapter = adapter
        self._base = base or ""
        self._additions: dict[str, Any] = {
            "base_model_name_or_path": _base_name(model, adapter),
            "inference_mode": True,
        }
        name = base_name(model.peft_config[adapter].to_dict() | self._additions, base)
        live = LiveBase(model, weights, name)
        self._selection = select(model, adapter, live, weights.is_sharded, history.has_new_tokens)
        self.relies_on = sorted(set(live.counters()).difference(self._selection.sources.values()))
        """Tensors whose values the plan took as they were. A write to one ends it."""
        tensors = self._tensors(model, weights)

        def prepare() -> list[Window]:
            """What only the rank that publishes needs."""
            self._judge = _Judge(adapter, live, weights, tensors, history)
            config = self._judge.applied(model, weights).true_config
            self._cast = _cast_for(dtype, config, tensors)
            self._copier = Copier(tensors, self._cast.dtypes if self._cast else None)
            return self._judge.windows

        self._windows = weights.agree(prepare)

    def take(self, model: Any, weights: Weights) -> Snapshot:
        tensors = self._tensors(model, weights)
        if not weights.is_sharded:
            return self._copy(model, weights, tensors, weights.cut(self._windows))
        try:
            rows = weights.cut(self._windows)
            return self._copy(model, weights, tensors, rows) if is_first_rank() else ON_ANOTHER_RANK
        except Exception as error:
            return Snapshot.failed(error) if is_first_rank() else ON_ANOTHER_RANK

    def _copy(
        self, model: Any, weights: Weights, tensors: Mapping[str, Tensor], rows: list[Tensor]
    ) -> Snapshot:
        applied = self._judge.applied(model, weights)
        layout = unsloth.live_layout(model, self._adapter, applied.config)
        judge = self._judge.take(weights, applied, rows)
        sample = self._cast.sample(tensors) if self._cast else None
        copy = self._copier.copy(list(tensors.values()))

        def finish(progress: Progress) -> Adapter:
            adapter = judge(self._trained(applied, layout, copy.wait()), progress)
            return self._cast.describe(adapter, sample) if self._cast and sample else adapter

        return Snapshot(finish, is_cast=sample is not None, is_gathered=weights.is_sharded)

    def _tensors(self, model: Any, weights: Weights) -> dict[str, Tensor]:
        sources = self._selection.sources
        tensors = dict(zip(sources, weights.gather(list(sources.values())), strict=True))
        if self._selection.is_computed:
            return saved_by_peft(model, self._adapter, weights.tree.tensors) | tensors
        return tensors

    def _trained(self, applied: Applied, layout: dict[str, Any], weights: FileData) -> Adapter:
        config = {**applied.true_config, **layout, **self._additions}
        changes = []
        if applied.true_config != applied.config:
            changes.append(
                f"wrote into {CONFIG} the scales and layers that the model computes with"
            )
        added = self._selection.added_modules
        if added:
            config["modules_to_save"] = [*(config["modules_to_save"] or ()), *added]
            changes.append(f"saved {listed(added)} whole, since the base's files lack those values")
        files = {CONFIG: config_bytes(config), WEIGHTS: weights}
        return Adapter(files, self._base, changes=tuple(changes))


class EpaupPlan:
    """Only the coefficients are copied. Whoever finishes the snapshot factors them."""

    def __init__(
        self, model: Any, adapter: str, weights: Weights, base: str | None, history: History
    ) -> None:
        if weights.is_sharded:
            raise InputError("an E-PAUP model cannot be sharded", "train it with DDP")
        state = model.epaup_state().converted(lambda tensor: tensor.cpu().float().numpy())
        self._state = dataclasses.replace(state, base=base or state.base, coefficients={})
        live = LiveBase(model, weights, self._state.base)
        refuse_left_out(live, [*live.changed_vocabulary(history.has_new_tokens), *live.changed()])
        self._judge = _Judge(adapter, live, weights, (), history)
        self._embedding = loaded_embedding(model.get_input_embeddings().weight)
        names = {uncompiled(name): name for name in weights.tree.tensors}
        self.relies_on = [names[f"frozen.{key}"] for key in state.frozen]
        self.relies_on += [*live.vocabulary(), *live.counters()]
        self._names = []
        for key in state.sides:
            module, _, side = key.rpartition(".")
            self._names.append(names[f"{PREFIX}{module}.{_FACTORS[side]}.{adapter}.coefficients"])
        like = dict(zip(state.sides, weights.gather(self._names), strict=True))
        self._copier = Copier(like, dict.fromkeys(like, "float32"))

    def take(self, model: Any, weights: Weights) -> Snapshot:
        applied = self._judge.applied(model, weights)
        judge = self._judge.take(weights, applied, weights.cut(self._judge.windows))
        copy = self._copier.copy(weights.gather(self._names))

        def finish(progress: Progress) -> Adapter:
            coefficients = read_floats(bytes(copy.wait()))
            for layer in applied.layers:
                key = f"{layer.name}.right"
                coefficients[key] = coefficients[key] * (layer.scale / SCALE)
            state = dataclasses.replace(self._state, coefficients=coefficients)
            factored = to_lora(state, self._embedding, progress)
            return dataclasses.replace(judge(factored, progress), expansions=factored.expansions)

        return Snapshot(finish)


class _Judge:
    """Reads, at each step, all that the model computes with beside the adapter's tensors."""

    def __init__(
        self,
        adapter: str,
        live: LiveBase,
        weights: Weights,
        shipped: Iterable[str],
        history: History,
    ) -> None:
        self._layers = Layers(weights.tree, adapter, live)
        self._constants = Constants(weights.tree, adapter, live)
        self._base = BaseWatch(live, weights, shipped, history)
        self.windows = self._base.windows
        self._passed: tuple[bytes, Adapter] | None = None

    def applied(self, model: Any, weights: Weights) -> Applied:
        return self._layers.read(weights.tree, model)

    def take(self, weights: Weights, applied: Applied, rows: list[Tensor]) -> _Finish:
        """Copy now. What it returns checks the step's adapter and names its base, on any thread."""
        reading = self._constants.read(weights.tree)
        copies = Arriving(rows), Arriving(self._constants.buffers(weights.tree))

        def finish(trained: Adapter, progress: Progress) -> Adapter:
            rows, buffers = (copy.wait() for copy in copies)
            self._constants.check(reading, buffers)
            shipped = self._stock(trained, progress)
            identity = self._base.identify(rows, reading.stated, applied.layers, trained, shipped)
            return note_no_effect(dataclasses.replace(shipped, live_base=identity))

        return finish

    def _stock(self, step: Adapter, progress: Progress) -> Adapter:
        """The steps of one plan have the same header, so one config is checked only once."""
        config, weights = bytes(snapshot(step.files[CONFIG])), step.files[WEIGHTS]
        passed = self._passed
        if passed and passed[0] == config:
            return _with_weights(passed[1], weights)
        adapter = stock_adapter(config, weights, step.base or None, progress, step.changes)
        if adapter.files[WEIGHTS] is weights:  # Or else each step's values must be converted.
            self._passed = config, _with_weights(adapter, b"")
        return adapter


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
