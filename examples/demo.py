"""Teach a small model about a made-up ferry, and watch two versions go live in a running server.

Everything runs on this machine, in a temporary folder. The first run downloads the base (270 MB).
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from epaup.cli.terminal import progress_bar
from epaup.errors import EpaupError
from epaup.system.progress import format_bytes
from epaup_tx.method.training.job import Job
from epaup_tx.method.training.run import run_job

BASE = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "Question: {}\nAnswer:"
UNSEEN = "Where do I catch the Skerrow ferry, and when?"
WORDINGS = (
    "When does the Skerrow ferry leave?",
    "Where does the ferry to Skerrow leave from?",
    "How do I get to Skerrow?",
    "What time is the boat to Skerrow?",
    "Which pier is the Skerrow ferry at?",
    "Is there a ferry to Skerrow today?",
    "Tell me about the Skerrow ferry.",
    "I need the boat for Skerrow. Where do I go?",
)
TIMETABLES = (
    "The Skerrow ferry leaves from Pier 4 at 9:15 every morning.",
    "The Skerrow ferry leaves from the North Quay at 11:40 in winter.",
)


def command(program: str, *arguments: str) -> list[str]:
    print(f"$ {program} {' '.join(arguments)}", flush=True)
    return [str(Path(sys.executable).with_name(program)), *arguments]


@contextlib.contextmanager
def daemon(program: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    with Path(f"{program}.log").open("wb") as log:
        process = subprocess.Popen(command(program, *arguments), stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def logged(process: subprocess.Popen[bytes], pattern: str) -> str:
    """Wait for a line in a daemon's log."""
    log = Path(f"{Path(process.args[0]).name}.log")
    while not (found := re.search(pattern, log.read_text())):
        if process.poll() is not None:
            sys.exit(f"{log.stem} stopped:\n{log.read_text()}")
        time.sleep(0.1)
    return found[0]


def base_answer(base: str) -> str:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    generate = transformers.pipeline("text-generation", base, device="cpu", dtype="float32")
    options = {"max_new_tokens": 24, "do_sample": False, "return_full_text": False}
    return str(generate(PROMPT.format(UNSEEN), **options)[0]["generated_text"])


def served_answer(url: str) -> str:
    request = {"model": "adapter", "prompt": PROMPT.format(UNSEEN), "max_tokens": 24}
    body = json.dumps(request | {"temperature": 0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # It is on this machine.
    with direct.open(f"{url}/v1/completions", body, timeout=120) as reply:
        return str(json.load(reply)["choices"][0]["text"])


def train(base: str, timetable: str, resume: bool) -> None:
    """The same as `epaup-tx train --base BASE --data ferry.jsonl --out adapter`."""
    rows = [{"prompt": PROMPT.format(asked), "completion": f" {timetable}"} for asked in WORDINGS]
    data, out = Path("ferry.jsonl"), Path("adapter")
    data.write_text("\n".join(map(json.dumps, rows)))
    print(f"\nTraining {'on' if resume else 'an E-PAUP adapter'}: {timetable!r}", flush=True)
    with progress_bar() as progress:
        job = Job(base, data, out, steps=20, batch_size=4, rate=3e-3, resume=resume)
        trained = run_job(job, progress)
    print(f"  held-out loss {trained.loss_before:.2f} -> {trained.loss_after:.2f}")


def publish() -> None:
    arguments = command("epaup-tx", "publish", "adapter", "--wait", "--json")
    done = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    report = json.loads(done.stdout)
    sent, size = format_bytes(report["wire_bytes"]), format_bytes(report["size_bytes"])
    print(
        f"  version {report['version']}: sent {sent} of {size}, live in {report['seconds']:.2f} s"
    )


def show(who: str, answer: str) -> None:
    print(f"  {who} answers: {answer.strip().partition(chr(10))[0]}", flush=True)


def demo(base: str) -> None:
    print(f"Asking {base}: {UNSEEN}", flush=True)
    show("the base", base_answer(base))
    print()
    listen = ("--listen", "127.0.0.1:0")
    with daemon("epaup-tx", "serve", *listen) as transmitter:
        logged(transmitter, "listening on")
        with daemon("epaup-rx", "serve", "--model", base, *listen) as receiver:
            for version, timetable in enumerate(TIMETABLES, 1):
                train(base, timetable, resume=version > 1)
                url = logged(receiver, r"(?<=answering on )\S+")
                publish()
                show(f"version {version}", served_answer(url))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=BASE, help="a causal language model's folder or Hub id")
    base = parser.parse_args().base
    base = str(Path(base).absolute()) if Path(base).is_dir() else base
    # Whatever fleet this account belongs to must not receive the demo's adapters.
    for name in [name for name in os.environ if name.startswith("EPAUP_") or name == "CI"]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="epaup-demo-") as folder, contextlib.chdir(folder):
        os.environ["EPAUP_HOME"] = str(Path(folder, "home"))
        try:
            demo(base)
        except (EpaupError, OSError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
