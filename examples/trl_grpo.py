r"""Train with TRL's GRPOTrainer while other machines generate the rollouts.

The trainer is stock TRL. Its URL leads to epaup's gateway, which answers as one vLLM server would.

    epaup-tx gateway --name policy --logprobs-mode processed_logprobs \
        --sampler http://gpu-1:8080 --sampler http://gpu-2:8080 &
    python trl_grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct

A sampler is a vLLM server with `epaup-rx serve` beside it. docs/rl.md shows how to start them.
This needs `pip install trl peft vllm`.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

PROMPTS = [f"{first} times {second} is" for first in range(2, 10) for second in range(2, 10)]


def share_of_digits(completions, **_):
    """The reward: a toy, which a model learns in a few steps."""
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def make_trainer(model, url, steps, output, **settings):
    config = {
        "output_dir": output,
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": url,
        "use_cpu": not torch.cuda.is_available(),
        "max_steps": steps,
        "learning_rate": 1e-4,
        "per_device_train_batch_size": 32,
        "num_generations": 4,
        "max_completion_length": 16,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    return GRPOTrainer(
        model=model,
        reward_funcs=share_of_digits,
        args=GRPOConfig(**config | settings),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help="the base model that the samplers run")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the gateway")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="grpo")
    arguments = parser.parse_args()
    make_trainer(arguments.model, arguments.url, arguments.steps, arguments.output).train()
