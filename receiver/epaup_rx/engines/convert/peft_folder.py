"""The PEFT folder that a server reads: the plainest LoRA, with one rank and one scale."""

import json
import shutil
from pathlib import Path

from epaup import lora
from epaup.formats.safetensors import FileData, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.lora.experts import DOWN, GATE_UP
from epaup_rx.engines.convert.low_rank import LowRank, Updates


def link_folder(source: Path, folder: Path) -> None:
    """An adapter's two files as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (WEIGHTS, CONFIG):
        _place(folder / name, source / name)


def write_folder(updates: Updates, folder: Path, saved: Path | None = None) -> None:
    """`saved` is a file that holds just these updates. It is linked, unless they must change."""
    rank = max(update.rank for update in updates.values())
    scale = max((update.scale for update in updates.values()), key=abs)
    is_uniform = all((each.rank, each.scale) == (rank, scale) for each in updates.values())
    folder.mkdir(parents=True, exist_ok=True)
    if saved and is_uniform:
        _place(folder / WEIGHTS, saved)
    else:
        tensors = {}
        for name, update in updates.items():
            a_key, b_key = _keys(name, update)
            plain = update.in_order().at(rank, scale)
            tensors[a_key] = plain.a
            tensors[b_key] = plain.b
        _place(folder / WEIGHTS, write_tensors(tensors))
    config = lora.plain_config(rank, scale * rank, {_target(name) for name in updates})
    _place(folder / CONFIG, json.dumps(config, indent=2).encode())


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Some shared volumes have no hard links.
        shutil.copyfile(source, target)


def _keys(name: str, update: LowRank) -> tuple[str, str]:
    """Where PEFT saves a module's A and B."""
    stem = lora.PREFIX + name
    if update.is_embedding:
        return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
    if name.endswith(GATE_UP):
        stem = stem.removesuffix(GATE_UP) + ".experts.base_layer"
    elif name.endswith(DOWN):
        stem = stem.removesuffix(DOWN) + ".experts"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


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
