"""One sequence, a token at a time. Nothing here is shared with another request."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from epaup.errors import RefusedError
from epaup_rx.engines.pytorch.generation.request import Sampling

_GREEDY_BELOW = 1e-5
_CACHE_NAMES = ("cache", "past_key_values")  # Since transformers 5.24, and before.


@dataclass(frozen=True)
class NextToken:
    token: int
    logprob: float = 0.0
    likeliest: tuple[tuple[int, float], ...] = ()
    """Like `logprob`, of the model's own distribution: before biases and temperature."""


def base_of(model: Any) -> Any:
    """The transformers model inside a PEFT model, or the plain base itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def adapter_option(model: Any, name: str) -> Any:
    """From the adapter's config. None if it has no such option, or there is no adapter."""
    return getattr(model.active_peft_config, name, None) if isinstance(model, PeftModel) else None


def new_generator(seed: int | None) -> torch.Generator:
    """On the CPU, so that a seed gives the same draws on any device."""
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else seed)


def generate(
    model: Any, prompt: list[int], sampling: Sampling, generator: torch.Generator
) -> Iterator[NextToken]:
    """Goes on for as long as it is asked. `model.generate` cannot be paused between tokens."""
    decoder = _Decoder(model, prompt)
    chosen: list[int] = []
    with vars(model).get("generating", nullcontext)():  # A plain base has nothing to prepare.
        while True:
            with torch.inference_mode():
                logits = decoder.logits_after(chosen)
                if not logits.max().isfinite():
                    raise RefusedError("the model's logits are NaN or infinite for this prompt")
                chosen.append(_choose(logits, chosen, sampling, generator))
                step = _report(logits, chosen[-1], sampling.logprobs)
            yield step


class _Decoder:
    """Runs only the newest token where the model has a cache, and else the whole sequence."""

    def __init__(self, model: Any, prompt: list[int]) -> None:
        self._model = model
        self._base = base_of(model)
        self._prompt = prompt
        self._state: dict[str, Any] = {}
        self._options = {"logits_to_keep": 1} if self._base._supports_logits_to_keep() else {}
        # An activated LoRA looks for its invocation tokens in each input.
        self._caches = not adapter_option(model, "alora_invocation_tokens")
        # Virtual tokens are in the cache after the first step, and must not be added again.
        self._continuing = self._base if adapter_option(model, "is_prompt_learning") else model

    def logits_after(self, chosen: list[int]) -> Tensor:
        seq2seq = self._base.config.is_encoder_decoder
        if self._state:
            rows = {"decoder_input_ids" if seq2seq else "input_ids": chosen[-1:]}
        elif seq2seq:
            start = self._base.generation_config.decoder_start_token_id
            rows = {"input_ids": self._prompt, "decoder_input_ids": [start, *chosen]}
        else:
            rows = {"input_ids": self._prompt + chosen}
        inputs = {key: torch.tensor([row], device=self._base.device) for key, row in rows.items()}
        run = self._continuing if self._state else self._model
        output = run(
            **inputs, **self._state, **self._options, use_cache=self._caches, return_dict=True
        )
        caches = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        self._caches = self._caches and bool(caches)
        if self._caches:
            self._state.update(caches)
            if seq2seq:
                self._state["encoder_outputs"] = (output.encoder_last_hidden_state,)
        logits: Tensor = output.logits[0, -1].float()
        return logits


def _choose(logits: Tensor, before: list[int], how: Sampling, generator: torch.Generator) -> int:
    if how.logit_bias:
        tokens = torch.tensor(list(how.logit_bias), device=logits.device)
        logits = logits.index_add(0, tokens, logits.new_tensor(list(how.logit_bias.values())))
    if before and (how.presence_penalty or how.frequency_penalty):
        counts = torch.tensor(before, device=logits.device).bincount(minlength=len(logits))
        logits = logits - how.frequency_penalty * counts - how.presence_penalty * (counts > 0)
    if how.temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    chances = (logits.double().cpu() / how.temperature).softmax(0)
    order = None
    if how.top_k > 0:
        chances, order = chances.topk(min(how.top_k, len(chances)))
    elif how.top_p < 1:
        # What lies under this holds less than 1 - top_p in all, so it need not be sorted.
        (likely,) = torch.where(chances >= (1 - how.top_p) / (2 * len(chances)))
        chances, ranks = chances[likely].sort(descending=True, stable=True)
        order = likely[ranks]
    totals = chances.cumsum(0)
    if how.top_p < 1:
        share = how.top_p * (float(totals[-1]) if how.top_k > 0 else 1.0)
        totals = totals[: int(torch.searchsorted(totals, share)) + 1]
    draw = float(torch.rand((), dtype=torch.float64, generator=generator)) * float(totals[-1])
    index = min(int(torch.searchsorted(totals, draw, right=True)), len(totals) - 1)
    return index if order is None else int(order[index])


def _report(logits: Tensor, token: int, likeliest: int | None) -> NextToken:
    if likeliest is None:
        return NextToken(token)
    # JSON has no infinity, and this is the floor that OpenAI reports.
    logprobs = logits.log_softmax(0).clamp(min=-9999.0)
    values, tokens = logprobs.topk(min(likeliest, len(logprobs)))
    pairs = zip(tokens.tolist(), values.tolist(), strict=True)
    return NextToken(token, float(logprobs[token]), tuple(pairs))
