"""Starts SGLang servers with no GPU. It runs in SGLang's environment, and imports nothing of ours.

SGLang's files are unchanged. It computes with its own backends in plain torch, except as in
`do_without_kernels`. Importing it takes far longer than starting a tiny model, so this imports once
and forks for each server. Each line of its input is the JSON of a server's log file and arguments,
and it prints that server's id.
"""

import contextlib
import functools
import gc
import importlib.abc
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import traceback
import types
from pathlib import Path

import torch

NOT_INSTALLED = ("sgl_kernel", "torchvision")
ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "relu2": lambda values: values.relu().square(),
}


class Absent(type):
    """Any name from those packages. It cannot be called, so no answer ever comes from one."""

    def __getattr__(cls, name):
        return absent(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not installed")


def absent(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "_do_native_uint8_resize_on_cpu":  # Called on import, and about images alone.
        return lambda mode: False
    return Absent(f"{owner}.{name}", (), {})


class AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in NOT_INSTALLED:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType):
        module.__version__ = "0.0.0"
        module.__getattr__ = lambda name: absent(module.__name__, name)


def never_pin_memory():
    """Pinning needs a GPU, and SGLang's LoRA code asks for it on every device."""

    def unpinned(create):
        return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor


def run_experts(layer, hidden_states, topk_output, lora, **options):
    """SGLang has only Triton kernels for a LoRA on experts. The routing and the slots stay its own."""
    base, settings = layer.base_layer, layer.moe_runner_config
    output = torch.zeros_like(hidden_states)
    for token, inputs in enumerate(hidden_states):
        slot = lora.token_lora_mapping[token]
        chosen = zip(topk_output.topk_ids[token], topk_output.topk_weights[token], strict=True)
        for expert, weight in chosen:
            first, second = base.w13_weight[expert], base.w2_weight[expert]
            if slot >= 0:  # B is scaled already, and the gate and up have an A each.
                all_a = lora.gate_up_lora_a_weights[slot, expert].split(lora.max_lora_rank)
                all_b = lora.gate_up_lora_b_weights[slot, expert].chunk(len(all_a))
                first = first + torch.cat([b @ a for a, b in zip(all_a, all_b, strict=True)])
                a, b = lora.down_lora_a_weights, lora.down_lora_b_weights
                second = second + b[slot, expert] @ a[slot, expert]
            before, after = (weight, 1) if settings.apply_router_weight_on_input else (1, weight)
            output[token] += second @ activate(first @ inputs * before, settings) * after
    return output


def activate(values, settings):
    if not settings.is_gated:
        return ACTIVATIONS[settings.activation](values)
    gate, up = values.chunk(2)
    return ACTIVATIONS[settings.activation](gate) * up


def do_without_kernels():
    from sglang.srt.lora.layers import FusedMoEWithLoRA
    from sglang.srt.models import llama4
    from sglang.srt.models.deepseek_common import attention_backend_handler as latent

    FusedMoEWithLoRA._forward_with_lora = run_experts
    # Its attention in plain torch reads a latent cache only in the form that decoding uses.
    latent.AttentionBackendRegistry.register("torch_native", latent._dispatch_mla_subtype)
    # On other devices, Llama 4 counts on a rotary kernel that works in place.
    llama4._is_npu = True


@functools.cache
def import_sglang():
    sys.meta_path.append(AbsentPackages())
    never_pin_memory()
    for module in ("launch_server", "srt.entrypoints.http_server", "srt.models.registry"):
        importlib.import_module(f"sglang.{module}")
    do_without_kernels()
    # SGLang asks for "spawn", which CUDA needs, and each of its processes would import it anew.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda method, force=False: None
    gc.freeze()


def serve(log, arguments):
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # By a file, since torch's other way to meet listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{log}.{os.getpid()}"
    run_server(prepare_server_args(arguments))


def main():
    for line in sys.stdin:
        log, arguments = json.loads(line)
        with Path(log).open("ab") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
        with contextlib.redirect_stdout(sys.stderr):
            import_sglang()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that a server's id is gone when it ends.
        server = os.fork()
        if not server:
            try:
                serve(log, arguments)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        print(server, flush=True)


if __name__ == "__main__":
    main()
