"""Task loss against drift: E-PAUP, LoRA and controls, at several learning rates and seeds.

The task is E2E NLG (Novikova, Dušek and Rieser, CC BY-SA 4.0). Drift is measured on GSM8K (Cobbe
et al., MIT), which no run sees. DATA holds e2e_dev.csv, e2e_test.csv and gsm_test.jsonl. Each run
is appended to RESULTS, so an interrupted study goes on where it stopped.
"""

import argparse
import dataclasses
import json
import math
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path
from random import Random

import numpy as np
import peft
import torch
import transformers

from epaup.cli.terminal import print_table
from epaup_tx.method import RCRA, EpaupModel
from epaup_tx.method.guard import write_sample
from epaup_tx.method.initial import initial_state
from epaup_tx.method.rcra import cross_entropy, labelled
from epaup_tx.method.training.data import Example, read_examples
from epaup_tx.method.training.fit import fit, in_order, logits_of, mean_loss, shuffled
from epaup_tx.method.training.tokens import tokenize
from epaup_tx.read.e_paup.settings import Settings
from epaup_tx.read.e_paup.state import BASIS

RATES, SMALL_RATES = (1e-3, 3e-3, 6e-3), (3e-3, 1e-2, 3e-2)


@dataclasses.dataclass(frozen=True)
class Variant:
    """Without `settings` it is stock PEFT, at `rank` or sized to match the variant `like`."""

    settings: Settings | None = None
    like: Settings | None = None
    rcra: float = 0.0
    random_basis: bool = False
    all_directions: bool = False
    rates: tuple[float, ...] = RATES


VARIANTS = {
    "LoRA": Variant(),
    "attention": Variant(Settings()),
    "attention, no guard": Variant(Settings(guard=0)),
    "attention, random basis": Variant(Settings(), random_basis=True),
    "vocab": Variant(Settings("vocab"), rates=SMALL_RATES),
    "LoRA the size of vocab": Variant(like=Settings("vocab"), rates=SMALL_RATES),
    "attention + RCRA": Variant(Settings(), rcra=0.8),
    "LoRA + RCRA": Variant(rcra=0.8),
    "LoRA the size of attention": Variant(like=Settings()),
    "attention, both sides, no guard": Variant(Settings(sides="both", guard=0)),
    "attention, k = d": Variant(Settings(), all_directions=True),
    "attention + vocab": Variant(Settings("both")),
}


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.base)

        def read(name, columns, count, prompted=True, length=256):
            examples = Random(0).sample(read_examples(options.data / name, columns), count)
            if prompted:
                examples = [dataclasses.replace(e, prompt=f"{e.prompt}\n") for e in examples]
            else:
                examples = [Example(e.place, f"{e.prompt}\n{e.text}") for e in examples]
            return [tokenize([example], tokenizer, length)[0] for example in examples]

        self.train = read("e2e_dev.csv", ("mr", "ref"), 4000)
        self.test = list(in_order(read("e2e_test.csv", ("mr", "ref"), 32), 16))
        self.other = list(in_order(read("gsm_test.jsonl", (), 16, False, 80), 8))
        self.reference = self.predictions(base := self.base())
        self.sample = write_sample(base)
        self.states = {}

    def base(self):
        dtype = getattr(torch, self.options.dtype)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.options.base, dtype=dtype)
        return model.to(self.options.device)

    @torch.no_grad()
    def predictions(self, model):
        pairs = [labelled(logits_of(model.eval(), batch), batch["labels"]) for batch in self.other]
        logits, targets = (torch.cat(part) for part in zip(*pairs, strict=True))
        return logits.log_softmax(1), targets

    def state(self, model, settings):
        """Fresh coefficients. The guards take a while, and are the same for every run."""
        fresh = initial_state(model, dataclasses.replace(settings, guard=0))
        if not settings.guard:
            return fresh
        if settings.form not in self.states:
            with torch.random.fork_rng([]):
                self.states[settings.form] = initial_state(model, settings, self.sample)
        kept = self.states[settings.form]
        return dataclasses.replace(fresh, sides=kept.sides, frozen={**kept.frozen, **fresh.frozen})

    def lora(self, model, like):
        config = {"r": 8, "target_modules": "all-linear"}
        if like:
            size = sum(c.numel() for c in self.state(model, like).coefficients.values())
            whole = initial_state(model, Settings(rank=1, sides="written", guard=0))
            costs = {name: sum(model.get_submodule(name).weight.shape) for name in whole.modules}
            config["r"] = round(size / sum(costs.values()))
            if not config["r"]:  # Rank 1 on as many of the last attention outputs as fit.
                names = [n for n in costs if n.endswith(("o_proj", "attn.c_proj"))]
                config = {"r": 1, "target_modules": names[-round(size / costs[names[0]]) :]}
        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=2 * config["r"], **config)
        with warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(model, config)

    def run(self, variant: Variant, rate: float, seed: int) -> dict:
        model = self.base()
        torch.manual_seed(seed)
        if settings := variant.settings:
            width = model.get_input_embeddings().weight.shape[1]
            k = width if variant.all_directions else None
            state = self.state(model, dataclasses.replace(settings, k=k))
            if variant.random_basis:
                basis = torch.linalg.qr(torch.randn_like(state.frozen[BASIS])).Q
                basis *= math.sqrt(width / basis.shape[1])
                state = dataclasses.replace(state, frozen={**state.frozen, BASIS: basis})
            model = EpaupModel(model, state)
        else:
            model = self.lora(model, variant.like)
        loss = RCRA(model, variant.rcra) if variant.rcra else cross_entropy
        fit(model, shuffled(self.train, 4, seed), self.options.steps, rate, loss)
        (before, targets), (after, _) = self.reference, self.predictions(model)
        nll = torch.nn.functional.nll_loss
        return {
            "parameters": model.get_nb_trainable_parameters()[0],
            "task": mean_loss(model, self.test),
            "kl": (before.exp() * (before - after)).sum(1).mean().item(),
            "rise": (nll(after, targets) - nll(before, targets)).item(),
        }


def read_results(options) -> list[dict]:
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = map(json.loads, lines)
    return [row for row in rows if (row["base"], row["steps"]) == (options.base, options.steps)]


def train_missing(options) -> None:
    done = {(row["variant"], row["rate"], row["seed"]) for row in read_results(options)}
    study = None
    for seed in range(options.seeds):
        for name in options.variants:
            for rate in options.rates or VARIANTS[name].rates:
                if (name, rate, seed) not in done:
                    study, started = study or Study(options), time.process_time()
                    row = {"base": options.base, "steps": options.steps, "variant": name}
                    row |= {"rate": rate, "seed": seed, **study.run(VARIANTS[name], rate, seed)}
                    with options.results.open("a") as file:
                        print(json.dumps(row), file=file)
                    print(f"{name}, {rate:g}, seed {seed}: {time.process_time() - started:.0f} s")


def curves(rows) -> dict[str, list[dict]]:
    """For each variant, the mean over its seeds at each rate."""
    cells = defaultdict(list)
    for row in rows:
        cells[row["variant"], row["rate"]].append(row)
    found = {name: [] for name in VARIANTS}
    for (name, _), runs in sorted(cells.items()):
        means = {key: statistics.mean(run[key] for run in runs) for key in ("task", "kl", "rise")}
        found[name].append({**runs[0], **means, "runs": runs})
    return {name: points for name, points in found.items() if points}


def lora_drift_at(loss: float, lora: list[dict]) -> float:
    """The least drift with which LoRA reaches a loss, along its curve. NaN outside its range."""
    best = min(range(len(lora)), key=lambda index: lora[index]["task"])
    falling = lora[: best + 1][::-1]
    losses, drifts = [p["task"] for p in falling], [math.log(p["kl"]) for p in falling]
    return math.exp(np.interp(loss, losses, drifts, left=math.nan, right=math.nan))


def report(found) -> None:
    def spread(point, key):
        values = [run[key] for run in point["runs"]]
        return f"{point[key]:.3f}" + (f" ± {statistics.stdev(values):.3f}" if values[1:] else "")

    rows = []
    for name, points in found.items():
        for point in points:
            peer = lora_drift_at(point["task"], found["LoRA"]) if "LoRA" in found else math.nan
            ratio = "-" if math.isnan(peer) else f"{point['kl'] / peer:.2f}"
            cells = [spread(point, key) for key in ("task", "kl", "rise")]
            rows.append(
                [name, f"{point['parameters']:,}", point["rate"], len(point["runs"]), *cells, ratio]
            )
    header = [
        "variant",
        "parameters",
        "rate",
        "seeds",
        "task loss",
        "drift (KL)",
        "GSM8K loss rise",
    ]
    print_table([*header, "drift / LoRA's at that loss (target 0.5)"], rows)


def plot(found, options) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(11, 5.2), layout="constrained")
    large, small = figure.subplots(1, 2, width_ratios=(5, 2))
    for (name, points), marker in zip(found.items(), "oo^vsDPXp<>*", strict=False):
        main = name in ("LoRA", "attention")
        style = {"linewidth": 2.8, "zorder": 3} if main else {"linewidth": 1, "alpha": 0.8}
        drifts, losses = ([point[key] for point in points] for key in ("kl", "task"))
        axes = small if VARIANTS[name].rates is SMALL_RATES else large
        axes.plot(drifts, losses, marker=marker, label=name, **style)
    for axes in (large, small):
        axes.set(xscale="log", xlabel="drift: KL from the base on GSM8K")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if axes is large else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.25)
        if axes.lines:
            axes.legend(fontsize="small", loc="upper right" if axes is large else "upper left")
    large.set_ylabel("held-out loss on E2E")
    figure.suptitle(
        f"{options.base}, {options.steps} steps, by learning rate. Lower left is better."
    )
    figure.savefig(options.plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--results", type=Path, default=Path("method_study.jsonl"))
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rates", nargs="+", type=float, help="in place of each variant's own")
    parser.add_argument("--seeds", type=int, default=3, help="0 only reports what RESULTS holds")
    parser.add_argument("--steps", type=int, default=24, help="of four examples each")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    train_missing(options)
    report(found := curves(read_results(options)))
    if options.plot:
        plot(found, options)


if __name__ == "__main__":
    main()
