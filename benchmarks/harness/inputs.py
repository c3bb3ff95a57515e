"""Synthetic adapters of each size and shape, written a module at a time so that any size fits."""

import contextlib
import json
import math

from epaup.formats.dtypes import WIDTHS
from tests.synthetic import WEIGHTS, Training, factor_shapes, llama, save_config, square


def experts(count):
    """The modules of a mixture of experts, whose adapter has two small tensors for each."""
    return {
        f"model.layers.{n // 128}.mlp.experts.{n % 128}.up_proj": (256, 96) for n in range(count)
    }


# Modules and rank, named for the size in 16 bits.
ADAPTERS = {
    "100KB": (square(6, 512), 8),
    "1MB": (square(30, 1024), 8),
    "10MB": (llama(4), 16),
    "84MB": (llama(), 16),
    "100MB": (llama(40), 16),
    "840MB": (llama(), 160),
    "2GB": (llama(), 384),
    "10GB": (llama(160), 384),
    "20GB": (llama(320), 384),
    "moe": (experts(15_000), 8),
    "moe-x10": (experts(150_000), 8),
}
DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
# B starts at zero, so early in a run it is small, and a step changes most of its values.
SIZE_OF_B, SIZE_OF_STEP = 1e-3, 8.5e-6
REAL_RATE = 7e-5
"""The step at which the Gaussian weights of `save_steps` cost as many bits as a real step."""


def save_steps(folders, adapter, dtype="bfloat16", seed=0, rate=REAL_RATE):
    """Fill each folder with the adapter one training step after the last."""
    modules, rank = ADAPTERS[adapter]
    code = DTYPES[dtype]
    header = {}
    start = 0
    for name, shape in factor_shapes(modules, rank).items():
        end = start + math.prod(shape) * WIDTHS[code]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with contextlib.ExitStack() as stack:
        files = []
        for folder in folders:
            save_config(folder, modules, rank)
            files.append(stack.enter_context((folder / WEIGHTS).open("wb")))
            files[-1].write(len(text).to_bytes(8, "little") + text)
        for number, (name, shape) in enumerate(modules.items()):
            training = Training({name: shape}, rank, code, (seed, number))
            for file in files:
                file.writelines(t.tobytes() for t in training.step(rate).tensors().values())
    return folders
