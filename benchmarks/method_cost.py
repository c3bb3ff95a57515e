"""What E-PAUP costs beside a stock PEFT LoRA of the same rank and layers: steps, tokens, bytes."""

import argparse
import os
import statistics
import tempfile
import time
import warnings

import peft
import torch
import transformers

from epaup.cli.terminal import print_table
from epaup.system.progress import format_bytes
from epaup_tx import Publisher
from epaup_tx.method import RCRA, Replay, attach
from epaup_tx.method.losses import cross_entropy, logits_of


def trainer(model, ids, loss=cross_entropy):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step():
        loss(logits_of(model.train(), ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def writer(model, ids, tokens):
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return lambda: model.eval().generate(input_ids=ids[:1, :8], **options)


def in_turn(jobs, options) -> list[float]:
    """The median seconds of each job. They take turns, after one round that is not counted."""
    clock = time.process_time if options.cpu else time.perf_counter
    seconds = [[] for _ in jobs]
    for _ in range(options.repeats + 1):
        for job, times in zip(jobs, seconds, strict=True):
            started = clock()
            job()
            times.append(clock() - started)
    return [statistics.median(times[1:]) for times in seconds]


def compare(form: str, options: argparse.Namespace, publisher: Publisher):
    def base():
        dtype = getattr(torch, options.dtype)
        return transformers.AutoModelForCausalLM.from_pretrained(options.base, dtype=dtype)

    def row(what, ours, theirs, shown):
        return [f"{form}: {what}", shown(ours), shown(theirs), f"{ours / theirs:.2f}x"]

    model = attach(base(), form)
    targets = list(model.epaup_state().targets)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=targets)
    lora = peft.get_peft_model(base(), config)
    ids = torch.randint(model.config.vocab_size, (4, 128))
    losses = {
        "step of 512 tokens": cross_entropy,
        "step with RCRA": RCRA(model),
        "step with replay": Replay(model, texts=2),
    }
    steps = [trainer(lora, ids), *(trainer(model, ids, loss) for loss in losses.values())]
    theirs, *ours = in_turn(steps, options)
    for what, seconds in zip(losses, ours, strict=True):
        yield row(what, seconds, theirs, "{:.2f} s".format)
    published = publisher.publish(model, form)
    served = peft.PeftModel.from_pretrained(base(), publisher.fetch(form))
    ours, theirs = in_turn([writer(m, ids, 16) for m in (served, lora)], options)
    yield row("tokens a second", 16 / ours, 16 / theirs, "{:.1f}".format)
    if sent := published.recipes.get("expand"):
        full = published.recipes["full"]
        sizes = [format_bytes(sent), f"{format_bytes(full)} by full", f"{full / sent:.1f}x fewer"]
        yield [f"{form}: bytes by expand", *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="count processor time, not wall time")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", UserWarning)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith("EPAUP_")]:
            del os.environ[name]
        os.environ["EPAUP_HOME"] = home
        with Publisher() as publisher:
            rows = [r for form in ("attention", "vocab") for r in compare(form, options, publisher)]
    print_table(["", "E-PAUP", "LoRA", "ratio"], rows)


if __name__ == "__main__":
    main()
