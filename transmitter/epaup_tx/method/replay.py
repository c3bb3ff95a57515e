"""Replay: a loss term that holds a model's predictions on ordinary text to those of its base.

The term is the KL divergence from the base on one text. The base's predictions are worked out
once, and kept as its likeliest tokens at each position, with all the others taken as one.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import peft
import torch
from torch import Tensor

from epaup import lora
from epaup.errors import InputError
from epaup.system.progress import Progress, silent
from epaup_tx.defaults import REPLAY_WEIGHT
from epaup_tx.method.losses import IGNORED, Count, Loss, cross_entropy, logits_of, mean_over
from epaup_tx.method.sample import TEXTS, check_sample, evaluating, write_sample
from epaup_tx.read.e_paup.settings import check_count

_LIKELIEST = 128
_LEAST_REST = 1e-6  # Below this, one minus a sum of probabilities is rounding error.


class Replay:
    """For E-PAUP or any PEFT LoRA. Add `term()` to a loss, or pass it as `compute_loss_func`.

    The base writes `texts` texts, which take turns. `sample` is a batch of token ids, with no
    padding, to replay in their place. `task_loss` is what a call adds the term to.
    """

    def __init__(
        self,
        model: Any,
        weight: float = REPLAY_WEIGHT,
        *,
        texts: int = TEXTS,
        sample: Tensor | None = None,
        task_loss: Loss = cross_entropy,
        progress: Progress = silent,
    ) -> None:
        if not 0 <= weight < math.inf:
            raise InputError(f"replay's weight cannot be {weight}", "use 1 to 10, or 0 for none")
        check_count("texts", texts, 1)
        self.weight = weight
        self._model = model
        self._task_loss = task_loss
        self._turn = 0
        self._expected: list[tuple[Tensor, Tensor]] = []
        with torch.no_grad(), _as_base(model):
            if sample is None:
                sample = write_sample(model, texts, progress)
            self._texts = check_sample(model, sample)
            for ids in self._texts:
                progress("reading ordinary text", len(self._expected), len(self._texts))
                predicted = self._predict(ids)
                likeliest = predicted.topk(min(_LIKELIEST, predicted.shape[1]))
                self._expected.append((likeliest.indices.cpu(), likeliest.values.cpu()))

    def term(self) -> Tensor:
        """The weight times the mean divergence on the next text, in nats a token."""
        place = self._turn % len(self._texts)
        self._turn += 1
        predicted = self._predict(self._texts[place])
        tokens, expected = (kept.to(predicted.device) for kept in self._expected[place])
        base = _with_the_rest(expected)
        adapted = _with_the_rest(predicted.gather(1, tokens))
        return self.weight * (base.exp() * (base - adapted)).sum(1).mean()

    def __call__(self, outputs: Any, labels: Tensor, num_items_in_batch: Count = None) -> Tensor:
        loss = self._task_loss(outputs, labels, num_items_in_batch)
        if not torch.is_grad_enabled():
            return loss  # An evaluation is of the task alone.
        # Each batch of a step takes a share of the term, so that accumulating does not multiply it.
        in_batch = int((labels[..., 1:] != IGNORED).sum())
        return loss + mean_over(in_batch * self.term(), in_batch, num_items_in_batch)

    def _predict(self, ids: Tensor) -> Tensor:
        """Log-probabilities, (tokens, V), with no dropout: it is the served model that counts."""
        with evaluating(self._model):
            logits = logits_of(self._model, ids.unsqueeze(0))
        return logits[0].float().log_softmax(1)


def _with_the_rest(likeliest: Tensor) -> Tensor:
    """Log-probabilities, (n, k), and in one more column that of every other token."""
    rest = 1 - likeliest.exp().sum(1, keepdim=True)
    kept = likeliest.clamp(min=torch.finfo(likeliest.dtype).min)  # A banned token has -inf.
    return torch.cat([kept, rest.clamp(min=_LEAST_REST).log()], 1)


@contextlib.contextmanager
def _as_base(model: Any) -> Iterator[None]:
    """Switch the adapter off, so that one which is already trained is still held to its base."""
    # PiSSA and its kin move part of the base into the adapter, so there the base is the model now.
    is_peft = isinstance(model, peft.PeftModel)
    if not is_peft or lora.rewrites_base(model.active_peft_config.to_dict()):
        yield
        return
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, is_trainable in trainable.items():  # PEFT unfreezes the whole adapter.
            parameter.requires_grad_(is_trainable)
