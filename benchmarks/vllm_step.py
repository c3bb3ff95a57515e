"""A training step into real vLLM, until its first token, beside vLLM's own load call.

Both sides start from the same live PEFT model. One saves it to a folder that vLLM can see, and
calls /v1/load_lora_adapter. The other publishes it, and asks a receiver's front for that version.
They take turns, and must give the same log-probability.

With no --url, the CPU build that `make test-engines` installs is started.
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
from tests.receiver.engines import real

WARM_UP = 2
REST_SECONDS = 1.0  # For the side that ran last to finish tidying up.
QUESTION = {"prompt": list(range(100, 108)), "max_tokens": 1, "temperature": 0, "logprobs": 1}


class Trainer:
    """Real Adam steps on random tokens."""

    def __init__(self, base: str, rank: int):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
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


def by_load_call(vllm: httpx.Client, model, folder: Path) -> tuple[float, float]:
    """The seconds until the first token, and its log-probability."""
    name = {"lora_name": f"direct-{time.time_ns()}"}
    began = time.monotonic()
    model.save_pretrained(folder, save_embedding_layers=False)
    vllm.post("/v1/load_lora_adapter", json=name | {"lora_path": str(folder)}).raise_for_status()
    logprob = first_token(vllm, name["lora_name"])
    seconds = time.monotonic() - began
    vllm.post("/v1/unload_lora_adapter", json=name).raise_for_status()
    return seconds, logprob


def by_epaup(front: httpx.Client, model, publisher: Publisher, budget) -> tuple[float, float]:
    began = time.monotonic()
    version = publisher.submit(model, "policy", budget=budget).result().version
    logprob = first_token(front, f"policy@{version}")
    return time.monotonic() - began, logprob


def measure(arguments, folder: Path, url: str, key: str) -> tuple[float, float]:
    """The median seconds of vLLM's own call, and of epaup."""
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
        # Each kind of module is proven here, once.
        publisher.publish(trainer.model, "policy", budget=budget, wait=True, timeout=600)
        direct, ours = [], []
        for step in range(WARM_UP + arguments.steps):
            trainer.step()
            time.sleep(REST_SECONDS)
            seconds, expected = by_load_call(vllm, trainer.model, folder / f"step-{step}")
            direct.append(seconds)
            time.sleep(REST_SECONDS)
            seconds, logprob = by_epaup(front, trainer.model, publisher, budget)
            ours.append(seconds)
            assert math.isclose(logprob, expected, abs_tol=0.05), "the two answer differently"
    return statistics.median(direct[WARM_UP:]), statistics.median(ours[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--dtype", default="bfloat16", help='What is sent. "" sends float32.')
    parser.add_argument("--url", help="A vLLM on this machine that runs --model.")
    arguments = parser.parse_args()
    arguments.model = str(download_base(arguments.model))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        url, key = arguments.url, os.environ.get("EPAUP_ENGINE_API_KEY", "")
        if not url:
            real.INSTALLED = real.INSTALLED or str(Path(".engines").absolute())
            flags = ("--dtype", arguments.dtype or "float32", "--max-cpu-loras", "34")
            server = real.RealVllm(Path(arguments.model), Path(scratch, "vllm.log"), *flags)
            url, key = stack.enter_context(server).url, real.KEY
        direct, ours = measure(arguments, Path(scratch), url, key)
    print(f"Rank {arguments.rank} as {arguments.dtype or 'float32'}, median of {arguments.steps}")
    times = [f"{1000 * seconds:.0f} ms" for seconds in (ours, direct)]
    print_table(
        ["", "epaup", "vLLM's own load call", "ratio"],
        [("step to first token", *times, f"{direct / ours:.2f}x")],
    )


if __name__ == "__main__":
    main()
