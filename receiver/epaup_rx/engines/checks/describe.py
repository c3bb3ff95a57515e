"""The base of a server that tells only its name: from its files if they are here, or its config."""

import logging
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.formats.base_model import find_base, stored_matrices
from epaup.lora import read_config
from epaup_rx.engines.checks.vetting import EMBEDDING, HEAD, ServedBase

log = logging.getLogger("epaup.engine")

# Model types with Llama's seven projections, whose shapes follow from the config alone.
_LLAMA_LIKE = (
    *("llama", "mistral", "qwen2", "qwen3", "granite", "olmo2", "smollm3"),
    *("gemma", "gemma2", "gemma3_text"),
)


def describe_base(source: str, alias: str) -> ServedBase:
    """`source` is the path or Hub id that the server was started on."""
    names = tuple(dict.fromkeys((source, alias)))
    folder = find_base(source)
    try:
        weights = stored_matrices(folder) if folder else {}
    except InputError as error:
        log.warning("the base is compared by name, not by weights: %s", error.message)
        weights = {}
    if shapes := _llama_shapes(_base_config(source, folder)):
        return ServedBase(names, shapes, True, weights)
    shapes = {name.removesuffix(".weight"): matrix.shape for name, matrix in weights.items()}
    if not shapes:
        log.warning("shapes go unchecked: %s is not on this machine, nor a known type", source)
    return ServedBase(names, shapes, False, weights)


def _base_config(source: str, folder: Path | None) -> Any:
    try:
        if folder:
            return read_config(folder / "config.json")
        from huggingface_hub import hf_hub_download

        return read_config(Path(hf_hub_download(source, "config.json")))
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        log.debug("no config for %s: %s", source, error)
        return {}


def _llama_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    try:
        if config["model_type"] not in _LLAMA_LIKE:
            return {}
        width, inner = config["hidden_size"], config["intermediate_size"]
        heads, tokens = config["num_attention_heads"], config["vocab_size"]
        # Gemma and Qwen3 have defaults of their own, so they must state it.
        stated = config["model_type"].startswith(("gemma", "qwen3"))
        head = config["head_dim"] if stated else config.get("head_dim") or width // heads
        shared = head * (config.get("num_key_value_heads") or heads)
        layers = range(config["num_hidden_layers"])
    except (KeyError, TypeError):
        return {}
    layer = {
        "self_attn.q_proj": (head * heads, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, head * heads),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    return {
        EMBEDDING: (tokens, width),
        HEAD: (tokens, width),
        **{f"model.layers.{n}.{name}": shape for n in layers for name, shape in layer.items()},
    }
