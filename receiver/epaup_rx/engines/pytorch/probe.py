"""Showing that a loaded version can answer, before any request gets it."""

import math
from typing import Any

import torch
from torch import Tensor

from epaup.errors import RefusedError
from epaup_rx.engines.pytorch.binding.blueprint import Blueprint
from epaup_rx.mapping.tensors import Mapped

_GO_BACK = "the training has diverged; publish an earlier checkpoint"


@torch.no_grad()
def probe(model: Any, mapped: Mapped, blueprint: Blueprint) -> None:
    """Read every value, and run the model if its structure is new or its values have jumped."""
    peak = sum(_peak(run) for run in mapped.runs)
    if not math.isfinite(peak):
        key = next(key for key, t in mapped.tensors.items() if not math.isfinite(_peak(t)))
        raise RefusedError(f"{key} holds NaN or infinity", _GO_BACK)
    if peak > 2 * blueprint.proven_peak:
        _run_two_tokens(model)
        blueprint.proven_peak = peak


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN, in one pass and with no memory."""
    if not values.is_floating_point() or not values.numel():
        return 0.0
    if values.element_size() == 1:
        values = values.float()
    low, high = values.aminmax()
    return float(high.maximum(-low))


def _run_two_tokens(model: Any) -> None:
    """Only a model that needs no other input is run."""
    base = model.get_base_model()
    if getattr(base, "main_input_name", None) != "input_ids":
        return
    classifies = "Classification" in type(base).__name__ and not base.config.is_encoder_decoder
    if not (classifies or base.can_generate()):
        return
    inputs = {"input_ids": torch.tensor([[0, 1]], device=base.device)}
    if base.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if model.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING"):
        inputs["task_ids"] = torch.tensor([0], device=base.device)
    logits = model(**inputs, return_dict=True).logits
    if logits.isnan().any() or logits.isposinf().any():
        raise RefusedError("the model's logits are NaN or infinite", _GO_BACK)
