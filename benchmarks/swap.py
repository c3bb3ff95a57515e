"""Switch a training step's new version into a model: epaup's engine against PEFT's hotswap.

Both start from a folder on disk. epaup's time is its load and its probe together.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter

from benchmarks.harness.inputs import SIZE_OF_B, SIZE_OF_STEP
from epaup.base.fingerprint import identify_saved
from epaup.cli.terminal import print_table
from epaup_rx.engines.protocol import StoredRelease
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from epaup_rx.mapping.tensors import map_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M"


def add_arguments(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dtype", default="float32", help="the adapter's; default: %(default)s")
    parser.add_argument("--steps", type=int, default=steps, help="versions to time")


def load_base(name: str):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def save_steps(arguments: argparse.Namespace, out: Path, count: int) -> list[Path]:
    """A LoRA on all linear layers, after each of `count` steps as large as real early ones."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=arguments.rank,
        lora_alpha=2 * arguments.rank,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(load_base(arguments.model), config)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in weights.items():
        if ".lora_B." in name:
            weight.data.normal_(std=SIZE_OF_B)
    folders = [out / f"step-{step}" for step in range(count)]
    for folder in folders:
        for weight in weights.values():
            weight.data.add_(torch.randn_like(weight), alpha=SIZE_OF_STEP)
        dtype = getattr(torch, arguments.dtype)
        state = {name: weight.detach().to(dtype) for name, weight in weights.items()}
        model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
    return folders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, steps=15)
    parser.add_argument("--cpu-time", action="store_true", help="for tuning on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {}

    def timed(name, work, *inputs):
        started = clock()
        result = work(*inputs)
        seconds.setdefault(name, []).append(clock() - started)
        return result

    with tempfile.TemporaryDirectory() as scratch:
        first, *steps = save_steps(arguments, Path(scratch), arguments.steps + 1)
        engine = PyTorchEngine(load_base(arguments.model))
        base = identify_saved(arguments.model).base

        def switch(folder):
            loaded = engine.load(StoredRelease("swap", 1, "", base, folder, folder / "derived"))
            timed("probe", engine.probe, loaded)
            return loaded

        gc.collect()  # Before each side's one run, so that neither pays for what came before it.
        live = timed("first", switch, first)
        seconds["first probe"] = seconds.pop("probe")
        stock = load_base(arguments.model)
        gc.collect()
        peer = timed("from_pretrained", peft.PeftModel.from_pretrained, stock, str(first))
        tokens = torch.arange(3, 11)[None]
        for folder in steps:
            old, live = live, timed("switch", switch, folder)
            timed("unload", engine.unload, old)
            timed("hotswap", hotswap_adapter, peer, str(folder), "default", "cpu")
            timed("map", map_tensors, folder / "adapter_model.safetensors")
            with torch.no_grad():
                torch.testing.assert_close(live.model(tokens).logits, peer(tokens).logits)
        count = len(live.mapped.tensors)
        engine.close()

    ms = {name: 1000 * statistics.median(values) for name, values in seconds.items()}
    ms["second"] = 1000 * seconds["switch"][0]
    ms["first hotswap"] = 1000 * seconds["hotswap"][0]

    def compared(what, ours, theirs):
        return what, f"{ms[ours]:.1f} ms", f"{ms[theirs]:.1f} ms", f"{ms[theirs] / ms[ours]:.1f}x"

    rows = [
        compared("a step's new version", "switch", "hotswap"),
        compared("the first of its structure", "first", "from_pretrained"),
        ("  of that, the probe's trial run", f"{ms['first probe']:.1f} ms", "none", ""),
        compared("the second, which needs a module tree", "second", "first hotswap"),
        (f"mapping {count} tensors alone", f"{ms['map']:.1f} ms", "", ""),
        ("unloading the old one", f"{ms['unload']:.1f} ms", "", ""),
    ]
    print_table(["", "epaup", "PEFT", "ratio"], rows)


if __name__ == "__main__":
    main()
