"""An object in a process of its own, perhaps on another host, with its imports already warm."""

import importlib
import json
import os
import subprocess
import sys


class Actor:
    """Calls the methods of `module:Class(*args)`. Arguments and results are JSON."""

    def __init__(self, target, *args, prefix=(), env=None):
        command = [
            *prefix,
            sys.executable,
            "-m",
            "benchmarks.harness.actors",
            target,
            json.dumps(args, default=str),
        ]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True
        )
        self.result()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.stdin.close()
        self.process.wait()

    def start(self, method, *args):
        print(json.dumps([method, args], default=str), file=self.process.stdin, flush=True)

    def result(self):
        line = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.process.args[-2]} ended early")
        return json.loads(line)

    def call(self, method, *args):
        self.start(method, *args)
        return self.result()


def _serve(target, args):
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints stays out of the results.
    module, name = target.split(":")
    instance = getattr(importlib.import_module(module), name)(*json.loads(args))
    print("null", file=results, flush=True)
    for line in sys.stdin:
        method, args = json.loads(line)
        result = getattr(instance, method)(*args)
        print(json.dumps(result, default=str), file=results, flush=True)
    if hasattr(instance, "close"):
        instance.close()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
