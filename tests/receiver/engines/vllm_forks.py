"""Run by vLLM's own Python: imports vLLM once, and forks a server for each line of its input.

Nearly all of a tiny model's start goes on imports, which vLLM repeats in up to four processes.
A line is the JSON of a log's path and a server's arguments. The answer is the server's process id.
"""

import gc
import json
import os
import signal
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


def import_once():
    import vllm.model_executor.models.llama
    import vllm.model_executor.models.transformers
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm import envs
    from vllm.entrypoints.launchers.api_server import entry
    from vllm.model_executor.models import registry

    # Both of these start a new interpreter only to keep CUDA and OpenMP's threads out of a fork.
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    registry._run_in_subprocess = lambda inspect: inspect()
    # Models with towers import this, which the CPU build lacks. They use it only on images.
    for part in (
        "",
        ".transforms",
        ".transforms.functional",
        ".transforms.v2",
        ".transforms.v2.functional",
    ):
        sys.modules[f"torchvision{part}"] = MagicMock(__spec__=ModuleSpec("torchvision", None))
    return entry.main


def become_server(log, arguments):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    answers.close()
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments


if __name__ == "__main__":
    serve = import_once()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that a server's id is gone when it ends.
    for line in sys.stdin:
        if server := os.fork():
            print(server, file=answers)
        else:
            become_server(*json.loads(line))
            serve()
            break
