"""RCRA: cross-entropy, plus how far the predicted coordinates lie from the target's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from epaup.errors import InputError
from epaup_tx.linalg.basis import directions
from epaup_tx.method.losses import Count, labelled, mean_over
from epaup_tx.read.embedding import loaded_embedding

_TOP = 256


def coordinates_of(model: Any) -> Tensor:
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
            coordinates = coordinates_of(coordinates)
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
