"""What is known of a base, whether it is in files, in memory or inside another program."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from epaup.codec.expand import Embedding
from epaup.formats.base_model import UNQUANTISED, Matrix, SavedModel, revisions_of
from epaup.formats.chat import ChatFormat
from epaup.formats.model_names import WeightNames

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# Model types with Llama's seven projections, whose shapes follow from the config alone.
_LLAMA_LIKE = (
    *("llama", "mistral", "qwen2", "qwen3", "granite", "olmo2", "smollm3"),
    *("gemma", "gemma2", "gemma3_text"),
)
_METHODS_THAT_ONLY_ROUND = ("bitsandbytes", "gptq", "fp8", "fbgemm_fp8", "hqq", "eetq", "mxfp4")
# By model type, the weights whose values MLX shifts or scales as it converts them.
_REWRITTEN_BY_MLX = {
    "qwen3_5|qwen3_next|step3p5": "norm",
    "baichuan_m1|bailing_moe": "lm_head",
    "falcon_h1": ".",
}


@dataclass(frozen=True, eq=False)
class BaseView:
    """What could not be learned is empty."""

    names: tuple[str, ...]
    """What it is called, the most telling first."""
    config: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Matrix] = field(default_factory=dict)
    """Those that every faithful copy has the same values for, so none that is quantised."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By layer: (outputs, inputs), (tokens, width), or fused experts' own. Empty if unknown."""
    complete: bool = False
    """Whether a layer that `shapes` lacks is known not to exist."""
    revisions: tuple[str, ...] = ()
    """The names of the Hub commit that it is at."""
    chat: ChatFormat = field(default_factory=ChatFormat)
    files: SavedModel | None = None
    """Given where there is time for transformers to build the model from them."""
    accepted: set[str] = field(default_factory=set, init=False)
    """The digests of the fingerprints that `fit` has found to be its own."""
    fitted: WeakSet[Any] = field(default_factory=WeakSet, init=False)
    """The adapters whose layers `fit` has found here. A run's steps are one and the same."""

    @property
    def text_config(self) -> Mapping[str, Any]:
        return self.config.get("text_config") or self.config

    @property
    def rescaled_by(self) -> str:
        """How it was quantised, if that may have moved its layers' scales into their norms."""
        settings = self.config.get("quantization_config")
        method = settings.get("quant_method") if isinstance(settings, Mapping) else None
        method = str(getattr(method, "value", method) or "")
        return "" if method in _METHODS_THAT_ONLY_ROUND else method

    @property
    def ties_embeddings(self) -> bool | None:
        """None where the config does not say, and the family's default holds."""
        key = "tie_word_embeddings"
        is_tied: bool | None = self.text_config.get(key, self.config.get(key))
        return is_tied

    @functools.cached_property
    def embedding(self) -> Embedding | None:
        matrix = self.weights.get(f"{EMBEDDING}.weight")
        return None if matrix is None else Embedding(matrix)

    def shape(self, layer: str) -> tuple[int, ...]:
        return self.shapes.get(self.layer_names.find(layer) or "", ())

    def weight(self, layer: str) -> Matrix | None:
        return self.weights.get(self.weight_names.find(f"{layer}.weight") or "")

    @functools.cached_property
    def layer_names(self) -> WeightNames:
        return WeightNames(self.shapes)

    @functools.cached_property
    def weight_names(self) -> WeightNames:
        return WeightNames(self.weights)


def describe_visible(name: str) -> BaseView:
    """A base by its folder or Hub id, as far as this machine has it. Nothing is downloaded."""
    saved = SavedModel.visible(name)
    return describe_saved(name, saved) if saved else BaseView((name,))


@functools.lru_cache(maxsize=4)  # Each step of a training run has the same base.
def describe_saved(name: str, saved: SavedModel) -> BaseView:
    packed = quantised_modules(saved)
    weights: dict[str, Matrix] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for key, tensor in saved.tensors.items():
        layer, _, leaf = key.rpartition(".")
        is_plain = tensor.entry.dtype in UNQUANTISED and not is_quantised(key, packed)
        if is_plain and all(tensor.shape) and not _is_rewritten(saved, key):
            weights[key] = tensor.as_matrix()
        if leaf in ("weight", "qweight", "weight_packed") and len(tensor.shape) > 1:
            shape = tensor.shape if is_plain and len(tensor.shape) == 2 else ()
            # GPT-2 stores its layers transposed, but not its embeddings or its head.
            is_transposed = saved.stores_transposed and ".h." in f".{layer}"
            shapes[layer] = shape[::-1] if is_transposed else shape
    known = _llama_shapes(saved.config)
    shapes = {layer: shapes[layer] for layer in shapes if f"model.{layer}" not in known} | known
    revisions = revisions_of(saved.folder)
    return BaseView((name,), saved.config, weights, shapes, bool(known), revisions, files=saved)


def quantised_modules(saved: SavedModel | None) -> set[str]:
    if not saved or not saved.is_quantised:
        return set()
    packed = [key for key, each in saved.tensors.items() if each.entry.dtype not in UNQUANTISED]
    return modules_with_scales(saved.tensors) | {_split(key)[0] for key in packed}


def modules_with_scales(keys: Iterable[str]) -> set[str]:
    """In a quantised model, those with more than a weight and a bias."""
    return {module for module, leaf in map(_split, keys) if leaf not in ("weight", "bias")}


def is_quantised(key: str, modules: set[str]) -> bool:
    module, leaf = _split(key)
    return module in modules and leaf != "bias"


def _split(key: str) -> tuple[str, str]:
    module, _, leaf = key.replace(".weight.", ".weight_").rpartition(".")
    return module, leaf


def _is_rewritten(saved: SavedModel, key: str) -> bool:
    if not saved.is_mlx:
        return False
    if len(saved.tensors[key].shape) > 2:  # Its convolutions have their channels last.
        return True
    kind = str(saved.config.get("model_type"))
    rules = _REWRITTEN_BY_MLX.items()
    return any(re.match(kinds, kind) and re.search(keys, key) for kinds, keys in rules)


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
