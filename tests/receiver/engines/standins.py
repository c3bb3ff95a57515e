"""Stand-ins for vLLM 0.32 and SGLang 1.0.1, written from reading their source. They run no model.

Each reads a folder by its engine's rules, faults included, into the change of weight that the
engine would apply. Its log-probabilities are a function of that change.
"""

import json
import math
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from epaup.formats.safetensors import read_tensors


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        size = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size)) if size else None
        engine = self.server.engine
        engine.calls.append((self.path, body))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = (
            engine.faults.pop(self.path, None)
            or engine.guard(self.path, key)
            or engine.route(self.path, body)
        )
        self.send_response(status)
        self.send_header("Connection", "close")
        if status == 200 and body and body.get("stream"):
            return self._stream(engine, answer, body.get("max_tokens", 3))
        data = answer.encode() if isinstance(answer, str) else json.dumps(answer).encode()
        self.send_header(
            "Content-Type", "text/plain" if isinstance(answer, str) else "application/json"
        )
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    do_POST = do_GET

    def _stream(self, engine, event, tokens):
        """In pieces that end in mid-event, as a network may deliver them."""
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        data = f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode() * tokens
        data += b"data: [DONE]\n\n"
        for start in range(0, len(data), 37):
            if select.select([self.connection], [], [], 0.001)[0]:
                engine.aborted.set()
                return
            if engine.cut_streams and start > len(data) / 2:
                return
            piece = data[start : start + 37]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class StandIn:
    def __init__(self, base, key="", mount=None):
        """With `mount`, it sees only that folder, at /mnt."""
        self.base, self.key, self.mount = str(base), key, mount
        self.served_name = self.base
        self.paths, self.updates, self.calls, self.faults = {}, {}, [], {}
        self.max_rank, self.ignores_adapters, self.cut_streams = 16, False, False
        self.ignored_modules, self.trusts_templates = (), False
        self.aborted = threading.Event()
        self.port = 0

    def __enter__(self):
        self._server = Server(("127.0.0.1", self.port), Handler)
        self._server.engine, self._server.handle_error = self, lambda *client: None
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def forget(self):
        self.paths.clear()
        self.updates.clear()

    def cards(self, root):
        adapters = [{"id": n, "root": p, "parent": self.served_name} for n, p in self.paths.items()]
        return 200, {"data": [{"id": self.served_name, "root": root, "parent": None}, *adapters]}

    def read(self, path):
        """The config, and each module's B and A."""
        folder = (
            self.mount / Path(path).relative_to("/mnt")
            if self.mount and path.startswith("/mnt/")
            else Path(path)
        )
        if self.mount and not path.startswith("/mnt/"):
            raise FileNotFoundError
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors = read_tensors((folder / "adapter_model.safetensors").read_bytes())
        return config, {
            key.removeprefix("base_model.model.").rpartition(".lora_")[0]: (
                tensors[key.replace("_A", "_B")].astype(np.float32),
                a.astype(np.float32),
            )
            for key, a in tensors.items()
            if key.endswith((".lora_A.weight", ".lora_embedding_A"))
        }

    def complete(self, model, adapter, body):
        updates = {} if self.ignores_adapters else self.updates.get(adapter, {})
        template = (body.get("chat_template_kwargs") or {}).get("chat_template", "")
        if template and not self.trusts_templates:
            return 400, {"error": {"message": "--trust-request-chat-template is not set."}}
        skipped = [*self.ignored_modules]
        if "image_url" not in str(body.get("messages")):
            skipped += ["vision_tower", "multi_modal_projector"]
        used = [up for name, up in updates.items() if not any(word in name for word in skipped)]
        # Rounded, as a 16-bit model loses a small update.
        shift = round(sum(float(np.abs(update).mean()) for update in used), 3)
        top = {letter: -1 - place - shift for place, letter in enumerate("abcde")}
        choice = {"text": str(body.get("prompt")), "logprobs": {"top_logprobs": [top]}}
        answer = {"id": "cmpl", "model": model, "choices": [choice], "adapter": adapter}
        return 200, answer | {"usage": {"prompt_tokens": len(template)}}


class VllmStandIn(StandIn):
    """Like vLLM before 0.32, it ignores `rank_pattern` and `alpha_pattern`."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.running, self.waiting, self.has_metrics, self._series = [], 0, True, {}
        self.ranks, self.server_info, self.pools = 1, None, False
        self.version, self._started = "0.32.0", time.time()

    def forget(self):
        super().forget()
        self._started = time.time()

    def guard(self, path, key):
        if self.key and path.startswith("/v1") and key != self.key:
            return 401, {"error": "Unauthorized"}
        return None

    def route(self, path, body):
        if path == "/v1/models":
            return self.cards(self.base)
        if path == "/version":
            return 200, {"version": self.version}
        if path.startswith("/metrics"):
            started = f"process_start_time_seconds {self._started}\n"
            return 200, started + (self._metrics(path) if self.has_metrics else "")
        if path.startswith("/server_info"):
            return (200, self.server_info) if self.server_info else (404, {"detail": "Not Found"})
        if path.startswith("/v1/epaup/"):
            return 404, {"detail": "Not Found"}
        if path == "/v1/load_lora_adapter":
            return self._load(body["lora_name"], body["lora_path"])
        if path == "/v1/unload_lora_adapter":
            found = self.paths.pop(body["lora_name"], None)
            return (200, "Success") if found else self.error(404, "cannot be found.")
        if self.pools and path != "/pooling":
            return 404, {"detail": "Not Found"}
        model = body["model"]
        if model != self.served_name and model not in self.paths:
            return self.error(404, f"The model `{model}` does not exist.")
        if body.get("max_tokens", 1) < 1:
            return self.error(400, "max_tokens must be at least 1")
        status, answer = self.complete(model, model if model in self.paths else None, body)
        if self.pools:
            (top,) = answer["choices"][0]["logprobs"]["top_logprobs"]
            return status, {"data": [{"data": list(top.values())}]}
        return status, answer

    @staticmethod
    def error(status, message):
        return status, {"error": {"message": message, "code": status}}

    def _load(self, name, path):
        if name in self.paths:
            return self.error(400, f"The lora adapter '{name}' has already been loaded.")
        try:
            config, factors = self.read(path)
        except FileNotFoundError:
            return self.error(404, f"Loading lora {name} failed: No adapter found for {path}")
        rank = config["r"]
        if rank > self.max_rank:
            return self.error(500, f"LoRA rank {rank} is greater than max_lora_rank 16.")
        if config.get("bias", "none") != "none":
            return self.error(500, "Adapter bias is not supported.")
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        self.updates[name] = {module: scale * b @ a for module, (b, a) in factors.items()}
        self.paths[name] = path
        return 200, "Success"

    def _metrics(self, path):
        """Only with the slash does it heed `name[]`."""
        self._series[",".join(self.running)] = time.time()
        lines = []
        for rank in range(self.ranks):
            labels = f'engine="{rank}",model_name="tiny"'
            lines.append(f"vllm:num_requests_running{{{labels}}} {len(self.running)}.0")
            lines.append(f"vllm:num_requests_waiting{{{labels}}} {self.waiting}.0")
        for names, when in self._series.items():
            labels = f'max_lora="2",running_lora_adapters="{names}",waiting_lora_adapters="{names}"'
            lines.append(f"vllm:lora_requests_info{{{labels}}} {when}")
        if path.startswith("/metrics/?"):
            lines = [line for line in lines if line.partition("{")[0] in path]
        return "\n".join(lines)


class SglangStandIn(StandIn):
    """`key` is its --admin-api-key. While `idle` is clear, a request is holding every adapter."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.served_name, self.architectures = "served", None
        self.idle, self._lock, self._ever = threading.Event(), threading.Lock(), {}
        self.idle.set()
        self.fails_next_unload, self.half_unloaded = False, set()

    def guard(self, path, key):
        if path.endswith("_lora_adapter") and (not self.key or key != self.key):
            return 401 if self.key else 403, {"error": "Unauthorized"}
        return None

    def route(self, path, body):
        if path == "/v1/models":
            return self.cards(self.served_name)
        if path in ("/model_info", "/server_info"):
            return 200, {"model_path": self.base, "architectures": self.architectures}
        try:
            if path.endswith("_lora_adapter"):
                with self._lock:
                    (self._load if path.startswith("/load") else self._unload)(**body)
                return 200, {"success": True, "error_message": ""}
        except (ValueError, KeyError) as error:
            return 400, {"success": False, "error_message": str(error)}
        # The base answers a name with no colon, and an unloaded adapter is loaded again.
        adapter = body["model"].partition(":")[2] or body.get("lora_path")
        if adapter and adapter not in self.paths:
            if adapter not in self._ever:
                return 400, {"message": f"Got LoRA adapter that has never been loaded: {adapter}"}
            self._load(adapter, self._ever[adapter])
        return self.complete(body["model"], adapter, body)

    def forget(self):
        super().forget()
        self._ever.clear()

    def _unload(self, lora_name):
        if not self.paths.pop(lora_name, None) and lora_name not in self.half_unloaded:
            raise ValueError(f"LoRA with name {lora_name} does not exist.")
        self.idle.wait()
        if self.fails_next_unload:
            self.fails_next_unload = False
            self.half_unloaded.add(lora_name)
            raise ValueError("a rank could not remove it")
        self.half_unloaded.discard(lora_name)

    def _load(self, lora_name, lora_path):
        if lora_name in self.half_unloaded:
            raise ValueError(f"LoRA adapter '{lora_name}' has an incomplete unload.")
        if lora_name in self.paths:
            raise ValueError(f"Failed to load {lora_name} because it is already loaded")
        try:
            config, factors = self.read(lora_path)
        except FileNotFoundError:
            raise ValueError(f"Repo id must be in the form 'repo_name': {lora_path}") from None
        targets, rank = config["target_modules"], config["r"]
        if isinstance(targets, str) and targets not in ("all", "all-linear"):
            raise ValueError("Only 'all' or 'all-linear' can be used as the string")
        if rank > self.max_rank:
            raise ValueError(f"rank {rank} is incompatible with the current LoRA memory pool")
        updates = {}
        for module, (b, a) in factors.items():
            parent, _, leaf = module.rpartition(".")
            if len(a) != rank:
                raise ValueError("Sizes of tensors must match")
            if leaf == "q_proj" and f"{parent}.v_proj" not in factors:
                raise KeyError(f"{parent}.v_proj")
            # Stacking starts from q and from gate; the others alone are never put to use.
            first = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}.get(leaf)
            if not first or f"{parent}.{first}" in factors:
                updates[module] = config["lora_alpha"] / rank * b @ a
        self.updates[lora_name] = updates
        self.paths[lora_name] = self._ever[lora_name] = lora_path
