"""The directions that ordinary text takes into each layer, which an update must not read.

An update B A moves a layer's output by B A x. With A blind to most of an ordinary x, the model
changes on the task's inputs and little elsewhere. The base writes the ordinary text itself.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from epaup.system.progress import Progress, silent

_TEXTS, _TOKENS = 32, 64
_SHARE = 8  # At most an eighth of a layer's inputs is guarded, and of the tokens that it saw.


def find_guards(
    model: Any,
    layers: Mapping[str, nn.Module],
    count: int,
    sample: Tensor | None = None,
    progress: Progress = silent,
) -> dict[str, Tensor]:
    """N, (inputs, count) and orthonormal, for each layer. Layers with one input share one N."""
    guards: dict[str, Tensor] = {}
    last: list[Tensor] = []

    def measure(name: str, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        progress("measuring ordinary text", len(guards), len(layers))
        if not last or last[0] is not arguments[0]:
            last[:] = arguments[0], _leading(arguments[0], count)
        guards[name] = last[1]

    progress("sampling ordinary text", 0, 1)
    ids = write_sample(model) if sample is None else sample.to(model.device)
    with _undisturbed(model), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(measure, name)))
        model(input_ids=ids, use_cache=False)
    return {name: guard for name, guard in guards.items() if guard.numel()}


def write_sample(model: Any) -> Tensor:
    """Token ids drawn from the model's own distribution, from the start of a document."""
    config = model.config.get_text_config()
    given = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start = next((token for token in given if isinstance(token, int)), 0)
    ids = torch.full((_TEXTS, 1), min(start, config.vocab_size - 1), device=model.device)
    tokens = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS)) - 1
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    with _undisturbed(model):
        written: Tensor = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            num_beams=1,
            use_cache=True,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=start,
            **plain,
        )
    return written


def _leading(inputs: Tensor, count: int) -> Tensor:
    # Unit rows, or the huge activations of a few tokens would take every direction.
    rows = nn.functional.normalize(inputs.flatten(0, -2).float(), dim=1)
    count = min(count, min(rows.shape) // _SHARE)
    if not count:
        return rows.new_zeros(0)
    with torch.autocast(rows.device.type, enabled=False):
        leading: Tensor = torch.svd_lowrank(rows, 2 * count, niter=1)[2][:, :count]
    return leading.bfloat16().float().contiguous()  # Checkpoints hold it in half the bytes.


@contextlib.contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """The same draws each time, with the caller's random state and training mode put back."""
    modes = {module: module.training for module in model.modules()}
    devices = {p.device for p in model.parameters()} - {torch.device("cpu"), torch.device("meta")}
    kind = next((device.type for device in devices), "cuda")
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=kind):
        torch.default_generator.manual_seed(0)
        for device in devices:
            state = torch.Generator(device).manual_seed(0).get_state()
            torch.get_device_module(kind).set_rng_state(state, device)
        model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training
