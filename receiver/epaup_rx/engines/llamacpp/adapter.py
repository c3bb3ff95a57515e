"""A PEFT LoRA as a GGUF adapter."""

from pathlib import Path

import gguf
import numpy as np

from epaup_rx.engines.convert.low_rank import Updates
from epaup_rx.engines.llamacpp.model import GgufModel, row_order


def write_adapter(updates: Updates, model: GgufModel, path: Path) -> None:
    """Each module's own scale goes into its B, in float32, since the format has only one alpha."""
    draft = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(draft, model.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # Zero means a scale of 1 at any rank.
    for module, update in updates.items():
        a = update.a.astype(np.float32)
        if update.is_embedding:
            a = np.ascontiguousarray(a.T)  # Its rows are looked up by token.
        rows = row_order(update.outputs, model.heads(module))
        b = update.b[rows].astype(np.float32) * np.float32(update.scale)
        writer.add_tensor(f"{model.tensors[module]}.lora_a", a)
        writer.add_tensor(f"{model.tensors[module]}.lora_b", b)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    draft.replace(path)
