"""A base model in GGUF, by the names and row order that it has in transformers, and its LoRAs."""

import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from epaup.base.view import EMBEDDING, HEAD, BaseView
from epaup.errors import InputError
from epaup.formats.base_model import UNQUANTISED, Matrix
from epaup_rx.engines.convert.low_rank import Updates

# llama.cpp's converter reorders the rows of q and k for the first group and leaves the second
# alone. Others are changed in ways of their own, so an adapter for them would be silently wrong.
_INTERLEAVED = ("llama", "granite", "smollm3", "mistral3")
_UNCHANGED = ("qwen2", "qwen3", "qwen3moe", "gemma", "gemma2", "gemma3", "phi3", "olmo2")
_ALWAYS_TIED = ("gemma", "gemma2")

_LAYER = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_SETTINGS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_ROPE_IN_A_TENSOR = {"rope_freqs.weight": "llama3", "rope_factors_long.weight": "longrope"}
_INPUT, _OUTPUT = "token_embd.weight", "output.weight"
_IN_A_BLOCK = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_QUANTISATION = re.compile(r"[-._](ud-)?(i?q\d\w*|b?f(p?16|32))(-\d+-of-\d+)?$", re.I)


@dataclass(frozen=True)
class GgufMatrix:
    """An unquantised weight. With `heads`, its rows are stored in llama.cpp's rotary order."""

    tensor: gguf.ReaderTensor
    heads: int

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.tensor)

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        stored = np.argsort(_row_order(self.shape[0], self.heads))[start:stop]
        return gguf.dequantize(np.asarray(self.tensor.data[stored]), self.tensor.tensor_type)


@dataclass(frozen=True)
class GgufVector:
    tensor: gguf.ReaderTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, int(self.tensor.n_elements)

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return np.asarray(self.tensor.data, np.float32)[None][start:stop]


class GgufModel:
    """`tensors` maps each module that can take a LoRA to its tensor's name."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._reader = _read(path)
        self.architecture = str(self._field("general.architecture"))
        self._check_is_base()
        parts = int(self._field("split.count") or 1)
        readers = [self._reader, *(_read(_part(path, n)) for n in range(2, parts + 1))]
        self._all = [tensor for reader in readers for tensor in reader.tensors]
        stored = {}
        for tensor in self._all:
            module = self._module(tensor.name)
            if module:
                stored[module] = tensor
        if EMBEDDING not in stored:
            raise InputError(f"{path} has no {_INPUT}", "give the whole model, or its first part")
        self.tied = HEAD not in stored
        self.can_untie = parts == 1 and self.architecture not in _ALWAYS_TIED
        self.tensors = {HEAD: _OUTPUT} | {module: tensor.name for module, tensor in stored.items()}
        self._embedding = stored[EMBEDDING]
        self.base = self._describe(stored)

    def heads(self, module: str) -> int:
        """How many heads' rows are interleaved in this module; 0 if its rows are as they were."""
        if self.architecture not in _INTERLEAVED or not module.endswith((".q_proj", ".k_proj")):
            return 0
        key = f"{self.architecture}.attention.head_count"
        if module.endswith(".k_proj") and self._field(f"{key}_kv"):
            return int(self._field(f"{key}_kv"))
        return int(self._field(key))

    def write_untied(self, target: Path) -> None:
        """The same model with a head of its own. A shared tensor takes one LoRA for both uses."""
        reader, embedding = self._reader, self._embedding
        last = reader.tensors[-1].field
        header = bytearray(reader.data[: last.offset + sum(part.nbytes for part in last.parts)])
        header[8:16] = struct.pack("<Q", len(reader.tensors) + 1)
        data_bytes = len(reader.data) - reader.data_offset
        padding = -data_bytes % int(reader.alignment)
        header += struct.pack("<Q", len(_OUTPUT)) + _OUTPUT.encode()
        header += struct.pack(
            "<I2QIQ", 2, *embedding.shape, embedding.tensor_type, data_bytes + padding
        )
        with self.path.open("rb") as source, target.open("wb") as file:
            file.write(header + bytes(-len(header) % int(reader.alignment)))
            source.seek(reader.data_offset)
            shutil.copyfileobj(source, file)
            file.write(bytes(padding))
            file.write(embedding.data.data)

    def _check_is_base(self) -> None:
        if self._field("general.type") == "adapter":
            raise InputError(
                f"{self.path} is an adapter, not a model", "give the base model's GGUF"
            )
        known = sorted((*_INTERLEAVED, *_UNCHANGED))
        if self.architecture not in known:
            raise InputError(
                f"{self.path} is a {self.architecture} model, "
                f"and adapters are converted only for {', '.join(known)}",
                "serve it with vLLM, SGLang or --model",
            )

    def _describe(self, stored: dict[str, gguf.ReaderTensor]) -> BaseView:
        shapes = {HEAD: _shape(self._embedding)}
        weights: dict[str, Matrix] = {}
        for module, tensor in stored.items():
            shapes[module] = _shape(tensor)
            if tensor.tensor_type.name in UNQUANTISED:
                weights[f"{module}.weight"] = GgufMatrix(tensor, self.heads(module))
        # Alone, they would pass any merged fine-tune. A quantised file is known by its name.
        if len(weights) == len(stored):
            weights |= self._norms()
        names = [_QUANTISATION.sub("", self.path.stem)]
        if self._field("general.name"):
            names.append(str(self._field("general.name")).replace(" ", "-"))
        return BaseView(tuple(names), self._config(), weights, shapes, complete=True)

    def _config(self) -> dict[str, Any]:
        """The settings that the file states, under transformers' names."""

        def stated(names: dict[str, str]) -> dict[str, Any]:
            values = {
                name: self._field(f"{self.architecture}.{key}") for key, name in names.items()
            }
            return {name: value for name, value in values.items() if value not in (None, "none")}

        rope = stated(_ROPE)
        for tensor in self._all:
            if tensor.name in _ROPE_IN_A_TENSOR:
                rope["rope_type"] = _ROPE_IN_A_TENSOR[tensor.name]
        return stated(_SETTINGS) | {"rope_parameters": rope}

    def _norms(self) -> dict[str, Matrix]:
        if self.architecture.startswith("gemma"):
            return {}  # The converter adds 1 to them, and names them otherwise.
        norms: dict[str, Matrix] = {}
        for tensor in self._all:
            match = _IN_A_BLOCK.fullmatch(tensor.name)
            if match and match[2] in _NORMS:
                norms[f"model.layers.{match[1]}.{_NORMS[match[2]]}.weight"] = GgufVector(tensor)
            elif tensor.name == "output_norm.weight":
                norms["model.norm.weight"] = GgufVector(tensor)
        return norms

    def _field(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return field.contents() if field else None

    def _module(self, tensor: str) -> str | None:
        match = _IN_A_BLOCK.fullmatch(tensor)
        if not match:
            return {_INPUT: EMBEDDING, _OUTPUT: HEAD}.get(tensor)
        layer, kind = match.groups()
        if (self.architecture, kind) == ("phi3", "ffn_up"):
            return f"model.layers.{layer}.mlp.gate_up_proj"
        if kind in _LAYER:
            return f"model.layers.{layer}.{_LAYER[kind]}"
        return None


def _row_order(rows: int, heads: int) -> NDArray[np.intp]:
    """Which row of transformers' weight each stored row is.

    transformers rotates a head's first half against its second, and llama.cpp neighbouring rows.
    """
    order = np.arange(rows)
    if not heads:
        return order
    return order.reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


def _shape(tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    return tuple(int(size) for size in reversed(tensor.shape))


def _part(first: Path, number: int) -> Path:
    return first.with_name(first.name.replace("-00001-of-", f"-{number:05}-of-"))


class _Reader(gguf.GGUFReader):
    """Steps over the tokenizer's arrays, which gguf would turn into a gigabyte of objects."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + 12
        item, count = struct.unpack_from("<IQ", data, orig_offs)
        if item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        return end - orig_offs, [], [], []


def _read(path: Path) -> gguf.GGUFReader:
    try:
        return _Reader(path)
    except (OSError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise InputError(
            f"{path} cannot be read as GGUF: {getattr(error, 'strerror', None) or error}",
            "give the base model's whole .gguf file",
        ) from None


def write_adapter(updates: Updates, model: GgufModel, path: Path) -> None:
    """A LoRA as GGUF. That has only one alpha, so each module's scale goes into its B, in float32."""
    draft = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(draft, model.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # Zero means a scale of 1 at any rank.
    for module, update in updates.items():
        a = update.a.astype(np.float32)
        if update.is_embedding:
            a = np.ascontiguousarray(a.T)  # Its rows are looked up by token.
        rows = _row_order(update.outputs, model.heads(module))
        b = update.b[rows].astype(np.float32) * np.float32(update.scale)
        writer.add_tensor(f"{model.tensors[module]}.lora_a", a)
        writer.add_tensor(f"{model.tensors[module]}.lora_b", b)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    draft.replace(path)
