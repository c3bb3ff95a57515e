"""Cross-entropy, and what every loss here shares: the form that `Trainer` calls."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

IGNORED = -100

Count = Tensor | int | None


class Loss(Protocol):
    def __call__(self, outputs: Any, labels: Tensor, num_items_in_batch: Count = None) -> Tensor:
        """The mean over labelled tokens. Labels are unshifted, as a model takes them.

        With gradient accumulation, `num_items_in_batch` is the count over the whole step.
        """


def cross_entropy(outputs: Any, labels: Tensor, num_items_in_batch: Count = None) -> Tensor:
    logits, targets = labelled(outputs, labels)
    total = nn.functional.cross_entropy(logits, targets, reduction="sum")
    return mean_over(total, len(targets), num_items_in_batch)


def logits_of(model: Any, ids: Tensor) -> Tensor:
    """A bfloat16 model's float32 adapter is computed in bfloat16 too."""
    half = model.dtype == torch.bfloat16
    with torch.autocast(model.device.type, torch.bfloat16, enabled=half):
        logits: Tensor = model(input_ids=ids.to(model.device), use_cache=False).logits
    return logits


def labelled(outputs: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 logits, (n, V), of each position whose next token has a label, and those labels."""
    logits = outputs if isinstance(outputs, Tensor) else outputs["logits"]
    targets = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED).to(logits.device).flatten()
    kept = (targets != IGNORED).nonzero().squeeze(1)
    return logits.flatten(0, -2).index_select(0, kept).float(), targets[kept]


def mean_over(total: Tensor, in_batch: int, in_step: Count) -> Tensor:
    """A sum over one batch's labels, as its part of the mean over the step's."""
    count = in_batch if in_step is None else in_step
    return total / torch.as_tensor(count, device=total.device).clamp(min=1)
