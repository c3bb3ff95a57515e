"""Cross-entropy and RCRA, in the form that `Trainer` calls."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from epaup.errors import InputError
from epaup_tx.linalg.basis import directions
from epaup_tx.read.embedding import loaded_embedding

IGNORED = -100

Count = Tensor | int | None

_TOP = 256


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


def _coordinates_of(model: Any) -> Tensor:
    """E's three leading principal components, (V, 3), at a mean squared length of 1."""
    embedding = loaded_embedding(model.get_input_embeddings().weight)
    points = torch.from_numpy(embedding.times(directions(embedding, 3, centred=True)))
    points -= points.mean(0)
    return points / (3 * points.square().mean(0)).sqrt().clamp(min=1e-12)


class RCRA:
    """A causal model's loss, for a plain loop or as `Trainer`'s `compute_loss_func`.

    `coordinates` is a table with a row for each token, or a model whose embedding gives one.
    """

    def __init__(self, coordinates: Any, alpha: float = 0.5) -> None:
        if not 0 <= alpha < math.inf:
            raise InputError(f"RCRA's alpha cannot be {alpha}", "use 0.2 to 0.8, or 0 for none")
        if isinstance(coordinates, nn.Module):
            coordinates = _coordinates_of(coordinates)
        self.alpha = alpha
        self.coordinates = torch.as_tensor(coordinates, dtype=torch.float32).detach()
        if self.coordinates.ndim != 2 or not self.coordinates.isfinite().all():
            raise InputError(
                f"coordinates of shape {list(self.coordinates.shape)} are no table of finite values",
                "give one row of three numbers for each token",
            )

    def __call__(self, outputs: Any, labels: Tensor, num_items_in_batch: Count = None) -> Tensor:
        logits, targets = labelled(outputs, labels)
        if len(self.coordinates) != logits.shape[1]:
            raise InputError(
                f"the table has {len(self.coordinates):,} rows for {logits.shape[1]:,} logits",
                "give one row for each logit, padding included",
            )
        self.coordinates = table = self.coordinates.to(logits.device)
        top, tokens = logits.topk(min(_TOP, len(table)), sorted=False)
        expected = (top.softmax(1).unsqueeze(2) * table[tokens]).sum(1)
        distance = (expected - table[targets]).square().sum()
        total = (
            nn.functional.cross_entropy(logits, targets, reduction="sum") + self.alpha * distance
        )
        return mean_over(total, len(targets), num_items_in_batch)
