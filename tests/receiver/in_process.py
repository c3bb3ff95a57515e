"""Adapter folders as the PyTorch engine meets them, with no transmitter or store."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from epaup.lora import CONFIG, WEIGHTS
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.protocol import StoredRelease


def stored(folder, version=1, base=None, name="support"):
    return StoredRelease(name, version, f"{version:064x}", base or Base(), folder, folder / "none")


def go_live(engine, folder, version=1, base=None):
    loaded = engine.load(stored(folder, version, base))
    engine.probe(loaded)
    return loaded


def edited(source, folder, tensors=dict, **config):
    """A copy of an adapter, with its tensors passed through a function and its config changed."""
    shutil.copytree(source, folder)
    save_file(tensors(load_file(source / WEIGHTS)), folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | config))
    return folder


def next_step(source, folder, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def moved(tensor):
        return (tensor + 0.05 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)

    # A frozen matrix that PEFT saves twice has to stay equal to itself.
    return edited(
        source,
        folder,
        lambda tensors: {
            key: moved(t) if t.is_floating_point() and "base_layer.weight" not in key else t
            for key, t in tensors.items()
        },
    )


def trained(base, config, folder):
    """Save an adapter with values that change the logits, and give its model."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def mappings_of(path):
    """The address ranges and permissions at which this process has the file mapped."""
    try:
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            lines = [line.split(None, 5) for line in maps]
    except FileNotFoundError:
        pytest.skip("needs Linux's /proc/self/maps")
    return [
        (range(*(int(end, 16) for end in fields[0].split("-"))), fields[1])
        for fields in lines
        if fields[-1].strip().removesuffix(" (deleted)") == str(path.resolve())
    ]


def lies_in(tensor, mappings):
    first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 1
    return any(first in span and last in span for span, _ in mappings)
