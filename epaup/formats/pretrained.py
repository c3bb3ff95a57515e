"""The one call of transformers' `from_pretrained`. The caller imports the class."""

from typing import Any

from epaup.errors import InputError


def load_pretrained(kind: Any, name: str, hint: str, **options: Any) -> Any:
    """Load a model, config or tokenizer by folder or Hub id, without running any of its code."""
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # Each of the libraries under transformers has errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{kind.__name__} cannot load {name!r}: {reason:.300}", hint) from error
