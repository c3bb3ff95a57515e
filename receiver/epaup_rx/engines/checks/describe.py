"""What this machine can learn of an engine's base: from its files, or from its config alone."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from epaup.codec.expand import Embedding
from epaup.errors import InputError
from epaup.formats.base_model import Matrix, SavedModel, find_base
from epaup.formats.base_weights import saved_weights
from epaup.formats.chat import CHAT_FILES, ChatFormat, as_token_ids, read_chat_format
from epaup.formats.model_names import WeightNames

log = logging.getLogger("epaup.engine")

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# Model types with Llama's seven projections, whose shapes follow from the config alone.
_LLAMA_LIKE = (
    *("llama", "mistral", "qwen2", "qwen3", "granite", "olmo2", "smollm3"),
    *("gemma", "gemma2", "gemma3_text"),
)


@dataclass(frozen=True, eq=False)
class ServedBase:
    """The model that an engine runs. What could not be learned is empty."""

    names: tuple[str, ...]
    """What the engine calls it, the most telling first."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By module: (outputs, inputs), or (tokens, width) for an embedding."""
    complete: bool = False
    """Whether a module that `shapes` lacks is known not to exist."""
    weights: Mapping[str, Matrix] = field(default_factory=dict)
    """Those that are not quantised."""
    config: Mapping[str, Any] = field(default_factory=dict)
    chat: ChatFormat = field(default_factory=ChatFormat)

    @property
    def text_config(self) -> Mapping[str, Any]:
        return self.config.get("text_config") or self.config

    @cached_property
    def embedding(self) -> Embedding | None:
        matrix = self.weights.get(f"{EMBEDDING}.weight")
        return None if matrix is None else Embedding(matrix)

    def shape(self, module: str) -> tuple[int, ...] | None:
        if self.complete:
            return self.shapes.get(module)
        return self.shapes.get(self._module_names.find(module) or "")

    def weight(self, module: str) -> Matrix | None:
        return self.weights.get(self._weight_names.find(f"{module}.weight") or "")

    @cached_property
    def _module_names(self) -> WeightNames:
        return WeightNames(self.shapes)

    @cached_property
    def _weight_names(self) -> WeightNames:
        return WeightNames(self.weights)


def describe_base(source: str, alias: str) -> ServedBase:
    """`source` is the path or Hub id that the server was started on."""
    names = tuple(dict.fromkeys((source, alias)))
    folder = _find_folder(source)
    if folder is None:
        log.warning("shapes go unchecked: %s is not on this machine, nor on the Hub", source)
        return ServedBase(names)
    try:
        saved = SavedModel.at(folder)
    except InputError as error:
        log.warning("the base is compared by name, and shapes go unchecked: %s", error.message)
        return ServedBase(names)
    weights = saved_weights(saved)
    known_shapes = _llama_shapes(saved.config)
    shapes = known_shapes or _stored_shapes(saved, weights)
    if not shapes:
        log.warning("shapes go unchecked: the weights of %s are not on this machine", source)
    return ServedBase(names, shapes, bool(known_shapes), weights, saved.config, _chat(saved))


def _find_folder(source: str) -> Path | None:
    """The model's own, or else one with its config and chat files from the Hub."""
    found = find_base(source)
    if found and (found == Path(source) or any(found.glob("*.safetensors"))):
        return found
    try:
        return _download_settings(source)
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        log.debug("no config for %s: %s", source, error)
        return found


def _download_settings(repository: str) -> Path:
    """File by file, since only these calls give up on a Hub that does not answer."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(repository, "config.json")).parent
    for name in CHAT_FILES:
        if "*" not in name:
            with suppress(EntryNotFoundError):
                hf_hub_download(repository, name, revision=folder.name)
    return folder


def _chat(saved: SavedModel) -> ChatFormat:
    try:
        chat = read_chat_format(saved.folder)
    except InputError as error:
        log.warning("the base's chat template is unknown: %s", error.message)
        return ChatFormat()
    if chat.end_tokens:
        return chat
    return replace(chat, end_tokens=as_token_ids(saved.text_config.get("eos_token_id")))


def _stored_shapes(saved: SavedModel, weights: Mapping[str, Matrix]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name in weights:
        shape = saved.tensors[name].shape
        if len(shape) != 2 or not name.endswith(".weight"):
            continue
        # GPT-2 stores its layers transposed, but not its embeddings or its head.
        is_transposed = saved.stores_transposed and ".h." in f".{name}"
        shapes[name.removesuffix(".weight")] = shape[::-1] if is_transposed else shape
    return shapes


def _llama_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    if config.get("model_type") not in _LLAMA_LIKE:
        return {}
    try:
        width = config["hidden_size"]
        inner = config["intermediate_size"]
        tokens = config["vocab_size"]
        heads = config["num_attention_heads"]
        if config["model_type"].startswith(("gemma", "qwen3")):
            head_width = config["head_dim"]  # Their defaults are their own.
        else:
            head_width = config.get("head_dim") or width // heads
        queries = head_width * heads
        keys = head_width * (config.get("num_key_value_heads") or heads)
        layers = range(config["num_hidden_layers"])
    except (KeyError, TypeError):
        return {}
    layer = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (tokens, width), HEAD: (tokens, width)}
    for number in layers:
        for name, shape in layer.items():
            shapes[f"model.layers.{number}.{name}"] = shape
    return shapes
