"""Runs TRL's AsyncGRPOTrainer, and prints the rollouts that it trained on as one JSON line.

Only what needs a GPU is replaced: the kernel for attention, and the look-up of the GPU's speed.
Each adapter that it loads is copied to OUTPUT/kept, since the trainer deletes old ones.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer


def attention_on_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's varlen call, in which a sequence's queries are its last keys."""
    outputs = []
    spans = map(itertools.pairwise, (cu_seqlens_q.tolist(), cu_seqlens_k.tolist()))
    for queries, keys in zip(*spans, strict=True):
        q = query[slice(*queries)].transpose(0, 1)
        k = key[slice(*keys)].transpose(0, 1)
        v = value[slice(*keys)].transpose(0, 1)
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def share_of_letters(completions, **_):
    texts = [messages[-1]["content"] for messages in completions]
    return [sum(map(str.isalpha, text)) / max(1, len(text)) for text in texts]


class KeepAdapters(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        output = Path(args.output_dir)
        shutil.copytree(output / ".vllm_lora", output / "kept", dirs_exist_ok=True)

    on_train_end = on_step_begin


def record_rollouts(queue):
    rollouts = []
    get = queue.get

    def get_and_record(*arguments, **options):
        sample = get(*arguments, **options)
        sampled = sample.completion_mask.astype(bool)
        rollouts.append(
            {
                "version": sample.model_version,
                "prompt": sample.input_ids[~sampled].tolist(),
                "completion": sample.input_ids[sampled].tolist(),
                "logprobs": sample.old_log_probs[sampled].tolist(),
            }
        )
        return sample

    queue.get = get_and_record
    return rollouts


def main(model, url, steps, output):
    kernel = SimpleNamespace(flash_attn_varlen_func=attention_on_cpu)
    async_grpo_trainer._flash_attn = lambda fa4: kernel
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    config = AsyncGRPOConfig(
        output_dir=output,
        vllm_server_base_url=url,
        use_cpu=True,
        bf16=False,
        dtype="float32",
        max_steps=int(steps),
        learning_rate=1e-3,
        num_generations=4,
        max_completion_length=8,
        token_budget=256,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = [[{"role": "user", "content": f"{number}+{number}="}] for number in range(64)]
    trainer = AsyncGRPOTrainer(
        model=model,
        reward_funcs=share_of_letters,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[KeepAdapters()],
    )
    rollouts = record_rollouts(trainer.rollout_queue)
    trainer.train()
    print("\nreport:", json.dumps({"rollouts": rollouts}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
