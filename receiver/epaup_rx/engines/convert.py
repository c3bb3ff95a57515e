"""The folder that a server reads: a release's files, or the same update as the plainest LoRA."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup import lora
from epaup.errors import RefusedError
from epaup.formats.safetensors import write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup_rx.engines.checks.vetting import ServedBase, Vetted


def stage(
    adapter: Vetted, folder: Path, base: ServedBase, zeros: Sequence[str] = (), gain: float = 1.0
) -> None:
    """Fill `folder`, with zero factors for the modules in `zeros` and the update times `gain`.

    Each file arrives by a rename, since the server may be reading the folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if adapter.verdict.outcome == "serves" and gain == 1:
        config, weights = (adapter.folder / CONFIG).read_bytes(), None
    else:
        config, weights = _plainest(adapter, _zero_shapes(zeros, base), gain)
    _place(folder / WEIGHTS, weights or adapter.folder / WEIGHTS)
    _place(folder / CONFIG, config)


def _plainest(
    adapter: Vetted, zeros: dict[str, tuple[int, ...]], gain: float
) -> tuple[bytes, bytes | None]:
    """One rank, one scale, and a list of targets. The weights are None if they need no change."""
    modules, tensors = adapter.modules, adapter.tensors()
    rank = max(module.rank for module in modules)
    scale = max((module.scale for module in modules), key=abs)
    names = [*(module.name for module in modules), *zeros]
    config = lora.plain_config(
        rank,
        scale * rank * gain,
        {_target(name) for name in names},
        fan_in_fan_out=bool(adapter.config.get("fan_in_fan_out")),
    )
    text = json.dumps(config, indent=2).encode()
    uniform = all((module.rank, module.scale) == (rank, scale) for module in modules)
    if uniform and not zeros and len(tensors) == 2 * len(modules):
        return text, None
    plain: dict[str, NDArray[Any]] = {}
    for module in modules:
        a, b, spare = tensors[module.a], tensors[module.b], rank - module.rank
        if module.scale != scale:
            b = b.astype(np.float32) * np.float32(module.scale / scale)
        plain[module.a] = np.pad(a, ((0, spare), (0, 0)))
        plain[module.b] = np.pad(b, ((0, 0), (0, spare)))
    dtype = tensors[modules[0].a].dtype
    for name, (outputs, inputs) in zeros.items():
        plain[f"{lora.PREFIX}{name}.lora_A.weight"] = np.zeros((rank, inputs), dtype)
        plain[f"{lora.PREFIX}{name}.lora_B.weight"] = np.zeros((outputs, rank), dtype)
    return text, write_tensors(plain)


def _target(name: str) -> str:
    """A module's last name, except where SGLang would take an attention gate for the MLP's."""
    gate = "self_attn.gate_proj"
    return gate if name.endswith(gate) else name.rpartition(".")[2]


def _zero_shapes(names: Sequence[str], base: ServedBase) -> dict[str, tuple[int, ...]]:
    if names and not base.shapes:
        raise RefusedError(
            f"the engine needs a LoRA on {names[0]} too, and its shape is unknown here",
            f"download {base.names[0]!r} on this machine, or adapt that module as well",
        )
    return {name: base.shapes[name] for name in names if name in base.shapes}


def _place(path: Path, content: bytes | Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    if isinstance(content, bytes):
        partial.write_bytes(content)
    else:
        link_or_copy(content, partial)
    partial.replace(path)
    partial.unlink(missing_ok=True)  # Renaming a link onto the same file does nothing.


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Some shared volumes have no hard links.
        shutil.copyfile(source, target)
