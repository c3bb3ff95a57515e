"""The PEFT folder that a server reads: the plainest LoRA, with one rank and one scale."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from epaup import lora
from epaup.formats.safetensors import FileData, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.lora.experts import DOWN, GATE_UP
from epaup_rx.engines.convert.low_rank import LowRank, Updates

Files = Mapping[str, FileData]


def peft_files(updates: Updates) -> Files:
    rank, scale = _rank_and_scale(updates)
    tensors = {}
    for name, update in updates.items():
        a_key, b_key = keys_of(name, update)
        plain = update.in_order().at(rank, scale)
        tensors[a_key] = plain.a
        tensors[b_key] = plain.b
    return {WEIGHTS: write_tensors(tensors), CONFIG: peft_config(updates)}


def peft_config(updates: Updates) -> bytes:
    rank, scale = _rank_and_scale(updates)
    config = lora.plain_config(rank, scale * rank, {_target(name) for name in updates})
    return json.dumps(config, indent=2).encode()


def is_uniform(updates: Updates) -> bool:
    return len({(update.rank, update.scale) for update in updates.values()}) == 1


def fill_folder(folder: Path, files: Files) -> None:
    """A file on disk is linked."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        _place(folder / name, content)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Some shared volumes have no hard links.
        shutil.copyfile(source, target)


def keys_of(name: str, update: LowRank) -> tuple[str, str]:
    """Where PEFT saves a module's A and B."""
    stem = lora.PREFIX + name
    if update.is_embedding:
        return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
    if name.endswith(GATE_UP):
        stem = stem.removesuffix(GATE_UP) + ".experts.base_layer"
    elif name.endswith(DOWN):
        stem = stem.removesuffix(DOWN) + ".experts"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def _rank_and_scale(updates: Updates) -> tuple[int, float]:
    rank = max(update.rank for update in updates.values())
    return rank, max((update.scale for update in updates.values()), key=abs)


def _target(name: str) -> str:
    """A module's last name, except where SGLang would take an attention gate for the MLP's."""
    if name.endswith("self_attn.gate_proj"):
        return "self_attn.gate_proj"
    return name.rpartition(".")[2]


def _place(path: Path, content: FileData) -> None:
    """By a rename, since the server may be reading the folder."""
    draft = path.with_name(f".{path.name}.partial")
    draft.unlink(missing_ok=True)
    if isinstance(content, Path):
        link_or_copy(content, draft)
    else:
        draft.write_bytes(content)
    draft.replace(path)
    draft.unlink(missing_ok=True)  # Renaming a link onto the same file does nothing.
