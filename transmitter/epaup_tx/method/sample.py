"""Ordinary text, which the base writes itself. The guard and replay both protect it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from epaup.errors import InputError
from epaup.system.progress import Progress, silent

TEXTS = 64
_TOKENS = 128
_TEXTS_AT_ONCE = 64


def write_sample(model: Any, texts: int = TEXTS, progress: Progress = silent) -> Tensor:
    """Token ids, (texts, tokens), drawn from the model's distribution from a document's start."""
    config = model.config.get_text_config()
    given = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start = next((token for token in given if isinstance(token, int)), 0)
    starts = torch.full((texts, 1), min(start, config.vocab_size - 1), device=model.device)
    new_tokens = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS)) - 1
    written: list[Tensor] = []
    with undisturbed(model):
        for ids in starts.split(_TEXTS_AT_ONCE):
            progress("sampling ordinary text", len(written) * _TEXTS_AT_ONCE, texts)
            batch = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[_draw],
                do_sample=False,
                repetition_penalty=1.0,
                num_beams=1,
                use_cache=True,
                min_new_tokens=new_tokens,
                max_new_tokens=new_tokens,
                pad_token_id=start,
            )
            written.append(batch)
    return torch.cat(written)


def check_sample(model: Any, sample: Tensor) -> Tensor:
    """A user's own sample, on the model's device."""
    vocabulary = model.config.get_text_config().vocab_size
    is_batch = isinstance(sample, Tensor) and sample.ndim == 2 and sample.numel() > 0
    if not is_batch or sample.is_floating_point() or sample.min() < 0 or sample.max() >= vocabulary:
        raise InputError(
            f"the sample is not a tensor of token ids under {vocabulary:,} with a row for each text",
            "tokenize texts with the base's tokenizer, and cut them to one length",
        )
    return sample.to(model.device, torch.long)


def _draw(ids: Tensor, scores: Tensor) -> Tensor:
    """Scores whose largest is a fair draw. torch's sampling takes a random number for each token."""
    cumulative = scores.softmax(1).cumsum(1)
    total = cumulative[:, -1:]
    # In (0, total], so that it never falls on a token with no probability.
    point = (1 - torch.rand_like(total)) * total
    return torch.zeros_like(scores).scatter_(1, torch.searchsorted(cumulative, point), 1.0)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run with no dropout, and put each module's mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """The same draws each time, with the caller's random state and training mode put back."""
    devices = {p.device for p in model.parameters()} - {torch.device("cpu"), torch.device("meta")}
    kind = next((device.type for device in devices), "cuda")
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=kind), evaluating(model):
        torch.default_generator.manual_seed(0)
        for device in devices:
            state = torch.Generator(device).manual_seed(0).get_state()
            torch.get_device_module(kind).set_rng_state(state, device)
        yield
