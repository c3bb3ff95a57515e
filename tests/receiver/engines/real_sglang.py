"""Real SGLang on the CPU, as `make test-engines` installs it."""

import atexit
import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
import psutil

from tests.receiver.engines.real import INSTALLED, KEY


class DidNotStart(Exception):
    """With the end of its log."""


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


class RealSglang:
    """On loopback, and with only three slots, so that adapters are evicted."""

    def __init__(self, model: Path, log: Path, *flags: str):
        """Later flags override earlier ones."""
        self.flags = flags
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.model, self.log, self.url = model, log, f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=120,
            trust_env=False,
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self.client.close()

    def start(self):
        arguments = [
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
        starter = _starter()
        print(json.dumps([str(self.log), arguments]), file=starter.stdin, flush=True)
        answer = starter.stdout.readline()
        if not answer:
            raise DidNotStart(self.log.read_text()[-3000:])
        self.process = psutil.Process(int(answer))
        try:
            self._wait()
        except BaseException:
            self.stop()
            raise

    def run_with(self, *flags):
        """Restart it, unless it runs with these flags already."""
        if flags != self.flags or not self.is_running():
            self.stop()
            self.flags = flags
            self.start()

    def is_running(self):
        return self.process.status() != psutil.STATUS_ZOMBIE

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        while self.is_running():
            time.sleep(0.01)

    def adapters(self):
        return [card["id"] for card in self.client.get("/v1/models").json()["data"][1:]]

    def _wait(self):
        while self.is_running():
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/v1/models").is_success:
                    return
            time.sleep(0.1)
        raise DidNotStart(self.log.read_text()[-3000:])
