"""Drives SkyRL's own client, set up by its own config, in the order that its FSDP trainer does.

Each line on stdin is an adapter's folder, or empty. It loads that, and prints a group of rollouts.
"""

import asyncio
import json
import sys

from skyrl.backends.skyrl_train.inference_servers.engine_utils import (
    get_sampling_params_for_backend,
)
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
    SKYRL_LORA_ADAPTER_NAME,
)
from skyrl.backends.skyrl_train.inference_servers.setup import build_new_inference_client
from skyrl.train.config import SkyRLTrainConfig


async def roll_out(client, config, prompt, size):
    sessions = [f"{client.weight_version}-{number}" for number in range(size)]
    sampling = get_sampling_params_for_backend("vllm", config.generator.sampling_params)
    sampling["min_tokens"] = 0  # Or vLLM leaves the end token out of the first log-probability.
    batch = {
        "prompt_token_ids": [prompt] * size,
        "sampling_params": sampling,
        "session_ids": sessions,
    }
    output = await client.generate(batch, model=SKYRL_LORA_ADAPTER_NAME)
    for session in sessions:
        await client.finish_session(session)
    return [
        {"prompt": prompt, "completion": completion, "logprobs": logprobs}
        for completion, logprobs in zip(
            output["response_ids"], output["response_logprobs"], strict=True
        )
    ]


async def main(model, url, size):
    config = SkyRLTrainConfig.from_cli_overrides(
        [
            f"trainer.policy.model.path={model}",
            "trainer.policy.model.lora.rank=8",
            "trainer.placement.colocate_all=false",
            "generator.inference_engine.run_engines_locally=false",
            f"generator.inference_engine.external_proxy_url={url}",
            "generator.sampling_params.max_generate_length=8",
            "generator.sampling_params.logprobs=1",
        ]
    )
    client, _ = build_new_inference_client(config, tokenizer=None)
    async with client:
        assert await client.get_world_size() == (1, 1)
        (prompt,) = await client.tokenize(["1+1="])
        while line := await asyncio.to_thread(sys.stdin.readline):
            if folder := line.strip():
                await client.pause_generation()
                await client.reset_prefix_cache()
                await client.load_lora_adapter(SKYRL_LORA_ADAPTER_NAME, folder)
                await client.resume_generation()
                client.increment_weight_version()
            rollouts = await roll_out(client, config, prompt, int(size))
            print("\nreport:", json.dumps({"rollouts": rollouts}), flush=True)
        await client.unload_lora_adapter(SKYRL_LORA_ADAPTER_NAME)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
