"""Shows that an engine applies an adapter. They all answer 200 while they serve the base."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from epaup.errors import RefusedError, UnavailableError
from epaup_rx.engines.checks.vetting import Vetted

REQUEST = {"prompt": list(range(40, 56)), "max_tokens": 1, "temperature": 0, "logprobs": 5}
"""Token ids, which every model has, so that no tokenizer can fold the prompt into one token."""

NOT_A_NUMBER = {"choices": [{"logprobs": {"top_logprobs": [{"": math.nan}]}}]}
"""The answer of a server that fails to write NaN as JSON."""

Ask = Callable[[float], Any]
"""Answers REQUEST with the update times a gain: 0 is the base, and 1 the adapter as it is."""

_BEYOND_ROUNDING = 0.25  # Of a log-probability. Batching alone moves a 16-bit model by less.
_BEYOND_NOISE, _LEAST_CHANGE = 4.0, 1e-3


class Prober:
    """Remembers which sets of modules an engine has been seen to apply."""

    def __init__(self) -> None:
        self._applied: set[int] = set()

    def probe(self, label: str, adapter: Vetted, ask: Ask) -> None:
        layout = hash(frozenset(module.name for module in adapter.modules))
        answer, base = _logprobs(ask(1)), _logprobs(ask(0))
        if not all(map(math.isfinite, answer)):
            raise RefusedError(
                f"with {label} the engine computes NaN",
                "check the adapter's scale, and that the engine's dtype is wide enough for it",
            )
        change = _distance(answer, base)
        if change <= (0 if layout in self._applied else _BEYOND_ROUNDING):
            # An early training step can vanish in rounding, so ask again with it made large.
            if not (size := _size(adapter)):
                return
            # Not against the base: in a batch, vLLM's CPU kernels give the base some adapter.
            noise = _distance(_logprobs(ask(1)), answer)
            needed = min(_BEYOND_ROUNDING, _BEYOND_NOISE * noise + _LEAST_CHANGE)
            if _distance(_logprobs(ask(max(2.0, 2 / size))), answer) <= needed:
                raise RefusedError(
                    f"the engine accepts {label}, but answers as the base model does",
                    f"check that it supports LoRA on modules like {adapter.modules[0].name}",
                )
        self._applied.add(layout)


def _logprobs(response: Any) -> list[float]:
    """The likeliest tokens' log-probabilities, in either of OpenAI's two layouts."""
    try:
        found = response["choices"][0]["logprobs"]
        if "content" in found:
            values = [entry["logprob"] for entry in found["content"][0]["top_logprobs"]]
        else:
            values = list(found["top_logprobs"][0].values())
    except (LookupError, TypeError, AttributeError):
        values = []
    if not values:
        raise UnavailableError(
            "the engine's answer to the probe has no log-probabilities",
            "check that its settings allow `logprobs: 5`",
        )
    return sorted((math.nan if value is None else value for value in values), reverse=True)


def _distance(first: list[float], second: list[float]) -> float:
    return float(np.max([abs(a - b) for a, b in zip(first, second, strict=False)]))


def _size(adapter: Vetted) -> float:
    """How large the largest update's outputs are beside its inputs: ‖scale · B A‖ / √outputs.

    Embeddings are left out, since they may change only tokens that the probe lacks.
    """
    tensors, largest = adapter.tensors(), 0.0
    for module in adapter.modules:
        if module.kind == "linear":
            a, b = (tensors[key].astype(np.float64) for key in (module.a, module.b))
            square = max(0.0, float(np.sum((b.T @ b) * (a @ a.T))))
            largest = max(largest, abs(module.scale) * math.sqrt(square / module.outputs))
    return largest
