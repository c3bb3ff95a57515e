"""Adapters that are really trained, for the benchmarks whose result depends on the values.

Each run is trained once and kept in a cache folder. The data is public:
E2E NLG (Novikova, Dušek and Rieser; CC BY-SA 4.0) and GSM8K (Cobbe et al.; MIT).
"""

import argparse
import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path

import peft
import platformdirs
import torch
import transformers

RANK, STEPS, RATE, SLOW_RATE = 16, 100, 3e-4, 1e-5
FULL_STEPS, FULL_RATE = 30, 5e-5
BATCH, LENGTH, HELD_OUT_BATCHES = 2, 128, 8


@dataclass(frozen=True)
class Run:
    """A LoRA on all linear layers: STEPS at RATE, then STEPS at SLOW_RATE, each of them saved."""

    name: str
    model: str
    file: str
    data: Path
    cache: Path

    def step(self, number: int) -> Path:
        """The adapter after this many of the slow steps."""
        if not (self.cache / self.name / "done").exists():
            self._train()
        return self.cache / self.name / f"step-{number}"

    def full_finetune(self) -> Path:
        folder = self.cache / f"{self.name}-full"
        if not (folder / "model.safetensors").exists():
            model = self.load_base().train()
            optimizer = torch.optim.AdamW(model.parameters(), FULL_RATE, weight_decay=0)
            for batch in self._batches()[HELD_OUT_BATCHES:][:FULL_STEPS]:
                _learn(model, optimizer, batch)
            model.save_pretrained(folder)
        return folder

    def load_base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)

    @torch.no_grad()
    def loss(self, folder: Path | None = None) -> float:
        """Held-out loss of the base, of an adapter on it, or of a whole model."""
        if folder and (folder / "config.json").exists():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        else:
            model = self.load_base()
            model = peft.PeftModel.from_pretrained(model, str(folder)) if folder else model
        batches = self._batches()[:HELD_OUT_BATCHES]
        return sum(model.eval()(ids, labels=ids).loss.item() for ids in batches) / len(batches)

    def _batches(self) -> torch.Tensor:
        with (self.data / self.file).open(encoding="utf-8") as file:
            rows = csv.DictReader(file) if self.file.endswith(".csv") else map(json.loads, file)
            # One example for each input, so that no held-out input is trained on.
            examples = dict(tuple(row.values()) for row in rows)
        texts = [f"{given}\n{wanted}" for given, wanted in examples.items()]
        random.Random(0).shuffle(texts)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        ids = [i for text in tokenizer(texts).input_ids for i in (*text, tokenizer.eos_token_id)]
        return torch.tensor(ids[: -(len(ids) % (BATCH * LENGTH)) or None]).view(-1, BATCH, LENGTH)

    def _train(self) -> None:
        print(f"training {self.name}, once: a few minutes", flush=True)
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(self.load_base(), config).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
        batches = self._batches()[HELD_OUT_BATCHES:]
        for step in range(1, 2 * STEPS + 1):
            optimizer.param_groups[0]["lr"] = RATE if step <= STEPS else SLOW_RATE
            _learn(model, optimizer, batches[step % len(batches)])
            if step >= STEPS:
                folder = self.cache / self.name / f"step-{step - STEPS}"
                model.save_pretrained(str(folder), save_embedding_layers=False)
        (self.cache / self.name / "done").touch()


def _learn(model, optimizer, ids: torch.Tensor) -> None:
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder with e2e_test.csv and gsm_test.jsonl"
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("epaup-benchmarks"),
        help="where trained adapters are kept, about 3 GB (default: %(default)s)",
    )


def runs(arguments: argparse.Namespace) -> list[Run]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    places = (arguments.data, arguments.cache)
    return [
        Run("distilgpt2-gsm8k", "distilbert/distilgpt2", "gsm_test.jsonl", *places),
        Run("smollm2-e2e", "HuggingFaceTB/SmolLM2-135M", "e2e_test.csv", *places),
    ]
