"""Real vLLM and llama.cpp, as `make test-engines` installs them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

INSTALLED = os.environ.get("EPAUP_TEST_ENGINES")
KEY = "engine-key"

needs_engines = pytest.mark.skipif(not INSTALLED, reason="real engines run in `make test-engines`")


def llama_environment():
    return {
        "PATH": f"{INSTALLED}/llama.cpp/bin{os.pathsep}{os.environ['PATH']}",
        "LLAMA_ARG_THREADS": "1",
        "LLAMA_ARG_CTX_SIZE": "2048",
        "LLAMA_ARG_N_PARALLEL": "8",
        # Its default cache is 16-bit, which would hide a small fault among its own rounding.
        "LLAMA_ARG_CACHE_TYPE_K": "f32",
        "LLAMA_ARG_CACHE_TYPE_V": "f32",
        "LLAMA_ARG_FLASH_ATTN": "off",
    }


def vllm_environment():
    """With the stand-in for vLLM's kernel for a LoRA on experts."""
    paths = [str(Path(__file__).parent / "cpu_experts"), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def launch_vllm(arguments, log):
    command = [f"{INSTALLED}/vllm/bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    with log.open("ab") as file:
        return subprocess.Popen(
            [*command, *arguments],
            env=vllm_environment(),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


class VllmForks:
    """Launches each server in seconds. Give its `launch` to RealVllm."""

    def __init__(self, log: Path, **environment: str):
        here = Path(__file__).parent
        environment = vllm_environment() | environment
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Each server would spend seconds on compiling its sampler, and on clearing a whole GiB.
        environment["TORCH_COMPILE_DISABLE"] = "1"
        del environment["VLLM_CPU_KVCACHE_SPACE"]
        self._log = log
        with log.open("ab") as file:
            self._parent = subprocess.Popen(
                [f"{INSTALLED}/vllm/bin/python", "-P", here / "vllm_forks.py"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._parent.communicate()

    def launch(self, arguments, log):
        arguments = ["--kv-cache-memory-bytes", "128M", *arguments]
        print(json.dumps([str(log), arguments]), file=self._parent.stdin, flush=True)
        answer = self._parent.stdout.readline()
        assert answer, self._log.read_text()[-3000:]
        return Forked(int(answer))


class Forked:
    """As much of Popen as RealServer uses, for a process that is not our child."""

    def __init__(self, pid):
        self.pid = pid

    def poll(self):
        return None if Path(f"/proc/{self.pid}").exists() else 0

    def wait(self):
        while self.poll() is None:
            time.sleep(0.02)


class RealServer:
    """On loopback. A subclass gives `arguments`, with the flags last, since those override."""

    ready_route = "/health"

    def __init__(self, model: Path, log: Path, *flags: str, launch=None):
        self.flags, self._launch = flags, launch or self.launch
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
        self.process = self._launch(self.arguments(), self.log)
        try:
            self._wait()
        except BaseException:
            self.stop()
            raise

    def run_with(self, *flags):
        """Restart it, unless these are its flags already."""
        if flags != self.flags:
            self.stop()
            self.flags = flags
            self.start()

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def adapters(self):
        return [card["id"] for card in self.client.get("/v1/models").json()["data"][1:]]

    def _wait(self):
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get(self.ready_route).is_success:
                    return
            time.sleep(0.2)
        pytest.fail(f"the server did not start:\n{self.log.read_text()[-3000:]}")


class RealVllm(RealServer):
    """With usage statistics off, and only two slots, so that adapters are evicted."""

    launch = staticmethod(launch_vllm)

    def arguments(self):
        return [
            *("--model", str(self.model), "--host", "127.0.0.1", "--port", str(self.port)),
            *("--api-key", KEY, "--dtype", "float32", "--enforce-eager", "--max-num-seqs", "8"),
            *("--max-model-len", "1024", "--max-num-batched-tokens", "1024"),
            *("--enable-lora", "--max-lora-rank", "16", "--max-loras", "2"),
            *self.flags,
        ]
