"""An E-PAUP adapter, factored by SVD into a stock LoRA. The base model is never built."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from epaup.codec.expand import Embedding, Expansion, Floats, exact_product
from epaup.errors import InputError
from epaup.formats.base_model import find_base, shards, within_rounding
from epaup.formats.dtypes import first_non_finite
from epaup.formats.safetensors import FileData, write_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS, plain_config
from epaup.system.progress import Progress, silent
from epaup_tx.linalg.svd import Array, thin_svd
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.e_paup.settings import SCALE
from epaup_tx.read.e_paup.state import EMBEDDING, State, Table, guarded, read_state
from epaup_tx.read.embedding import stored_embedding
from epaup_tx.read.files import config_bytes, snapshot
from epaup_tx.read.stock import stock_adapter


def from_folder(folder: Path, base: str | None = None, progress: Progress = silent) -> Adapter:
    """Of the base, only `vocab` needs anything: one pass over E."""
    state = read_state(folder)
    name = base or state.base
    embedding = None
    saved = find_base(name) if name else None
    if state.settings.form != "attention" or (saved and shards(saved)):
        if not name:
            raise InputError(f"{folder} does not name its base model", "give it with --base")
        embedding = stored_embedding(name, state.table.module)
        check_table(state, embedding, name)
    factored = to_lora(dataclasses.replace(state, base=name), embedding, progress)
    config, weights = bytes(snapshot(factored.files[CONFIG])), factored.files[WEIGHTS]
    adapter = stock_adapter(config, weights, None, progress, factored.changes)
    return dataclasses.replace(adapter, expansions=factored.expansions)


def to_lora(
    state: State[Floats], embedding: Embedding | None, progress: Progress = silent
) -> Adapter:
    """Each layer's update as U = u √s and V = v √s, at a scale of 1. It is not checked yet."""
    _check_finite(state)
    rank = state.settings.rank
    tensors, expansions = {}, {}
    for done, module in enumerate(state.modules):
        progress("factoring", done, len(state.modules))
        key_a = f"{PREFIX}{module}.lora_A.weight"
        key_b = f"{PREFIX}{module}.lora_B.weight"
        left = _factor(state, f"{module}.left")
        right = SCALE * _factor(state, f"{module}.right")
        if state.sides[f"{module}.left"].basis != EMBEDDING:
            u, v = (_padded(side, rank) for side in thin_svd(left, right).balanced())
        elif embedding:
            u, v, expansions[key_b] = _vocab(embedding, left, right)
        else:
            raise InputError(f"{module} needs the base's embedding", "save the adapter again")
        tensors[key_a] = v.T
        tensors[key_b] = u
    config = plain_config(
        rank,
        rank,
        state.targets,
        base_model_name_or_path=state.base or None,
        fan_in_fan_out=state.transposed,
        bias="none",
        inference_mode=True,
    )
    change = f"projected the E-PAUP adapter ({state.settings.form}) and factored it at rank {rank}"
    files: dict[str, FileData] = {CONFIG: config_bytes(config), WEIGHTS: write_tensors(tensors)}
    return Adapter(files, changes=(change,), expansions=expansions)


def describe_table(model: Any) -> Table:
    table = model.get_input_embeddings()
    module = next(name for name, found in model.named_modules() if found is table)
    return Table(module, len(table.weight), table.weight[len(table.weight) // 2].tolist())


def check_table(state: State[Any], embedding: Embedding, base: str) -> None:
    """Refuse another embedding than the one trained with, allowing for a rounding to 16 bits."""
    table = state.table
    rows, width = embedding.matrix.shape
    if (rows, width) != (table.rows, len(table.middle_row)):
        problem = f"is {rows:,} x {width:,}, not {table.rows:,} x {len(table.middle_row):,}"
    elif not within_rounding(embedding.matrix.rows(rows // 2, rows // 2 + 1)[0], table.middle_row):
        problem = "has other values"
    else:
        return
    raise InputError(
        f"the adapter was trained on another base than {base}, whose embedding {problem}",
        "give the model that it was trained on as the base",
    )


def _check_finite(state: State[Floats]) -> None:
    for key, tensor in {**state.coefficients, **state.frozen}.items():
        if first_non_finite(tensor) is not None:
            raise InputError(
                f"{key} holds NaN or infinity",
                "use an earlier checkpoint, or a lower learning rate",
            )


def _factor(state: State[Floats], key: str) -> Array:
    """(I − N Nᵀ) Q c. If the basis is E, it is left for `_vocab` to apply."""
    side = state.sides[key]
    factor = state.coefficients[key]
    if side.basis not in ("", EMBEDDING):
        factor = state.frozen[side.basis] @ factor
    if side.guard:
        factor = guarded(factor, state.frozen[side.guard])
    return factor


def _vocab(
    embedding: Embedding, coefficients: Floats, right: Array
) -> tuple[Floats, Floats, Expansion]:
    """Factor (E A) @ right.T, with U as E A times a rotation, so that a receiver can expand it."""
    left = embedding.times(coefficients)
    rank = coefficients.shape[1]
    _, s, v = thin_svd(left, right)
    # From left @ right.T @ v = u s. What is below float32's noise is dropped, not amplified.
    kept = s > 1e-7 * s.max(initial=0)
    root = np.sqrt(s[kept])
    v = v[:, kept]
    rotation = _padded(right.T @ v / root, rank)
    expansion = Expansion(embedding.digest, coefficients, rotation)
    return exact_product(left, rotation), _padded(v * root, rank), expansion


def _padded(columns: Array, rank: int) -> Floats:
    """A narrow or untrained layer has fewer singular values than its LoRA has columns."""
    padded = np.zeros((len(columns), rank), np.float32)
    padded[:, : columns.shape[1]] = columns
    return padded
