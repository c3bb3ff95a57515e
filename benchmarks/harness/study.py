"""The method study's variants, and one run of it: train, then measure task loss and drift."""

import argparse
import dataclasses
import functools
import logging
import pydoc_data.topics
import tempfile
import time
import warnings
from pathlib import Path
from random import Random
from typing import NamedTuple

import peft
import torch
import transformers
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda

from epaup_tx.method import RCRA, EpaupModel, Replay
from epaup_tx.method.initial import initial_state
from epaup_tx.method.losses import cross_entropy, labelled, logits_of
from epaup_tx.method.sample import write_sample
from epaup_tx.method.training.data import read_examples
from epaup_tx.method.training.records import Example
from epaup_tx.method.training.tokens import tokenize
from epaup_tx.method.training.train import fit, in_order, mean_loss, shuffled
from epaup_tx.read.e_paup.settings import Settings
from epaup_tx.read.e_paup.state import Side

TASKS = {"E2E": 4, "GSM8K": 2}
"""The examples in a step of each, which come to a few hundred tokens."""
TEXTS = ("prose", "code", "the other task")
RATE = 2e-3
_LOWER_RATES = (5e-4, 1e-3)
_UNGUARDED = Settings(guard=0)
_PROBES, _PROBE_TOKENS = 6, 192  # Longer than the texts that the guard and replay see.
_GSM8K_HELD_OUT = 256


@dataclasses.dataclass(frozen=True)
class Variant:
    adapter: str
    """lora, corda, guarded-lora or e-paup."""
    settings: Settings = _UNGUARDED
    replay: bool = False
    rcra: float = 0.0
    rate: float = RATE
    other_rates: tuple[float, ...] = ()
    most_seeds: int = 100


VARIANTS = {
    "LoRA": Variant("lora", other_rates=_LOWER_RATES),
    "CorDA": Variant("corda", other_rates=(*_LOWER_RATES, 4e-3)),
    "LoRA + guard": Variant("guarded-lora", Settings()),
    "LoRA + replay": Variant("lora", replay=True),
    "E-PAUP": Variant("e-paup"),
    "E-PAUP + guard": Variant("e-paup", Settings(), other_rates=_LOWER_RATES),
    "E-PAUP + replay": Variant("e-paup", replay=True, other_rates=_LOWER_RATES),
    "E-PAUP + guard + replay": Variant("e-paup", Settings(), replay=True),
    "E-PAUP + RCRA": Variant("e-paup", rcra=0.5, most_seeds=1),
    "E-PAUP on both sides": Variant("e-paup", Settings(sides="both", guard=0), most_seeds=1),
    "E-PAUP's vocab form": Variant("e-paup", Settings("vocab", guard=0), rate=1e-2, most_seeds=1),
}


class Setup(NamedTuple):
    data: Path
    base: str
    steps: int
    device: str


class Run(NamedTuple):
    task: str
    variant: str
    rate: float
    seed: int


def measure(job):
    """One run's row, in a worker process."""
    setup, run = job
    return {"base": setup.base, "steps": setup.steps, "run": run, **_study(setup).measure(run)}


@functools.cache
def _study(setup):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("epaup.train").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    return _Study(setup)


class _Study:
    """What runs share. Work that is done once is timed once, and counted in each that needs it."""

    def __init__(self, setup):
        self._setup = setup
        # On the CPU, other processes then do not change the times.
        self._clock = time.process_time if setup.device == "cpu" else time.perf_counter
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(setup.base)
        self._scratch = tempfile.TemporaryDirectory()
        e2e = read_examples(setup.data / "e2e_dev.csv", ("mr", "ref"))
        e2e_test = Random(1).sample(read_examples(setup.data / "e2e_test.csv", ("mr", "ref")), 96)
        gsm = read_examples(setup.data / "gsm_test.jsonl", ())
        gsm_test = Random(1).sample(gsm[:_GSM8K_HELD_OUT], 32)
        self._training = {"E2E": self._task(e2e), "GSM8K": self._task(gsm[_GSM8K_HELD_OUT:])}
        self._held_out = {"E2E": self._task(e2e_test), "GSM8K": self._task(gsm_test)}
        self._probes = {
            "prose": self._passages("".join(pydoc_data.topics.topics.values())),
            "code": self._passages(Path(argparse.__file__).read_text()),
            "E2E": self._texts(example.text for example in e2e_test[: 4 * _PROBES]),
            "GSM8K": self._texts(f"{e.prompt}\n{e.text}" for e in gsm_test[:_PROBES]),
        }
        base = self._base()
        self._expected = {text: list(self._predict(base, text)) for text in self._probes}
        began = self._clock()
        self._sample = write_sample(base)
        self._sample_seconds = self._clock() - began
        self._corda_seconds = None

    def measure(self, run):
        variant = VARIANTS[run.variant]
        model = self._base()
        torch.manual_seed(run.seed)
        began = self._clock()
        model = self._adapt(model, variant)
        loss = RCRA(model, variant.rcra) if variant.rcra else cross_entropy
        if variant.replay:
            loss = Replay(model, sample=self._sample, task_loss=loss)
        set_up = self._clock() - began
        if variant.adapter == "corda":
            set_up = self._corda_seconds = self._corda_seconds or set_up
        if variant.adapter == "corda" or variant.replay or variant.settings.guard:
            set_up += self._sample_seconds
        batches = shuffled(self._training[run.task], TASKS[run.task], run.seed)
        began = self._clock()
        fit(model, batches, self._setup.steps, run.rate, loss)
        step = (self._clock() - began) / self._setup.steps
        others = [text for text in self._probes if text != run.task]
        return {
            "loss": mean_loss(model, in_order(self._held_out[run.task], TASKS[run.task])),
            "drift": {
                kind: self._drift(model, text) for kind, text in zip(TEXTS, others, strict=True)
            },
            "step": step,
            "set_up": set_up,
        }

    def _base(self):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self._setup.base, dtype=torch.bfloat16).to(self._setup.device)

    def _adapt(self, model, variant):
        stock = {"task_type": "CAUSAL_LM", "r": 8, "target_modules": "all-linear"}
        if variant.adapter == "lora":
            return peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16, **stock))
        if variant.adapter == "corda":
            return self._corda(model, stock)
        state = initial_state(model, variant.settings, self._sample)
        if variant.adapter == "guarded-lora":
            state = _without_basis(state)
        return EpaupModel(model, state)

    def _corda(self, model, stock):
        """In its knowledge-preserving mode, on the guard's text, with alpha = r as PEFT shows it."""
        config = peft.LoraConfig(
            lora_alpha=stock["r"],
            init_lora_weights="corda",
            corda_config=CordaConfig(f"{self._scratch.name}/corda.pt", corda_method="kpm"),
            **stock | {"target_modules": list(initial_state(model, _UNGUARDED).targets)},
        )

        def read_sample():
            for ids in self._sample.split(1):
                model.base_model(input_ids=ids)

        preprocess_corda(model, config, read_sample)
        return peft.get_peft_model(model, config)

    def _drift(self, model, text):
        pairs = zip(self._expected[text], self._predict(model, text), strict=True)
        divergences = [(before.exp() * (before - after)).sum(1) for before, after in pairs]
        return torch.cat(divergences).mean().item()

    @torch.no_grad()
    def _predict(self, model, text):
        for batch in in_order(self._probes[text], 2):
            logits, _ = labelled(logits_of(model.eval(), batch["input_ids"]), batch["labels"])
            yield logits.log_softmax(1)

    def _task(self, examples):
        prompted = [dataclasses.replace(e, prompt=f"{e.prompt}\n") for e in examples]
        return tokenize(prompted, self._tokenizer, 256)

    def _passages(self, text):
        stride = len(text) // _PROBES
        return self._texts(text[n * stride :][:2000] for n in range(_PROBES))

    def _texts(self, texts):
        return [tokenize([Example("", text)], self._tokenizer, _PROBE_TOKENS)[0] for text in texts]


def _without_basis(state):
    """A plain LoRA that keeps the guards: each left factor is free, and starts at zero."""
    coefficients = dict(state.coefficients)
    for key, side in state.sides.items():
        if side.basis:
            coefficients[key] = state.frozen[side.basis] @ coefficients[key]
    sides = {key: Side("", side.guard) for key, side in state.sides.items()}
    return dataclasses.replace(state, coefficients=coefficients, sides=sides)
