"""A stand-in for llama-server, to test how it is managed. It runs no model.

An answer's text is the folder of the adapter that the request chose. A stream stops after its
first event until the file named by the prompt exists.
"""

import json
import os
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (chosen,) = body["lora"]
        name = ADAPTERS[chosen["id"]]
        shift = 0 if name == os.environ.get("STAND_IN_IGNORES") else chosen["scale"]
        logprobs = {"content": [{"top_logprobs": [{"logprob": -1 - shift}]}]}
        answer = {"model": option("--model"), "choices": [{"text": name, "logprobs": logprobs}]}
        self.send_response(200)
        self.send_header(
            "Content-Type", "text/event-stream" if body.get("stream") else "application/json"
        )
        self.end_headers()
        if not body.get("stream"):
            self.wfile.write(json.dumps(answer).encode())
            return
        self.wfile.write(f"data: {json.dumps(answer)}\n\n".encode())
        while not Path(body["prompt"]).exists():
            time.sleep(0.01)
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    if failure := os.environ.get("STAND_IN_FAILS"):
        sys.exit(failure)
    ADAPTERS = [Path(p).resolve(strict=True).parent.name for p in option("--lora").split(",")]
    socketserver.ThreadingUnixStreamServer(option("--host"), Handler).serve_forever()
