"""The one call of transformers' `from_pretrained`. The caller imports the class."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from epaup.errors import InputError


def load_pretrained(kind: Any, name: str, hint: str, **options: Any) -> Any:
    """Load a model, config or tokenizer by folder or Hub id, without running any of its code."""
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # Each of the libraries under transformers has errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{kind.__name__} cannot load {name!r}: {reason:.300}", hint) from error


def build_skeleton(folder: Path) -> Any:
    """A saved model's modules, with no weights. None if transformers cannot build it here."""
    if not (find_spec("torch") and find_spec("transformers")):
        return None
    import torch
    import transformers

    try:
        config = load_pretrained(transformers.AutoConfig, str(folder), "")
        with torch.device("meta"):
            return getattr(transformers, config.architectures[0])(config)
    except Exception:  # An unknown architecture fails in ways of its own.
        return None
