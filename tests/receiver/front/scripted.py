"""A receiver and engine whose behaviour each request's prompt dictates, and clients for a front."""

import asyncio
import contextlib
import json
import socket
import threading
from types import SimpleNamespace

import openai

from epaup.errors import NotFoundError, UnavailableError
from epaup_rx.engines.protocol import Answer, StoredRelease


class ScriptedReceiver:
    def __init__(self, has_engine=True):
        self.engine = self if has_engine else None
        self.ready = True
        self.events = []
        self.release = StoredRelease("support", 3, "ab" * 32, None, None, None)
        self.go_on = threading.Event()

    def live(self):
        return {"support": self.release}

    def on_request(self, name=None):
        return {}

    def current(self, name):
        return self.live().get(name)

    def metrics(self):
        return b"epaup_up 1\n"

    @contextlib.asynccontextmanager
    async def use_async(self, name, timeout, load_timeout, session=None):
        if name not in ("support", "support@3"):
            raise NotFoundError(f"{name} is not live")
        self.events.append("leased")
        try:
            yield SimpleNamespace(
                **vars(self.release), loaded="weights", label="support@3", is_canary=False
            )
        finally:
            self.events.append("released")

    async def answer(self, loaded, endpoint, request):
        script = request.get("prompt")
        if script == "think":
            await asyncio.sleep(600)
        if script == "bug":
            raise KeyError("secret")
        if script == "down":
            raise UnavailableError(script)
        kind = "text/event-stream" if request.get("stream") else "application/json"
        return Answer(200, kind, self._body(endpoint, script, request.get("stream")))

    async def _body(self, endpoint, script, stream):
        data = json.dumps({"model": "support@3", "id": endpoint, "choices": []}).encode()
        try:
            if script == "late":
                raise UnavailableError("late")
            yield b"data: %b\n\n" % data if stream else data
            while script == "pause" and not self.go_on.is_set():
                await asyncio.sleep(0.005)
            while script == "flood":
                yield b": padding\n" * 100_000
            if script == "cut":
                raise UnavailableError("the engine went away")
            yield b"data: [DONE]\n\n" if stream else b""
        except (GeneratorExit, asyncio.CancelledError):
            await asyncio.sleep(0.01)
            raise
        finally:
            self.events.append("stopped")


def openai_client(url, key):
    plain = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=plain)


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), 30)


def post_raw(address, body, length=None):
    connection = connect(address)
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address}\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection
