"""Real SGLang on the CPU, as `make test-engines` installs it."""

import atexit
import functools
import json
import os
import subprocess
from pathlib import Path

from tests.receiver.engines.real import INSTALLED, KEY, Forked, RealServer


@functools.cache
def _starter():
    """The process from which every server is forked. It ends when its input does."""
    environment = os.environ | {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "PYTORCH_JIT": "0",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }
    script = Path(__file__).with_name("sglang_on_cpu.py")
    process = subprocess.Popen(
        [f"{INSTALLED}/sglang/bin/python", "-P", script],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.communicate)
    return process


class RealSglang(RealServer):
    """With only three slots, so that adapters are evicted."""

    ready_route = "/v1/models"  # Its /health runs the model, which takes a second.

    def launch(self, arguments, log):
        print(json.dumps([str(log), arguments]), file=_starter().stdin, flush=True)
        answer = _starter().stdout.readline()
        assert answer, log.read_text()[-3000:]
        return Forked(int(answer))

    def arguments(self):
        return [
            *("--model-path", str(self.model), "--host", "127.0.0.1", "--port", str(self.port)),
            *("--api-key", KEY, "--admin-api-key", KEY, "--device", "cpu", "--dtype", "float32"),
            *("--attention-backend", "torch_native", "--lora-backend", "torch_native"),
            *("--sampling-backend", "pytorch", "--grammar-backend", "none"),
            *("--disable-overlap-schedule", "--skip-server-warmup", "--sleep-on-idle"),
            *("--max-total-tokens", "16384", "--max-running-requests", "16"),
            *("--enable-lora", "--max-lora-rank", "16", "--lora-target-modules", "all"),
            *("--max-device-loras", "3"),
            *self.flags,
        ]
