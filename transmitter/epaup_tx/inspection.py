"""What an adapter is, what each budget would make of it, and which engines would serve it."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from epaup import lora
from epaup.codec.buffers import MOST_CODERS, Buffers
from epaup.formats.model_names import portable_name
from epaup.formats.safetensors import read_layout, read_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.lora.compatibility import Verdict, verdicts
from epaup.names import is_name
from epaup.system.parallel import map_in_order
from epaup.system.progress import Progress, silent
from epaup_tx.linalg.products import gram
from epaup_tx.linalg.svd import Array, core_svd
from epaup_tx.pack.coding import check_finite, read_piece, total_size
from epaup_tx.pack.packer import as_shipped, coded_size, full_size
from epaup_tx.pack.pieces import Piece, cut, read_structures
from epaup_tx.pack.repeats import find_repeats
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import base_name
from epaup_tx.read.reader import Source, read_adapter
from epaup_tx.read.saved.source import read_saved
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.estimate import Sample, is_large, kind_of
from epaup_tx.reduce.reducer import reduce_adapter
from epaup_tx.reduce.search import copies_of_base
from epaup_tx.reduce.updates import (
    Update,
    for_each_update,
    not_finite,
    updates_of,
    why_not_factored,
)

_ERRORS = (0.01, 0.03, 0.1, 0.2)
_CODED_BYTES = 64e6  # Past twice this, about so much is coded to find the size on the wire.
_FLOAT64_BYTES = 200e6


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
    estimated: bool = False
    """The last three are from a sample of the layers."""


@dataclass(frozen=True)
class Option:
    """What publishing with these flags would lose and send."""

    flags: str
    error: float
    wire_bytes: int
    estimated: bool = False
    """From a sample, since the adapter is large."""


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


def inspect(
    source: Source,
    base: str | None = None,
    *,
    invite: Path | None = None,
    progress: Progress = silent,
    list_layers: bool = True,
) -> Inspection:
    """Describe whatever `publish` takes, or a published NAME[@VERSION].

    Without `list_layers`, `layers` is empty, and a large adapter's `kinds` come from a sample.
    """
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
        options=[_as_it_is(adapter)],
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
    modules = lora.modules(config, tensors)
    arrays = read_tensors(adapter.files[WEIGHTS])
    budgets = _budgets(adapter, found.dtypes)
    sample = None
    if is_large(modules):
        sample = Sample(adapter, modules, arrays, progress)
        options = _estimated(adapter, modules, arrays, found.options[0], budgets, sample)
    else:
        options = [_measured(adapter, *each, progress) for each in budgets.items()]
    found = replace(found, options=[*found.options, *options])
    if sample and not list_layers:
        return replace(found, kinds=_kinds(modules, _layers_in(sample), sample.weights))
    layers = _layers(adapter, updates_of(modules, arrays), progress)
    kinds = _kinds(modules, layers, [1] * len(layers))
    return replace(found, kinds=kinds, layers=layers if list_layers else [])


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
        pulled = client.pull(source)
    if base:
        adapter = read_adapter(pulled.path, base, progress)
    else:
        adapter = read_saved(pulled.path, _signed_base(pulled.path, pulled.base), progress, ())
    return replace(adapter, label=source, left_behind=())  # All that a release holds was shipped.


def _signed_base(folder: Path, signed: str) -> str:
    """Of a folder only the last part is signed. If the config means that one, it has the rest."""
    own = base_name(lora.read_config(folder / CONFIG), None) if (folder / CONFIG).exists() else ""
    return own if portable_name(own) == signed else signed


def _as_it_is(adapter: Adapter) -> Option:
    """Every frame is checked as a publish would check it. Of a large adapter, only some are coded."""
    adapter = as_shipped(adapter)
    structures = read_structures(adapter.files)
    pieces = cut(adapter, structures, {}, find_repeats(adapter.files, structures))
    buffers = Buffers()

    def check(piece: Piece) -> None:
        check_finite(piece, read_piece(adapter.files, piece, buffers))

    map_in_order(check, pieces, total_size(pieces), most_threads=MOST_CODERS)
    # Frames of one dtype and coding shrink alike.
    groups = defaultdict(list)
    for piece in pieces:
        groups[piece.file, piece.dtype, piece.coding].append(piece)
    stride = max(1, int(total_size(pieces) / _CODED_BYTES))
    total = 0.0
    estimated = False
    for group in groups.values():
        coded = group[::stride]
        total += coded_size(adapter, coded) * total_size(group) / total_size(coded)
        estimated |= len(coded) < len(group)
    return Option("", adapter.error, round(total), estimated)


def _budgets(adapter: Adapter, dtypes: list[str]) -> dict[str, Budget]:
    """Those that are worth comparing with the adapter as it is, by their flags."""
    budgets = {}
    if "F32" in dtypes:
        budgets["--dtype bfloat16"] = Budget(dtype="bfloat16")
    for error in _ERRORS:
        if error > adapter.error:
            budgets[f"--max-error {error}"] = Budget(max_error=error)
    return budgets


def _measured(adapter: Adapter, flags: str, budget: Budget, progress: Progress) -> Option:
    reduced = reduce_adapter(adapter, budget, None, progress)
    return Option(flags, reduced.error, full_size(reduced))


def _estimated(
    adapter: Adapter,
    modules: list[lora.Module],
    arrays: dict[str, Array],
    as_it_is: Option,
    budgets: dict[str, Budget],
    sample: Sample,
) -> list[Option]:
    """What is no factor is taken to shrink as the whole adapter does."""
    sizes = as_shipped(adapter).sizes
    repeats = find_repeats(adapter.files, read_structures(adapter.files))
    repeated = {key for key, _ in repeats.get(WEIGHTS, ())}
    sent = sum(sizes.values()) - sum(arrays[key].nbytes for key in repeated)
    shrunk = as_it_is.wire_bytes / sent
    other_files = sum(sizes.values()) - sizes[WEIGHTS]
    others = lora.other_tensors(read_layout(adapter.files[WEIGHTS]).tensors)
    copies = copies_of_base(adapter.base, modules, arrays)
    options = []
    for flags, budget in budgets.items():
        if budget.max_error is None:
            kept = others
            error, size = sample.cast(budget.dtype or "")
        else:
            kept = [key for key in others if key not in copies]
            error, size = sample.quantised(budget.max_error)
        size += shrunk * (other_files + sum(arrays[key].nbytes for key in set(kept) - repeated))
        options.append(Option(flags, error, round(size), estimated=True))
    return options


def _layers_in(sample: Sample) -> list[Layer]:
    pairs = zip(sample.updates, sample.spectra, strict=True)
    return [_described(update.module, spectrum.values) for update, spectrum in pairs]


def _layers(adapter: Adapter, updates: list[Update], progress: Progress) -> list[Layer]:
    # float32 halves the work on a large adapter, and is exact enough to choose a rank by.
    dtype = np.float32 if adapter.sizes[WEIGHTS] > _FLOAT64_BYTES else np.float64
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
    return _described(module, values)


def _described(module: lora.Module, values: Array) -> Layer:
    shape = (module.outputs, module.inputs)
    return Layer(module.name, shape, module.rank, module.scale, values.tolist())


def _kinds(
    modules: list[lora.Module], layers: list[Layer], weights: Sequence[float]
) -> list[LayerKind]:
    """`weights` says how many of the modules' updates each of `layers` stands for."""
    kinds = {module.name: kind_of(module.name) for module in modules}
    groups = defaultdict(list)
    for module in modules:
        groups[kinds[module.name]].append(module)
    energies = {kind: np.zeros(max(m.rank for m in group)) for kind, group in groups.items()}
    for layer, weight in zip(layers, weights, strict=True):
        squares = np.square(layer.singular_values)
        energies[kinds[layer.name]][: len(squares)] += weight * squares
    total = math.fsum(each.sum() for each in energies.values())
    estimated = len(layers) < sum(module.experts for module in modules)
    return [_kind(kind, groups[kind], energies[kind], total, estimated) for kind in groups]


def _kind(
    name: str, modules: list[lora.Module], energies: Array, total_energy: float, estimated: bool
) -> LayerKind:
    count = sum(module.experts for module in modules)
    ranks = sorted({module.rank for module in modules})
    energy = float(energies.sum())
    if not energy:
        return LayerKind(name, count, ranks, 0, 0, energies.tolist(), estimated)
    return LayerKind(
        name=name,
        count=count,
        ranks=ranks,
        energy_share=energy / total_energy,
        rank_for_90_percent=int(np.searchsorted(np.cumsum(energies), 0.9 * energy)) + 1,
        spectrum=np.sqrt(energies / energies[0]).tolist(),
        estimated=estimated,
    )
