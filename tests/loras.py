"""Small LoRAs made with numpy, and their updates formed densely, to check the product against."""

import json

import numpy as np

from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import snapshot


def key(layer, factor):
    return f"base_model.model.{layer}.lora_{factor}.weight"


def random_factors(shapes=((96, 128),) * 4, rank=8, seed=0, decay=0.6):
    """Factors whose spectra fall, as trained ones do."""
    rng, tensors = np.random.default_rng(seed), {}
    for index, (outputs, inputs) in enumerate(shapes):
        layer = f"layers.{index}.q_proj"
        tensors[key(layer, "A")] = rng.normal(0, 0.05, (rank, inputs))
        tensors[key(layer, "B")] = rng.normal(0, 0.05, (outputs, rank)) * decay ** np.arange(rank)
    return tensors


def lora_of(tensors, dtype="F32", **options):
    rank = len(next(array for name, array in tensors.items() if "lora_A" in name))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    weights = write_tensors({name: t.astype(DTYPES[dtype]) for name, t in tensors.items()})
    return Adapter({CONFIG: json.dumps(config | options).encode(), WEIGHTS: weights})


def save(adapter, folder):
    for name, source in adapter.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(snapshot(source))
    return folder


def config_of(adapter):
    return json.loads(snapshot(adapter.files[CONFIG]))


def dense(adapter):
    """Every update in float64, end to end. For adapters whose scale is alpha / r."""
    config, tensors = config_of(adapter), read_tensors(snapshot(adapter.files[WEIGHTS]))
    products = [
        (
            tensors[name.replace("lora_A", "lora_B")].astype("f8") @ tensors[name].astype("f8")
        ).ravel()
        for name in sorted(tensors)
        if "lora_A" in name
    ]
    return np.concatenate(products) * config["lora_alpha"] / config["r"]


def distance(found, expected):
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
