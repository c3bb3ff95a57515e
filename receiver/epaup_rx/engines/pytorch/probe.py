"""Showing that a loaded version can answer, before any request gets it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from epaup.errors import RefusedError
from epaup_rx.engines.pytorch.base import BaseModel
from epaup_rx.engines.pytorch.binding.trees import Tree
from epaup_rx.mapping.tensors import Mapped

_GO_BACK = "the training has diverged; publish an earlier checkpoint"


@torch.no_grad()
def probe(model: Any, mapped: Mapped, tree: Tree) -> None:
    """Read every value, and run the model if its structure is new or its values have jumped."""
    peak = sum(_peak(run) for run in mapped.runs)
    if not math.isfinite(peak):
        key = next(key for key, t in mapped.tensors.items() if not math.isfinite(_peak(t)))
        raise RefusedError(f"{key} holds NaN or infinity", _GO_BACK)
    if peak > 2 * tree.blueprint.proven_peak or not tree.is_settled:
        _run_two_tokens(model, tree)
        tree.blueprint.proven_peak, tree.is_settled = peak, True


class _OwnLayersOnly(TorchFunctionMode):
    """Refuses a run that meets a weight of the caller's, as by a patch of a layer's class."""

    def __init__(self, base: BaseModel) -> None:
        callers = base.callers() if base.callers else None
        weights = () if callers is None else callers.parameters()
        self._theirs = {id(weight): weight for weight in weights}

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(id(value) in self._theirs for value in args):
            raise RefusedError(
                "a patch runs the layers of the model that you gave, which have no adapter",
                "have the patch reach layers through `self`, or pass an unpatched model",
            )
        return function(*args, **(kwargs or {}))


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN, in one pass and with no memory."""
    if not values.is_floating_point() or not values.numel():
        return 0.0
    if values.element_size() == 1:
        values = values.float()
    low, high = values.aminmax()
    return float(high.maximum(-low))


def _run_two_tokens(model: Any, tree: Tree) -> None:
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
    with _OwnLayersOnly(tree.blueprint.base):
        logits = model(**inputs, return_dict=True).logits
    if logits.isnan().any() or logits.isposinf().any():
        raise RefusedError("the model's logits are NaN or infinite", _GO_BACK)
