"""The one call of transformers' `from_pretrained`, which runs no code from a folder or the Hub."""

import errno
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from epaup.errors import InputError, UnavailableError
from epaup.formats.model_names import split_revision

# With the `kernels` package, transformers runs these on code from the Hub whatever it is told.
_CAN_BE_WIDENED = ("fp8", "mxfp4")
_QUANTISED_FOR_KERNELS = ("eetq", "fbgemm_fp8", "metal", "nvfp4")
_BUILT_ON_KERNELS = ("mra", "rwkv", "yoso")
_NO_POOL = "HF_DEACTIVATE_ASYNC_LOAD"
_setting_no_pool = threading.RLock()

# PyTorch raises a plain RuntimeError when the host's memory runs out.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED"
    r"|can't start new thread",
    re.IGNORECASE,
)


def load_pretrained(kind: Any, name: str, hint: str, **options: Any) -> Any:
    """Load a model, config or tokenizer by folder or Hub id[@revision]. The caller imports `kind`."""
    source, revision = split_revision(name)
    if revision:
        options["revision"] = revision
    try:
        if hasattr(kind, "from_config") or hasattr(kind, "base_model_prefix"):
            options = _without_hub_kernels(name, hint, options.get("config")) | options
        with _on_this_thread_if_need_be():
            return kind.from_pretrained(source, trust_remote_code=False, **options)
    except InputError:
        raise
    except Exception as error:  # Each of the libraries under transformers has errors of its own.
        if is_out_of_memory(error):
            raise UnavailableError(f"out of memory while loading {name!r}", "free some") from error
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name!r} could not be loaded: {reason:.300}", hint) from error


@contextmanager
def _on_this_thread_if_need_be() -> Iterator[None]:
    """transformers reads weights on a pool, which takes no work once the main thread has ended."""
    with ExitStack() as stack:
        if not threading.main_thread().is_alive():
            stack.enter_context(_setting_no_pool)
            if _NO_POOL not in os.environ:
                os.environ[_NO_POOL] = "1"
                stack.callback(os.environ.pop, _NO_POOL, None)
        yield


def build_skeleton(folder: Path, class_name: str = "") -> Any:
    """A saved model's modules, with no weights. None if transformers cannot build it here."""
    if not (find_spec("torch") and find_spec("transformers")):
        return None
    import transformers

    try:
        config = load_pretrained(transformers.AutoConfig, str(folder), "")
        return build_empty(getattr(transformers, class_name or config.architectures[0]), config)
    except Exception:  # An unknown architecture fails in ways of its own.
        return None


def build_empty(model_class: Any, config: Any) -> Any:
    """A model with no weights. It takes `config` for its own."""
    import torch
    from transformers.models.auto.auto_factory import _get_model_class

    _check_needs_no_kernels(config)
    config._attn_implementation = None
    # `from_config` would enter DeepSpeed's zero.Init, and wait for ranks that never come.
    if hasattr(model_class, "_model_mapping"):
        if type(config) not in model_class._model_mapping:
            raise ValueError(f"a {config.model_type} model has no {model_class.__name__}")
        model_class = _get_model_class(config, model_class._model_mapping)
        if model_class.config_class is not type(config):
            config = config.get_text_config()
    with torch.device("meta"):
        return model_class(config)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a lack of memory on the host or a device."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
            return True
        error = error.__cause__
    return False


def _without_hub_kernels(name: str, hint: str, config: Any) -> dict[str, Any]:
    """Options with which a model runs on PyTorch and on installed packages alone."""
    import transformers

    if config is None:
        config = load_pretrained(transformers.AutoConfig, name, hint)
    # A config.json can name a repository of kernels as its attention or its experts.
    options = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
    quantisation = getattr(config, "quantization_config", None) or {}
    method = quantisation.get("quant_method")
    _check_needs_no_kernels(config, method)
    if method in _CAN_BE_WIDENED:
        settings = transformers.quantizers.auto.AutoQuantizationConfig.from_dict(dict(quantisation))
        settings.dequantize = True
        return options | {"quantization_config": settings}
    return options


def _check_needs_no_kernels(config: Any, quantisation: str | None = None) -> None:
    import torch

    if quantisation in _QUANTISED_FOR_KERNELS:
        cause = f"{quantisation} quantisation"
    elif config.model_type in _BUILT_ON_KERNELS and torch.cuda.is_available():
        cause = f"a {config.model_type} model on a machine with a GPU"
    else:
        return
    if find_spec("kernels"):
        raise InputError(
            f"for {cause}, transformers would fetch code from the Hub and run it",
            "load the model yourself and pass the module, or uninstall the `kernels` package",
        )
