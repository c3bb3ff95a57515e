"""What an adapter is, what each budget would make of it, and which engines would serve it."""

import math
import os
import random
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from epaup import lora
from epaup.formats.safetensors import read_layout, read_tensors, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.lora.compatibility import Verdict, verdicts
from epaup.names import is_name
from epaup.system.progress import Progress, silent
from epaup_tx.linalg.products import gram
from epaup_tx.linalg.svd import core_svd
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.reader import Source, read_adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from epaup_tx.reduce.updates import (
    Update,
    for_each_update,
    not_finite,
    updates_of,
    why_not_factored,
)

_ERRORS = (0.01, 0.03, 0.1, 0.2)
# Past twice either of these, budgets are tried on a sample of about that size.
_SAMPLE_LAYERS = 500
_SAMPLE_BYTES = 100e6
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Layer:
    """One update. A layer of fused experts has one for each."""

    name: str
    shape: tuple[int, int]
    rank: int
    scale: float
    singular_values: list[float]


@dataclass(frozen=True)
class LayerKind:
    """The layers that differ only in their numbers, such as every q_proj."""

    name: str
    count: int
    ranks: list[int]
    energy_share: float
    rank_for_90_percent: int
    spectrum: list[float]
    """Each singular value's root mean square across the layers, against the first."""


@dataclass(frozen=True)
class Option:
    """What publishing with these flags would lose and send."""

    flags: str
    error: float
    wire_bytes: int
    estimated: bool = False
    """From a sample of the layers, since the adapter is large."""


@dataclass(frozen=True)
class Inspection:
    name: str
    base: str
    form: str
    features: list[str]
    dtypes: list[str]
    tensors: int
    files: dict[str, int]
    changes: tuple[str, ...]
    left_behind: tuple[str, ...]
    options: list[Option]
    engines: dict[str, Verdict] = field(default_factory=dict)
    not_factored: str = ""
    """Why no budget applies, if none does."""
    kinds: list[LayerKind] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)


@dataclass(frozen=True)
class _Sample:
    """Some of an adapter's layers."""

    adapter: Adapter
    share: float = 1
    """Of the bytes in all layers."""
    outside_layers: float = 0
    """The share of the whole adapter's bytes that are in no layer."""


def inspect(
    source: Source,
    base: str | None = None,
    *,
    invite: Path | None = None,
    progress: Progress = silent,
) -> Inspection:
    """Describe whatever `publish` takes, or a published NAME[@VERSION]."""
    adapter = _read(source, base, invite, progress)
    is_peft = CONFIG in adapter.files
    weights = WEIGHTS if is_peft else next(n for n in adapter.files if n.endswith(".safetensors"))
    tensors = read_layout(adapter.files[weights]).tensors
    found = Inspection(
        name=adapter.label,
        base=adapter.base,
        form="diffusers or kohya LoRA",
        features=[],
        dtypes=sorted({tensor.dtype for tensor in tensors.values()}),
        tensors=len(tensors),
        files=adapter.sizes,
        changes=adapter.changes,
        left_behind=adapter.left_behind,
        options=[Option("", adapter.error, full_size(adapter))],
        not_factored="it is not a PEFT adapter",
    )
    if not is_peft:
        return found
    config = lora.read_config(adapter.files[CONFIG])
    found = replace(
        found,
        form=config["peft_type"],
        features=lora.features(config, tensors) if lora.is_lora(config) else [],
        engines=verdicts(config, tensors),
        not_factored=why_not_factored(config, tensors),
    )
    if found.not_factored:
        return found
    layers = _layers(adapter, progress)
    options = _with_budgets(adapter, found, progress)
    return replace(found, options=options, kinds=_kinds(layers), layers=layers)


def _read(source: Source, base: str | None, invite: Path | None, progress: Progress) -> Adapter:
    if not isinstance(source, str) or os.path.lexists(source):
        return read_adapter(source, base, progress)
    if not is_name(source.partition("@")[0]):
        return read_adapter(source, base, progress)
    # Only here, since gRPC is slow to import.
    from epaup.client import Client
    from epaup.trust.invite import given_invite
    from epaup_tx.fleet.locator import HomeLocator

    with Client(_locator=HomeLocator(None, given_invite(invite))) as client:
        adapter = read_adapter(client.fetch(source), base, progress)
    return replace(adapter, label=source, left_behind=())  # All that a release holds was shipped.


def _with_budgets(adapter: Adapter, found: Inspection, progress: Progress) -> list[Option]:
    """The exact option, then each budget that is worth comparing with it."""
    budgets = {}
    if "F32" in found.dtypes:
        budgets["--dtype bfloat16"] = Budget(dtype="bfloat16")
    for error in _ERRORS:
        if error > adapter.error:
            budgets[f"--max-error {error}"] = Budget(max_error=error)
    sample, exact = _sample(adapter), found.options[0]
    options = [exact]
    for flags, budget in budgets.items():
        reduced = reduce_adapter(sample.adapter, budget, None, progress)
        size = full_size(reduced) / sample.share + sample.outside_layers * exact.wire_bytes
        options.append(Option(flags, reduced.error, round(size), sample.adapter is not adapter))
    return options


def _sample(adapter: Adapter) -> _Sample:
    layout = read_layout(adapter.files[WEIGHTS])
    keys: dict[str, list[str]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for key, entry in layout.tensors.items():
        layer, is_lora, _ = key.partition(".lora_")
        if is_lora:
            keys[layer].append(key)
            sizes[layer] += entry.end - entry.start
    in_layers = sum(sizes.values())
    wanted = min(_SAMPLE_LAYERS / len(keys), _SAMPLE_BYTES / in_layers)
    if wanted > 0.5:
        return _Sample(adapter)
    chosen = random.Random(0).sample(list(keys), math.ceil(wanted * len(keys)))
    arrays = read_tensors(adapter.files[WEIGHTS])
    weights = write_tensors({key: arrays[key] for layer in chosen for key in keys[layer]})
    whole = sum(adapter.sizes.values())
    return _Sample(
        replace(adapter, files={CONFIG: adapter.files[CONFIG], WEIGHTS: weights}, expansions={}),
        share=sum(sizes[layer] for layer in chosen) / in_layers,
        outside_layers=(whole - layout.data_start - in_layers) / whole,
    )


def _layers(adapter: Adapter, progress: Progress) -> list[Layer]:
    weights = adapter.files[WEIGHTS]
    modules = lora.modules(lora.read_config(adapter.files[CONFIG]), read_layout(weights).tensors)
    updates = updates_of(modules, read_tensors(weights))
    # float32 halves the work on a large adapter, and is exact enough to choose a rank by.
    dtype = np.float32 if adapter.sizes[WEIGHTS] > 2 * _SAMPLE_BYTES else np.float64
    return for_each_update(lambda at: _layer(updates[at], dtype), updates, "factoring", progress)


def _layer(update: Update, dtype: Any) -> Layer:
    """Without their vectors, singular values take a fraction of the time."""
    module = update.module
    a, b = update.factors(dtype)
    gram_a, gram_b = gram(a, a), gram(b, b) * update.scale**2
    if not math.isfinite(gram_a.trace() + gram_b.trace()):
        if dtype is np.float64:
            raise not_finite(update)
        return _layer(update, np.float64)
    most = min(module.inputs, module.outputs)
    try:
        # With a aᵀ = L Lᵀ, the squared singular values of bᵀ a are the eigenvalues of Lᵀ b bᵀ L.
        root = np.linalg.cholesky(gram_a)
        squares = np.linalg.eigvalsh(root.T @ gram_b @ root)[::-1][:most]
        values = np.sqrt(squares[squares > np.finfo(dtype).eps * squares[0]])
    except np.linalg.LinAlgError:  # The rows of a depend on each other.
        values = core_svd(gram_b, gram_a, most, dtype).s
    shape = (module.outputs, module.inputs)
    return Layer(module.name, shape, module.rank, module.scale, values.tolist())


def _kinds(layers: list[Layer]) -> list[LayerKind]:
    groups = defaultdict(list)
    for layer in layers:
        groups[_LAYER_NUMBER.sub("*", layer.name)].append(layer)
    total = math.fsum(value**2 for layer in layers for value in layer.singular_values)
    return [_kind(name, group, total) for name, group in groups.items()]


def _kind(name: str, layers: list[Layer], total_energy: float) -> LayerKind:
    ranks = sorted({layer.rank for layer in layers})
    energies = np.zeros(ranks[-1])
    for layer in layers:
        energies[: len(layer.singular_values)] += np.square(layer.singular_values)
    energy = float(energies.sum())
    if not energy:
        return LayerKind(name, len(layers), ranks, 0, 0, energies.tolist())
    return LayerKind(
        name=name,
        count=len(layers),
        ranks=ranks,
        energy_share=energy / total_energy,
        rank_for_90_percent=int(np.searchsorted(np.cumsum(energies), 0.9 * energy)) + 1,
        spectrum=np.sqrt(energies / energies[0]).tolist(),
    )
