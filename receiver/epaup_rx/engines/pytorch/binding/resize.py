"""Giving a model the size of vocabulary that an adapter was trained with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from epaup import lora
from epaup.errors import RefusedError
from epaup.formats.model_names import plain_name
from epaup_rx.engines.pytorch.base import vocabulary_layers

_SIZE_ATTRIBUTES = ("num_embeddings", "out_features")


def resize_vocabulary(tree: Any, tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """Put in blank weights of the file's size, which take no memory and which the file must fill.

    Gives the base's own weights, by the ids of the blank ones.
    """
    layers: list[Any] = vocabulary_layers(tree)
    size = _size_in_file(tree, layers, tensors)
    if size is None or size == layers[0].weight.shape[0]:
        return {}
    originals = {id(weight): weight for layer in layers for weight in layer.parameters()}
    blanks = {key: _blank(weight, size) for key, weight in originals.items()}
    for module in tree.modules():
        for attribute, weight in module._parameters.items():
            if id(weight) in blanks:
                module._parameters[attribute] = blanks[id(weight)]
                for name in vars(module).keys() & _SIZE_ATTRIBUTES:
                    setattr(module, name, size)
    if hasattr(tree, "final_logits_bias"):  # BART and its kin keep it in a buffer.
        bias = tree.final_logits_bias
        tree.final_logits_bias = nn.functional.pad(bias, (0, size - bias.shape[-1]))
    tree.config.get_text_config().vocab_size = size
    vars(tree)["vocab_size"] = size
    return {id(blanks[key]): weight for key, weight in originals.items()}


def check_trainable_tokens(tree: Any, config: lora.Config) -> None:
    """PEFT does not notice that a multimodal model's vocabulary has grown, and saves none of it."""
    listed = config.get("trainable_token_indices") or config.get("token_indices") or []
    if isinstance(listed, dict):
        listed = [token for tokens in listed.values() for token in tokens]
    embeddings = [module for module in tree.modules() if isinstance(module, nn.Embedding)]
    size = max((embedding.num_embeddings for embedding in embeddings), default=0)
    if listed and size and max(listed) >= size:
        raise RefusedError(
            f"the adapter trains the token {max(listed):,}, but the base has {size:,} tokens and "
            "the adapter brings no larger embedding",
            "save it with save_pretrained(..., save_embedding_layers=True)",
        )


def _size_in_file(tree: nn.Module, layers: list[Any], tensors: Mapping[str, Tensor]) -> int | None:
    names = {f"{name}.weight" for name, module in tree.named_modules() if module in layers}
    for key, tensor in tensors.items():
        name = key.removeprefix(lora.PREFIX).removeprefix("base_model.")
        if tensor.ndim == 2 and plain_name(name).replace(".modules_to_save", "") in names:
            return tensor.shape[0]
    return None


def _blank(weight: Tensor, rows: int) -> nn.Parameter:
    zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
    return nn.Parameter(zero.expand(rows, *weight.shape[1:]), requires_grad=False)
