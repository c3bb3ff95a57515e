"""A PEFT LoRA as a GGUF adapter."""

from pathlib import Path

import gguf
import numpy as np

from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.llamacpp.model import GgufModel, row_order


def write_adapter(adapter: Vetted, model: GgufModel, path: Path) -> None:
    """Each module's own scale goes into its B, in float32, since the format has only one alpha."""
    writer, tensors = gguf.GGUFWriter(path, model.architecture), adapter.tensors()
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # Zero means a scale of 1 at any rank.
    for module in adapter.modules:
        a, b = (tensors[key].astype(np.float32) for key in (module.a, module.b))
        b = b[row_order(len(b), model.heads(module.name))] * np.float32(module.scale)
        if module.kind == "embedding":
            a = np.ascontiguousarray(a.T)  # Its rows are looked up by token.
        writer.add_tensor(f"{model.tensors[module.name]}.lora_a", a)
        writer.add_tensor(f"{model.tensors[module.name]}.lora_b", b)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
