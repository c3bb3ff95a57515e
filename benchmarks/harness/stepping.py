"""A trainer and a sampler with Llama-3-8B's shapes, and each way of getting a step across.

Each runs as an actor. A trainer's method gives when it began and when the trainer could go on,
and a sampler's gives when it held the step.
"""

import http.client
import shutil
import ssl
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
import zstandard
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file, save_file

from benchmarks.harness.inputs import SIZE_OF_B, SIZE_OF_STEP
from epaup.lora import WEIGHTS
from epaup_rx import Receiver
from epaup_tx import Budget, Publisher


def build_base(layers, device):
    """Weights of one shape share their memory, since no way of sending a step reads them."""
    config = transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=4096,
    )
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    values = torch.randn(1 << 20).mul_(0.02).to(device, torch.bfloat16).repeat(56)
    for module in base.modules():
        for name, weight in module.named_parameters(recurse=False):
            shared = values[: weight.numel()].view(weight.shape)
            setattr(module, name, torch.nn.Parameter(shared, requires_grad=False))
    with torch.device(device):
        base.model.rotary_emb = type(base.model.rotary_emb)(config)
    return base.eval()


def build_policy(rank, layers, device):
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(build_base(layers, device), config)


def _factors(model):
    return {name: weight for name, weight in model.named_parameters() if ".lora_" in name}


def _checksum(model, dtype):
    """Of every factor's bits, as they are in `dtype`."""
    rounded = (weight.detach().to(getattr(torch, dtype)) for weight in _factors(model).values())
    return sum(weight.view(torch.int16).sum(dtype=torch.int64).item() for weight in rounded)


def _now():
    """Once the GPU has done what it was asked."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.monotonic()


class Trainer:
    def __init__(self, rank, layers, device, folder):
        self._model = build_policy(rank, layers, device)
        self._factors = {name: weight.detach() for name, weight in _factors(self._model).items()}
        for name, weight in self._factors.items():
            if ".lora_B." in name:
                weight.normal_(std=SIZE_OF_B)
        self._folder = Path(folder)
        self._publisher = Publisher()
        self._pending = self._sender = self._last_words = self._connection = None
        self.close = self._publisher.close

    def train(self):
        """Move every weight as a step of Adam does."""
        for weight in self._factors.values():
            weight.add_(torch.randn_like(weight), alpha=SIZE_OF_STEP)
        _now()

    def count_values(self):
        return sum(weight.numel() for weight in self._factors.values())

    def checksum(self, dtype):
        return _checksum(self._model, dtype)

    def submit(self, name, budget):
        began = _now()
        self._pending = self._publisher.submit(self._model, name, budget=Budget(**budget))
        return began, _now()

    def sent(self):
        """The bytes of the last submission, once it is finished."""
        return self._pending.result().wire_bytes

    def save_pretrained(self):
        began = _now()
        self._model.save_pretrained(self._folder / "saved", save_embedding_layers=False)
        return began, _now()

    def save_file(self, dtype):
        began = _now()
        self._save(dtype, self._folder / "bare.safetensors")
        return began, _now()

    def sign_and_serve(self, dtype, version):
        """Today's practice, with the cheapest way of saving. Also gives the files to fetch."""
        from benchmarks.harness.practice import Sender

        self._sender = self._sender or Sender(self._folder / "site")
        began = _now()
        self._model.peft_config["default"].save_pretrained(self._folder / "signed")
        self._save(dtype, self._folder / "signed" / WEIGHTS)
        saved = _now()
        return began, saved, self._sender.send(self._folder / "signed", version)[1]

    def xor(self, dtype, address):
        """XOR with the last step's bytes, then zstd on every core. Also gives the bytes sent.

        With an address, they go to that nginx as they are compressed, and not into its folder.
        """
        began = _now()
        flat = torch.empty(self.count_values(), dtype=getattr(torch, dtype))
        torch._foreach_copy_(_split_like(flat, self._factors), list(self._factors.values()))
        copied = _now()
        words = flat.view(torch.int16).numpy()
        if self._last_words is None or len(self._last_words) != len(words):
            self._last_words = np.zeros_like(words)
        self._last_words ^= words
        compressor = zstandard.ZstdCompressor(1, threads=-1)
        stored = self._folder / "site/bucket/xor"
        if address:
            self._connection = self._connection or _connect(self._folder, address)
            self._connection.request("PUT", "/xor", _compressed(compressor, self._last_words))
            self._connection.getresponse().read()
        else:
            stored.write_bytes(compressor.compress(self._last_words.data))
        self._last_words = words
        return began, copied, stored.stat().st_size

    def _save(self, dtype, path):
        dtype = getattr(torch, dtype)
        save_file({name: weight.to(dtype) for name, weight in self._factors.items()}, path)


class Sampler:
    """Holds one model that epaup updates, and one of stock PEFT for the other ways."""

    def __init__(self, rank, layers, device, folder):
        self._device, self._folder = device, Path(folder)
        self._stock = build_policy(rank, layers, device)
        self._factors = {name: weight.detach() for name, weight in _factors(self._stock).items()}
        self._receiver = Receiver(model=build_base(layers, device), store=self._folder / "store")
        self._fetcher = self._connection = self._words = self._xor_dtype = None
        self.close = self._receiver.close

    def receive(self, name, version):
        self._receiver.wait(name, version, timeout=600)
        with self._receiver.use(name) as adapter:
            assert adapter.version == version and adapter.model is not None
            return _now()

    def checksum(self, dtype, name=None):
        if name is None:
            return _checksum(self._stock, dtype)
        with self._receiver.use(name) as adapter:
            return _checksum(adapter.model, dtype)

    def forget(self):
        """So that a checksum shows what the next way brought."""
        torch._foreach_zero_(list(self._factors.values()))

    def hotswap(self):
        hotswap_adapter(self._stock, str(self._folder / "saved"), "default", self._device)
        self._factors = {name: weight.detach() for name, weight in _factors(self._stock).items()}
        return _now()

    def load_saved(self):
        tensors = load_file(self._folder / "saved" / WEIGHTS, self._device)
        return self._hold([tensors[name.replace(".default", "")] for name in self._factors])

    def load_file(self):
        tensors = load_file(self._folder / "bare.safetensors", self._device)
        return self._hold([tensors[name] for name in self._factors])

    def fetch_and_verify(self, address, version, names):
        from benchmarks.harness.practice import Fetcher

        self._fetcher = self._fetcher or Fetcher(self._folder / "site", address)
        folder = self._fetcher.download(version, names)
        tensors = load_file(folder / WEIGHTS, self._device)
        ended = self._hold([tensors[name] for name in self._factors])
        shutil.rmtree(folder)
        shutil.rmtree(self._folder / "site/bucket" / version)
        return ended

    def xor(self, address, dtype):
        """Decompressed as it arrives, on a connection that stays open."""
        dtype = getattr(torch, dtype)
        if dtype != self._xor_dtype:
            self._xor_dtype = dtype
            self._connection = _connect(self._folder, address)
            count = sum(weight.numel() for weight in self._factors.values())
            self._words = torch.zeros(count, dtype=dtype).view(torch.int16).numpy()
        self._connection.request("GET", "/xor")
        response = self._connection.getresponse()
        stream = zstandard.ZstdDecompressor().stream_reader(response, 1 << 20, closefd=False)
        for start in range(0, len(self._words), 1 << 19):
            part = self._words[start : start + (1 << 19)]
            part ^= np.frombuffer(stream.read(part.nbytes), np.int16)
        response.read()
        return self._hold(_split_like(torch.from_numpy(self._words).view(dtype), self._factors))

    def _hold(self, tensors):
        torch._foreach_copy_(list(self._factors.values()), tensors)
        return _now()


def _compressed(compressor, words):
    chunker = compressor.chunker(words.nbytes, 1 << 18)
    for start in range(0, len(words), 1 << 19):
        yield from chunker.compress(words[start : start + (1 << 19)].data)
    yield from chunker.finish()


def _connect(folder, address):
    tls = ssl.create_default_context(cafile=folder / "site/ca.crt")
    tls.check_hostname = False
    return http.client.HTTPSConnection(address, context=tls)


def _split_like(flat, tensors):
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    return [part.view(like.shape) for part, like in zip(parts, tensors.values(), strict=True)]
