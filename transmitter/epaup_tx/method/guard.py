"""The directions that ordinary text takes into each layer, which an update must not read.

An update B A moves a layer's output by B A x. With A blind to most of an ordinary x, the model
changes on the task's inputs and little elsewhere. The base writes the ordinary text itself.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from epaup.system.progress import Progress, silent
from epaup_tx.method.sample import check_sample, undisturbed, write_sample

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

    if sample is None:
        sample = write_sample(model, progress=progress)
    ids = check_sample(model, sample)
    with undisturbed(model), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(measure, name)))
        head = model.get_output_embeddings()
        hooks.enter_context(head.register_forward_pre_hook(_first_tokens))
        model(input_ids=ids, use_cache=False)
    return {name: guard for name, guard in guards.items() if guard.numel()}


def _first_tokens(head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
    """No logits are needed, and all of them would take gigabytes."""
    return arguments[0][:, :1]


def _leading(inputs: Tensor, count: int) -> Tensor:
    # Unit rows, or the huge activations of a few tokens would take every direction.
    rows = nn.functional.normalize(inputs.flatten(0, -2).float(), dim=1)
    count = min(count, min(rows.shape) // _SHARE)
    if not count:
        return rows.new_zeros(0)
    with torch.autocast(rows.device.type, enabled=False):
        leading: Tensor = torch.svd_lowrank(rows, 2 * count, niter=1)[2][:, :count]
    return leading.bfloat16().float().contiguous()  # Checkpoints hold it in half the bytes.
