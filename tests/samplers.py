"""Real receivers and fronts before stand-ins for vLLM, and adapters for them. No torch."""

import contextlib
import json
import threading

import httpx

from epaup.transport.inference.access import Access
from epaup_rx import Receiver
from epaup_rx.front.app import Front
from tests.fleet import eventually
from tests.receiver.engines.standins import VllmStandIn
from tests.synthetic import Training, square


def save_base(folder):
    config = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": 128,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_adapter(base, folder, seed, rank=8):
    """Large enough for a probe to see."""
    training = Training(square(2, 64), rank=rank, dtype="F32", seed=seed).step(rate=0.2)
    return training.save(folder, base=str(base))


def http_client(address, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(
        base_url=f"http://{address}", headers=headers, timeout=60, trust_env=False, verify=False
    )


class Engine(VllmStandIn):
    """Answers any route, with a choice for each of a batch's prompts, and counts tokens."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.may_load = threading.Event()
        self.may_load.set()
        self.fails_with = None

    def route(self, path, body):
        if path == "/v1/load_lora_adapter":
            self.may_load.wait()
        if self.fails_with and path == "/v1/completions":
            return self.error(self.fails_with, "EngineDeadError")
        if body and body.get("prompt") == "fail":
            return self.error(500, "the engine failed")
        return super().route(path, body)

    def complete(self, model, adapter, body):
        status, answer = super().complete(model, adapter, body)
        prompts = body.get("prompt")
        if isinstance(prompts, list) and isinstance(prompts[0], list | str):
            texts = [str(prompt) for prompt in prompts for _ in range(body.get("n", 1))]
            answer["choices"] = [
                {"index": index, "text": text, "adapter": adapter, "port": self.port}
                for index, text in enumerate(texts)
            ]
        count = len(answer["choices"])
        answer["usage"] = {"prompt_tokens": 5 * count, "completion_tokens": 3 * count}
        return status, answer | {"port": self.port, "echo": body.get("metadata")}


class Sampler:
    """It can be stopped and started again, on the same address and store."""

    def __init__(self, home, base, store, access=None, version_wait=3, **receiver_options):
        self.engine = Engine(base)
        self.address = "127.0.0.1:0"
        self._options = {"home": home, "store": store, "grace": 0, **receiver_options}
        self._access = access or Access()
        self._version_wait = version_wait
        self._running = contextlib.ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        enter = self._running.enter_context
        enter(self.engine)
        self.receiver = enter(Receiver(engine=f"vllm={self.engine.url}", **self._options))
        self.front = Front(self.receiver, self._access, self._version_wait)
        self.address = enter(self.front.api.serving(self.address, stop_grace=0))
        eventually(lambda: self.receiver.ready and self.receiver.engine.facts())

    def stop(self):
        self.engine.may_load.set()
        self._running.close()
        self.engine.forget()
