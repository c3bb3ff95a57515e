"""What an adapter is, what each budget would make of it, and which engines would serve it."""

import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from epaup import lora
from epaup.formats.safetensors import read_layout, read_tensors, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.lora.compatibility import Verdict, verdicts
from epaup.names import is_name
from epaup.system.progress import Progress, silent
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.reader import Source, read_adapter
from epaup_tx.reduce import original as factoring
from epaup_tx.reduce.budget import EXACT, Budget
from epaup_tx.reduce.reducer import reduce_adapter
from epaup_tx.reduce.updates import why_not_factored

_ERRORS = (0.01, 0.03, 0.1, 0.2)
# Past twice either of these, budgets are tried on a sample of about that size.
_SAMPLE_LAYERS, _SAMPLE_BYTES = 500, 100e6


@dataclass(frozen=True)
class Layer:
    """One update. A layer of fused experts has one for each."""

    name: str
    shape: tuple[int, int]
    rank: int
    scale: float
    singular_values: list[float]


@dataclass(frozen=True)
class Kind:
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
    kinds: list[Kind] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)


def inspect(
    source: Source,
    base: str | None = None,
    *,
    invite: Path | None = None,
    progress: Progress = silent,
) -> Inspection:
    """Describe whatever `publish` takes, or a published NAME[@VERSION]."""
    adapter = _read(source, base, invite, progress)
    tensors = read_layout(adapter.files.get(WEIGHTS) or next(iter(adapter.files.values()))).tensors
    config = lora.read_config(adapter.files[CONFIG]) if CONFIG in adapter.files else {}
    why = why_not_factored(config, tensors) if config else "it is not a PEFT adapter"
    dtypes = sorted({tensor.dtype for tensor in tensors.values()})
    layers = [] if why else _layers(adapter, progress)
    options = [Option("", adapter.error, full_size(adapter))]
    if not why:
        options += _options(adapter, _budgets(adapter, dtypes), options[0].wire_bytes, progress)
    return Inspection(
        adapter.label,
        adapter.base,
        config.get("peft_type", "diffusers or kohya LoRA"),
        lora.features(config, tensors) if lora.is_lora(config) else [],
        dtypes,
        len(tensors),
        adapter.sizes,
        adapter.changes,
        adapter.left_behind,
        options,
        verdicts(config, tensors) if config else {},
        why,
        _kinds(layers),
        layers,
    )


def _read(source: Source, base: str | None, invite: Path | None, progress: Progress) -> Adapter:
    if not (isinstance(source, str) and is_name(source.partition("@")[0])) or os.path.lexists(
        source
    ):
        return read_adapter(source, base, progress)
    from epaup_tx.publisher import Publisher

    with Publisher(invite=invite) as publisher:
        adapter = read_adapter(publisher.fetch(source), base, progress)
    return replace(adapter, label=source, left_behind=())  # All that a release holds was shipped.


def _budgets(adapter: Adapter, dtypes: list[str]) -> dict[str, Budget]:
    """Those worth comparing, by their flags."""
    budgets = {}
    if "F32" in dtypes:
        budgets["--dtype bfloat16"] = Budget(dtype="bfloat16")
    return budgets | {f"--max-error {e}": Budget(max_error=e) for e in _ERRORS if e > adapter.error}


def _options(
    adapter: Adapter, budgets: dict[str, Budget], exact_bytes: int, progress: Progress
) -> Iterator[Option]:
    tried, share, others = _sample(adapter)
    for flags, budget in budgets.items():
        reduced = reduce_adapter(tried, budget, None, progress)
        size = round(full_size(reduced) / share + others * exact_bytes)
        yield Option(flags, reduced.error, size, estimated=tried is not adapter)


def _sample(adapter: Adapter) -> tuple[Adapter, float, float]:
    """Some of the layers, their share of all layers' bytes, and the share of all bytes in no layer."""
    weights, size = adapter.files[WEIGHTS], sum(adapter.sizes.values())
    layout = read_layout(weights)
    layers = defaultdict(list)
    for key, entry in layout.tensors.items():
        if ".lora_" in key:
            layers[key.partition(".lora_")[0]].append(entry)
    sizes = {name: sum(e.end - e.start for e in entries) for name, entries in layers.items()}
    in_layers = sum(sizes.values())
    wanted = min(_SAMPLE_LAYERS / len(layers), _SAMPLE_BYTES / in_layers)
    if wanted > 0.5:
        return adapter, 1, 0
    names = random.Random(0).sample(list(layers), math.ceil(wanted * len(layers)))
    arrays = read_tensors(weights)
    some = write_tensors(
        {entry.name: arrays[entry.name] for name in names for entry in layers[name]}
    )
    sample = replace(adapter, files={CONFIG: adapter.files[CONFIG], WEIGHTS: some}, expansions={})
    others = (size - layout.data_start - in_layers) / size
    return sample, sum(sizes[name] for name in names) / in_layers, others


def _layers(adapter: Adapter, progress: Progress) -> list[Layer]:
    source = factoring.Original(adapter, EXACT, progress)
    return [
        Layer(m.name, (m.outputs, m.inputs), m.rank, m.scale, spectrum.values.tolist())
        for update, spectrum in zip(source.originals, source.spectra, strict=True)
        for m in [update.module]
    ]


def _kinds(layers: list[Layer]) -> list[Kind]:
    groups = defaultdict(list)
    for layer in layers:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.name)].append(layer)
    total = math.fsum(value**2 for layer in layers for value in layer.singular_values)
    kinds = []
    for name, group in groups.items():
        ranks = sorted({layer.rank for layer in group})
        energies = np.zeros(ranks[-1])
        for layer in group:
            energies[: len(layer.singular_values)] += np.square(layer.singular_values)
        energy = float(energies.sum())
        needed = int(np.searchsorted(np.cumsum(energies), 0.9 * energy)) + (energy > 0)
        spectrum = np.sqrt(energies / (energies[0] or 1)).tolist()
        kinds.append(Kind(name, len(group), ranks, energy / (total or 1), needed, spectrum))
    return kinds
