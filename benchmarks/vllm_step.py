"""A training step into real vLLM, until its first token, beside vLLM's own load call.

Both sides start from the same live PEFT model. One saves it to a folder that vLLM can see, and
calls /v1/load_lora_adapter, with experts fused, which is the form that vLLM loads fastest. The other
publishes it, and asks a receiver's front for that version. They take turns on one server, and must
give the same log-probability.

With no --url, the CPU build that `make test-vllm` installs is started. It has no kernel for a LoRA
on experts, so the tests' stand-in computes that.
"""

import argparse
import contextlib
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import peft
import torch
import transformers

from epaup.cli.terminal import print_table
from epaup.formats.base_model import download_base
from epaup_tx import Budget, Publisher
from tests.fleet import Fleet
from tests.receiver.engines import models, real

WARM_UP = 2
REST_SECONDS = 1.0  # For the side that ran last to finish tidying up.
QUESTION = {"prompt": list(range(100, 108)), "max_tokens": 1, "temperature": 0, "logprobs": 1}
ON_EXPERTS = {
    "target_modules": ["q_proj", "v_proj", "o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


def save_experts(folder: Path) -> Path:
    """Qwen3-30B-A3B's 48 layers of 128 experts, but narrow enough to train and run here."""
    models.save_model(folder)  # For its tokenizer.
    config = transformers.Qwen3MoeConfig(
        vocab_size=models.VOCAB,
        hidden_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=48,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=128,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    return folder


class Trainer:
    """Real Adam steps on random tokens."""

    def __init__(self, base: str, rank: int):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        self.has_experts = model.config.model_type == "qwen3_moe"
        targets = ON_EXPERTS if self.has_experts else {"target_modules": "all-linear"}
        config = peft.LoraConfig(r=rank, task_type="CAUSAL_LM", **targets)
        self.model = peft.get_peft_model(model, config)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.Adam(trained, lr=1e-4)

    def step(self) -> None:
        tokens = torch.randint(self.model.config.vocab_size, (1, 16))
        self.model(input_ids=tokens, labels=tokens).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def first_token(client: httpx.Client, model: str) -> float:
    response = client.post("/v1/completions", json={**QUESTION, "model": model})
    return response.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][0]


def by_load_call(vllm: httpx.Client, trainer: Trainer, folder: Path) -> tuple[float, float]:
    """The seconds until the first token, and its log-probability."""
    name = {"lora_name": f"direct-{time.time_ns()}"}
    began = time.monotonic()
    trainer.model.save_pretrained(folder, save_embedding_layers=False)
    where = {"lora_path": str(folder), "is_3d_lora_weight": trainer.has_experts}
    vllm.post("/v1/load_lora_adapter", json=name | where).raise_for_status()
    logprob = first_token(vllm, name["lora_name"])
    seconds = time.monotonic() - began
    vllm.post("/v1/unload_lora_adapter", json=name).raise_for_status()
    return seconds, logprob


def by_epaup(front: httpx.Client, model, publisher: Publisher, budget) -> tuple[float, float]:
    began = time.monotonic()
    version = publisher.submit(model, "policy", budget=budget).result().version
    logprob = first_token(front, f"policy@{version}")
    return time.monotonic() - began, logprob


def measure(arguments, folder: Path, url: str, key: str) -> dict[str, float]:
    """Median seconds: of each side, of the token alone, and of epaup's one first version."""
    trainer = Trainer(arguments.model, arguments.rank)
    budget = Budget(dtype=arguments.dtype) if arguments.dtype else Budget()
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(Fleet(folder))
        serve = ("serve", "--engine", f"vllm={url}", "--listen", "127.0.0.1:0")
        receiver = fleet.spawn("epaup-rx", *serve, env={"EPAUP_ENGINE_API_KEY": key})
        front_url = receiver.wait_for(r"answering on (http://\S+)")[1]
        options = {"timeout": 600, "trust_env": False}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        front = stack.enter_context(httpx.Client(base_url=front_url, **options))
        vllm = stack.enter_context(httpx.Client(base_url=url, headers=headers, **options))
        publisher = stack.enter_context(Publisher(fleet.home))
        trainer.step()
        by_load_call(vllm, trainer, folder / "first")  # vLLM's first request is slow for anyone.
        began = time.monotonic()
        publisher.publish(trainer.model, "policy", budget=budget, wait=True, timeout=600)
        first = time.monotonic() - began
        direct, ours, token = [], [], []
        for step in range(WARM_UP + arguments.steps):
            trainer.step()
            time.sleep(REST_SECONDS)
            seconds, expected = by_load_call(vllm, trainer, folder / f"step-{step}")
            direct.append(seconds)
            time.sleep(REST_SECONDS)
            seconds, logprob = by_epaup(front, trainer.model, publisher, budget)
            ours.append(seconds)
            assert math.isclose(logprob, expected, abs_tol=0.05), "the two answer differently"
            time.sleep(REST_SECONDS)
            began = time.monotonic()
            first_token(front, "policy")
            token.append(time.monotonic() - began)
    times = {"direct": direct, "ours": ours, "token": token}
    return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()} | {
        "first": first
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--experts", action="store_true", help="A random model with 6,144 experts.")
    parser.add_argument("--rank", type=int, help="default: 16, or 1 with --experts")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--dtype", default="bfloat16", help='What is sent. "" sends float32.')
    parser.add_argument("--url", help="A vLLM on this machine that runs --model.")
    arguments = parser.parse_args()
    arguments.rank = arguments.rank or (1 if arguments.experts else 16)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        base = (
            save_experts(folder / "base") if arguments.experts else download_base(arguments.model)
        )
        arguments.model = str(base)
        url, key = arguments.url, os.environ.get("EPAUP_ENGINE_API_KEY", "")
        if not url:
            real.INSTALLED = real.INSTALLED or str(Path(".engines").absolute())
            flags = (
                *("--dtype", arguments.dtype or "float32", "--max-lora-rank", str(arguments.rank)),
                *("--max-cpu-loras", "34", "--enable-mixed-moe-lora-format"),
            )
            server = real.RealVllm(base, folder / "vllm.log", *flags)
            url, key = stack.enter_context(server).url, real.KEY
        times = measure(arguments, folder, url, key)
    print(f"Rank {arguments.rank} as {arguments.dtype or 'float32'}, median of {arguments.steps}")
    said = {name: f"{1000 * seconds:.0f} ms" for name, seconds in times.items()}
    ratio = f"{times['direct'] / times['ours']:.2f}x"
    print_table(
        ["", "epaup", "vLLM's own load call", "ratio"],
        [
            ("step to first token", said["ours"], said["direct"], ratio),
            ("of which the token", said["token"], "", ""),
            ("a name's first version, until live", said["first"], "", ""),
        ],
    )


if __name__ == "__main__":
    main()
