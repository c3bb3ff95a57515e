"""An adapter given as its tensors and their config, as a trainer with its own model has it."""

from collections.abc import Mapping
from typing import Any

from epaup.errors import InputError
from epaup.formats.safetensors import write_tensors
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.checks import note_no_effect
from epaup_tx.read.files import config_bytes
from epaup_tx.read.stock import stock_adapter
from epaup_tx.read.torch_tensors import as_arrays


def is_pair(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], Mapping)


def read_pair(source: Any, base: str | None, progress: Progress) -> Adapter:
    """A copy of the tensors as they are now."""
    tensors, config = source
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise InputError("an adapter's config must be a dict or a PeftConfig", "pass one of those")
    text = config_bytes({**config, "inference_mode": True})
    return note_no_effect(stock_adapter(text, write_tensors(as_arrays(tensors)), base, progress))
