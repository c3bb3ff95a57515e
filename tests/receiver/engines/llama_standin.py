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

END_TOKEN = 127


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        template = os.environ.get("STAND_IN_TEMPLATE", "")
        self.wfile.write(json.dumps({"chat_template": template, "eos_token": "<|end|>"}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # Like llama-server, it applies an adapter to a request that lists none.
        (chosen,) = body.get("lora") or [{"id": 0, "scale": len(ADAPTERS)}]
        name = ADAPTERS[chosen["id"]] if chosen["scale"] else "base"
        shift = 0 if name == os.environ.get("STAND_IN_IGNORES") else chosen["scale"]
        ends = body.get("logit_bias") == [[END_TOKEN, 1000]]
        logprobs = {"content": [{"top_logprobs": [{"logprob": -1 - shift}]}]}
        choice = {"text": name, "logprobs": logprobs, "finish_reason": "stop" if ends else "length"}
        answer = {"model": option("--model"), "choices": [choice]}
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
    links = option("--lora").split(",") if "--lora" in sys.argv else []
    ADAPTERS = [Path(link).resolve(strict=True).parent.name for link in links]
    socketserver.ThreadingUnixStreamServer(option("--host"), Handler).serve_forever()
