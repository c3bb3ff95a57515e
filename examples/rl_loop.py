"""Publish a policy at each step to two samplers, and record which version made each sample.

Each sampler is a process with a Receiver, which loads every new version into its own model.
The task is a toy that rewards tokens with even ids. It needs no GPU, and publishes as "policy".

    pip install '.[peft]'
    epaup-tx serve &
    python examples/rl_loop.py
"""

import argparse
import multiprocessing
from multiprocessing.connection import Connection

import peft
import torch
import transformers

from epaup_rx import Receiver
from epaup_tx import Budget, Publisher

NAME = "policy"
# This sends far fewer bytes, and changes no answer on an engine that computes in bfloat16.
BUDGET = Budget(dtype="bfloat16")
PROMPT = torch.tensor([[1]] * 8)
SAMPLING = {"do_sample": True, "min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}


def sampler(base: str, trainer: Connection) -> None:
    with Receiver(model=base, follow=NAME) as receiver:
        for version in iter(trainer.recv, None):
            receiver.wait(NAME, version)  # Leave this out to sample from whatever has arrived.
            with receiver.use(NAME) as adapter:  # One version from the first token to the last.
                prompt = PROMPT.to(adapter.model.device)
                tokens = adapter.model.generate(
                    prompt, attention_mask=torch.ones_like(prompt), **SAMPLING
                )
                trainer.send((adapter.version, tokens.tolist()))


def reinforce(policy: peft.PeftModel, tokens: torch.Tensor) -> float:
    """Leave REINFORCE's gradient on the policy, and give the mean reward."""
    actions = tokens[:, 1:]
    reward = (actions % 2 == 0).float().mean(1)
    chosen = policy(tokens).logits[:, :-1].log_softmax(-1).gather(-1, actions[..., None])
    ((reward.mean() - reward) * chosen.sum((1, 2))).mean().backward()
    return reward.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    samplers = []
    for _ in range(2):
        ours, theirs = multiprocessing.Pipe()
        context.Process(target=sampler, args=(args.base, theirs), daemon=True).start()
        samplers.append(ours)
        theirs.close()

    base = transformers.AutoModelForCausalLM.from_pretrained(args.base)
    policy = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    optimizer = torch.optim.Adam(policy.parameters(), 1e-4)
    with Publisher() as publisher:
        for step in range(args.steps):
            # This returns once the weights are copied. Only the samplers need the result.
            pending = publisher.submit(policy, NAME, budget=BUDGET, labels={"step": step})
            published = pending.result()
            for pipe in samplers:
                pipe.send(published.version)
            versions, batches = zip(*(pipe.recv() for pipe in samplers), strict=True)
            optimizer.zero_grad()
            reward = reinforce(policy, torch.tensor(batches).flatten(0, 1))
            optimizer.step()
            sent = f"version {published.version}: {published.wire_bytes:,} bytes"
            print(f"{sent}, sampled by versions {versions}, reward {reward:.2f}")
    for pipe in samplers:
        pipe.send(None)


if __name__ == "__main__":
    main()
