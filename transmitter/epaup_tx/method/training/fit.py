"""A plain training loop, and held-out loss."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from epaup.errors import InputError
from epaup.system.progress import Progress, silent
from epaup_tx.method.losses import Loss, cross_entropy, labelled, logits_of
from epaup_tx.method.training.tokens import Tokens, collate

Batch = Mapping[str, Tensor]

_POOLED_BATCHES = 32


def fit(
    model: Any,
    batches: Iterable[Batch],
    steps: int,
    rate: float,
    loss: Loss = cross_entropy,
    progress: Progress = silent,
) -> None:
    """AdamW, with the rate rising over the first tenth of the steps and then falling to zero."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)
    warmup = math.ceil(steps / 10)
    model.train()
    for step, batch in zip(range(steps), batches, strict=False):
        share = min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))
        optimizer.param_groups[0]["lr"] = rate * share
        value = loss(logits_of(model, batch["input_ids"]), batch["labels"])
        value.backward()
        if not torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True).isfinite():
            raise InputError(f"training diverged at step {step + 1}", "lower the learning rate")
        optimizer.step()
        optimizer.zero_grad()
        progress(f"training, loss {value.item():.3f}", step + 1, steps)
    model.eval()


@torch.no_grad()
def mean_loss(model: Any, batches: Iterable[Batch]) -> float:
    """Cross-entropy in nats for each labelled token."""
    model.eval()
    total, count = 0.0, 0
    for batch in batches:
        logits, targets = labelled(logits_of(model, batch["input_ids"]), batch["labels"])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += len(targets)
    return total / count


def in_order(sequences: Sequence[Tokens], size: int) -> Iterator[Batch]:
    """Each sequence once, beside others of its length."""
    return map(collate, _by_length(sequences, size))


def shuffled(sequences: Sequence[Tokens], size: int, seed: int) -> Iterator[Batch]:
    """Epoch after epoch. Batches are cut from sorted pools, so that little of them is padding."""
    random, pool = Random(seed), size * _POOLED_BATCHES
    while True:
        order = random.sample(sequences, len(sequences))
        for start in range(0, len(order), pool):
            groups = _by_length(order[start : start + pool], size)
            yield from map(collate, random.sample(groups, len(groups)))


def _by_length(sequences: Sequence[Tokens], size: int) -> list[list[Tokens]]:
    ordered = sorted(sequences, key=lambda sequence: len(sequence.ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
