"""The library changes nothing global in its user's process, and works from any of its threads."""

import json
import shutil
import subprocess
import sys

from tests.forms import form
from tests.receiver.engines.pytorch.test_chats import PLAIN, save_tokenizer

SCRIPT = """
import csv, gc, json, logging, os, signal, sys, threading, warnings
import numpy, peft, threadpoolctl, torch, transformers

def settings():
    hooks = {k: len(v) for k, v in vars(torch.nn.modules.module).items()
             if k.startswith("_global_") and isinstance(v, dict)}
    return {
        "gc": [gc.isenabled(), gc.get_threshold()],
        "csv": csv.field_size_limit(),
        "torch": [hooks, torch.get_num_threads(), str(torch.get_default_dtype())],
        "blas": sorted(pool["num_threads"] for pool in blas.info()),
        "transformers": [transformers.logging.is_progress_bar_enabled(),
                         transformers.logging.get_verbosity()],
        "numpy": numpy.geterr(),
        "logging": [len(logging.root.handlers), logging.root.level],
        "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
    }

base, adapter, data = sys.argv[1:]
transformers.AutoModelForCausalLM.from_pretrained(base)
blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
blas.limit(limits=2)
seen, variables = [settings()], set(os.environ.items())

from pathlib import Path
from epaup_rx import Receiver
from epaup_tx import Budget, Publisher
from epaup_tx.method.training.data import read_examples

def look(*_):
    seen.append(settings())

with Receiver(model=base) as receiver, Publisher() as publisher:
    publisher.publish(adapter, "a", budget=Budget(max_error=0.1), wait=True, progress=look)
    with receiver.use("a"):
        look()
read_examples(Path(data))
look()
print(json.dumps([seen, sorted(name for name, _ in set(os.environ.items()) - variables)]))
"""


def test_publishing_serving_and_reading_data_leave_every_setting_alone(fleet, tmp_path):
    entry, data = form("lora-fp32"), tmp_path / "data.csv"
    data.write_text("text\n" + "x" * 200_000)
    command = [sys.executable, "-c", SCRIPT, str(entry.base), str(entry.path), str(data)]
    env = {name: value for name, value in fleet.env.items() if not name.startswith("GRPC_")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (before, *later), variables = json.loads(done.stdout)
    assert len(later) > 3 and later == [before] * len(later)
    assert variables == ["GRPC_ENABLE_FORK_SUPPORT"]  # The reference says why.


LATE_SCRIPT = """
import sys, threading
import epaup, epaup_rx, epaup_tx

def work(base, adapter):
    threading.main_thread().join()
    import httpx
    from epaup.transport.inference.client import InferenceClient
    from epaup_rx.front.app import serve_front

    with epaup_tx.Publisher() as publisher, epaup_rx.Receiver(model=base) as receiver:
        publisher.publish(adapter, "a", wait=True)
        with receiver.use("a") as lease:
            print(publisher.submit(lease.model, "b").result().name)
        with serve_front(receiver, "127.0.0.1:0", None) as at:
            body = {"model": "a", "messages": [{"role": "user", "content": "w5"}], "max_tokens": 1}
            print(httpx.post(f"http://{at}/v1/chat/completions", json=body).json()["model"])
            print(httpx.get(f"http://{at}/metrics").status_code)
            by_name = InferenceClient("", "http://" + at.replace("127.0.0.1", "localhost"), None)
            print(by_name.ask_blocking("/healthz", timeout=30).status_code)
    with epaup.Client() as client:
        print(client.pull("a").version)

threading.Thread(target=work, args=sys.argv[1:]).start()
"""


def test_a_thread_that_outlives_the_main_one_can_do_everything(fleet, tmp_path):
    entry = form("lora-fp32")
    adapter = shutil.copytree(entry.path, tmp_path / "adapter")
    save_tokenizer(adapter, PLAIN)
    command = [sys.executable, "-c", LATE_SCRIPT, str(entry.base), str(adapter)]
    done = subprocess.run(command, env=fleet.env, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["b", "a@1", "200", "200", "1"], done.stderr
