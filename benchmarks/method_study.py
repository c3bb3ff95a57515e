"""Task loss against drift: E-PAUP and LoRA, alone, with the guard and with replay, and CorDA.

The tasks are E2E NLG (Novikova, Dušek and Rieser, CC BY-SA 4.0) and GSM8K (Cobbe et al., MIT).
DATA holds e2e_dev.csv, e2e_test.csv and gsm_test.jsonl. Drift is the KL divergence from the base on
prose and code from Python's own library, and on the other task. Each run is appended to RESULTS,
so an interrupted study goes on where it stopped.
"""

import argparse
import json
import multiprocessing
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.harness.study import RATE, TASKS, TEXTS, VARIANTS, Run, Setup, measure
from epaup.cli.terminal import print_table
from epaup.system.parallel import thread_count

COLOURS = {"LoRA": "#6e7781", "CorDA": "#bf8700", "E-PAUP": "#1f6feb"}
MARKERS = {"": "o", "guard": "s", "replay": "^", "guard + replay": "D"}


def plan(options):
    """Each variant's own rate with every seed, and then its other rates with the first."""
    runs = []
    for name in options.variants:
        variant = VARIANTS[name]
        seeds = range(min(options.seeds, variant.most_seeds))
        for task in TASKS:
            runs += [Run(task, name, variant.rate, seed) for seed in seeds]
            runs += [Run(task, name, rate, 0) for rate in variant.other_rates if seeds]
    return sorted(runs, key=lambda run: run.seed)


def read_results(options):
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = {}
    for row in map(json.loads, lines):
        if (row["base"], row["steps"]) == (options.base, options.steps):
            results[Run(*row["run"])] = row
    return results


def train_missing(options):
    setup = Setup(options.data, options.base, options.steps, options.device)
    done = read_results(options)
    jobs = [(setup, run) for run in plan(options) if run not in done]
    if not jobs:
        return
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for number, row in enumerate(pool.imap_unordered(measure, jobs), 1):
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)
            print(f"{number} of {len(jobs)}:", *row["run"], flush=True)


def by_seed(results):
    """The rows of each task, variant and rate."""
    groups = defaultdict(list)
    for run, row in sorted(results.items()):
        groups[run.task, run.variant, run.rate].append(row)
    return groups


def mean_drift(row):
    return statistics.mean(row["drift"].values())


def spread(values):
    values = list(values)
    deviation = f" ± {statistics.stdev(values):.3f}" if values[1:] else ""
    return f"{statistics.mean(values):.3f}{deviation}"


def report(groups):
    for task in TASKS:
        lines = []
        lora = groups.get((task, "LoRA", RATE))
        for name, variant in VARIANTS.items():
            rows = groups.get((task, name, variant.rate))
            if not rows:
                continue
            each = [statistics.mean(row["drift"][text] for row in rows) for text in TEXTS]
            step = statistics.median(row["step"] for row in rows)
            ratio = f"{step / statistics.median(row['step'] for row in lora):.2f}x" if lora else "-"
            quality = spread(row["loss"] for row in rows), spread(map(mean_drift, rows))
            cost = f"{step:.2f} s", ratio, f"{statistics.median(r['set_up'] for r in rows):.0f} s"
            drifts = " / ".join(f"{drift:.3f}" for drift in each)
            lines.append([name, f"{variant.rate:g}", len(rows), *quality, drifts, *cost])
        header = [task, "rate", "seeds", "task loss", "drift", " / ".join(TEXTS)]
        print_table([*header, "a step", "of LoRA's", "set-up"], lines)
        print()


def plot(groups, options):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(TASKS)), TASKS, strict=True):
        for name, variant in VARIANTS.items():
            curve = [rows for key, rows in groups.items() if key[:2] == (task, name)]
            if not curve or variant.most_seeds == 1:
                continue
            drifts = [statistics.mean(map(mean_drift, rows)) for rows in curve]
            losses = [statistics.mean(row["loss"] for row in rows) for rows in curve]
            family, _, added = name.partition(" + ")
            axes.plot(drifts, losses, color=COLOURS[family], marker=MARKERS[added], label=name)
        axes.set(title=task, xscale="log", ylabel="held-out loss")
        axes.set_xlabel("drift: KL from the base on other text")
        axes.set_xticks([0.02, 0.05, 0.1, 0.2, 0.5, 1])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.25)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.suptitle(
        f"{options.base}, {options.steps} steps. Lines join learning rates. Lower left is better."
    )
    figure.savefig(options.plot, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--results", type=Path, default=Path("method_study.jsonl"))
    parser.add_argument("--base", default="distilbert/distilgpt2")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=3, help="0 only reports what RESULTS holds")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=thread_count(), help="of one thread each")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    options = parser.parse_args()
    train_missing(options)
    groups = by_seed(read_results(options))
    report(groups)
    if options.plot:
        plot(groups, options)


if __name__ == "__main__":
    main()
