"""LoRA folders of any size with seeded Gaussian values, made without torch."""

import json
from pathlib import Path

import numpy as np

from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import write_tensors

WEIGHTS = "adapter_model.safetensors"
BASE = "example/base"


class Training:
    """Float32 master weights that take Adam-sized steps, and are saved in a narrower dtype."""

    def __init__(self, modules=None, rank=8, dtype="BF16", seed=0):
        """`modules` gives each module's inputs and outputs."""
        self.modules = modules or square(4, 256)
        self.rank, self.dtype = rank, DTYPES[dtype]
        self._random = np.random.default_rng(seed)
        self._weights = {
            name: self._random.standard_normal(shape, np.float32) * np.float32(0.02)
            for name, shape in factor_shapes(self.modules, rank).items()
        }

    def step(self, rate=1e-5):
        """Move every weight by about the full rate, as Adam's first step does. Later ones move less."""
        for values in self._weights.values():
            values += self._moves(values.shape) * np.float32(rate)
        return self

    def _moves(self, shape):
        drawn = 2 * self._random.random(shape, np.float32) - 1
        return drawn + np.copysign(np.float32(0.5), drawn)

    def tensors(self):
        return {name: values.astype(self.dtype) for name, values in self._weights.items()}

    def save(self, folder, base=BASE):
        folder = Path(folder)
        save_config(folder, self.modules, self.rank, base)
        (folder / WEIGHTS).write_bytes(write_tensors(self.tensors()))
        return folder


class SharedFactor(Training):
    """Experts that were trained with one A, which an export has saved for each of them."""

    def __init__(self, experts=40, inputs=5000, outputs=300, rank=8):
        names = (f"model.layers.0.mlp.experts.{number}.up_proj" for number in range(experts))
        super().__init__(dict.fromkeys(names, (inputs, outputs)), rank)
        self.is_shared = True

    def tensors(self):
        tensors = super().tensors()
        shared = [name for name in tensors if ".lora_A." in name]
        return tensors | dict.fromkeys(shared, tensors[shared[0]]) if self.is_shared else tensors


def factor_shapes(modules, rank):
    return {
        f"base_model.model.{name}.lora_{factor}.weight": shape
        for name, (inputs, outputs) in modules.items()
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }


def save_config(folder, modules, rank, base=BASE):
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in modules}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def square(layers, width):
    return {f"model.layers.{layer}.self_attn.q_proj": (width, width) for layer in range(layers)}


def llama(layers=32, width=4096, grouped=1024, inner=14336):
    """Every linear layer. The defaults are Llama-3-8B's: 84 MB in bf16 at rank 16."""
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width, grouped),
        "self_attn.v_proj": (width, grouped),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (width, inner),
        "mlp.up_proj": (width, inner),
        "mlp.down_proj": (inner, width),
    }
    return {
        f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in shapes.items()
    }


def weights_of(folder):
    return (Path(folder) / WEIGHTS).read_bytes()
