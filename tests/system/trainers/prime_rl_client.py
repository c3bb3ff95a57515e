"""Drives prime-rl's own clients, in the order that its orchestrator does.

Each line on stdin is an adapter's folder, or empty. It loads that, and prints a group of rollouts.
The client for rollouts is in `verifiers`. Those for weights and metrics are in prime-rl itself,
which is in no registry, so where it cannot be imported a plain POST loads the adapter.
"""

import asyncio
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
from renderers import DefaultRendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig

LORA_NAME = "r8-a16"
NO_KEY = "EPAUP_TEST_NO_KEY"


class Orchestrator:
    def __init__(self, model, url):
        from prime_rl.configs.shared import ClientConfig
        from prime_rl.utils.client import InferencePool

        config = ClientConfig(base_url=f"{url}/v1", api_key_var=NO_KEY)
        self._pool = InferencePool(
            config, model, "renderer", renderer_config=DefaultRendererConfig()
        )
        self._model = model
        self.train_client = self._pool.train_client

    async def load(self, folder):
        await self._pool.wait_for_ready(self._model)
        await self._pool.update_weights(Path(folder), lora_name=LORA_NAME)

    async def capacities(self):
        from prime_rl.orchestrator.inference_metrics import InferenceMetricsCollector

        engines = []
        clients = self._pool.admin_clients
        await InferenceMetricsCollector(clients, on_load=engines.extend, log_to_wandb=False).probe()
        return [engine.kv_capacity_tokens for engine in engines]


class PlainLoader:
    def __init__(self, model, url):
        self._url = url
        self.train_client = TrainClientConfig(
            base_url=f"{url}/v1",
            api_key_var=NO_KEY,
            renderer=DefaultRendererConfig(),
            renderer_model_name=model,
        )

    async def load(self, folder):
        body = {"lora_name": LORA_NAME, "lora_path": folder}
        httpx.post(f"{self._url}/load_lora_adapter", json=body, timeout=60).raise_for_status()

    async def capacities(self):
        return None


async def roll_out(client, session):
    body = {"model": LORA_NAME, "messages": [{"role": "user", "content": "1+1="}]}
    sampling = SamplingConfig(temperature=1.0, max_tokens=8)
    tokens = (await client.get_response(ChatDialect(), body, sampling, session)).tokens
    return {
        "prompt": tokens.prompt_ids,
        "completion": tokens.completion_ids,
        "logprobs": tokens.completion_logprobs,
    }


async def main(model, url, size):
    loader = (Orchestrator if find_spec("prime_rl") else PlainLoader)(model, url)
    client = TrainClient(loader.train_client)
    while line := await asyncio.to_thread(sys.stdin.readline):
        if folder := line.strip():
            await loader.load(folder)
        rollouts = await asyncio.gather(*(roll_out(client, str(n)) for n in range(int(size))))
        report = {"rollouts": rollouts, "capacities": await loader.capacities()}
        print("\nreport:", json.dumps(report), flush=True)
    await client.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
