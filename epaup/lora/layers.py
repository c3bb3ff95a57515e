"""The layers that an adapter adapts, with the rank and scale that PEFT gives each."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from epaup.errors import InputError
from epaup.formats.safetensors import TensorEntry
from epaup.lora.config import Config, is_lora
from epaup.lora.patterns import Matcher, PatternTable, endings

Tensors = Mapping[str, TensorEntry]
Kind = Literal["linear", "embedding", "convolution", "parameter"]

WEIGHTS = "adapter_model.safetensors"

PREFIX = "base_model.model."
"""What PEFT puts before the base model's own names."""

VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "velora_config",
)
"""Options under which a layer computes something else than W x + scale · B A x."""

_OPTIONS = (
    *VARIANTS,
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "ensure_weight_tying",
    "megatron_config",
)
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_A_TO_B = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}
_PARTNERS = _A_TO_B | {b: a for a, b in _A_TO_B.items()}
_OWN_TENSOR = re.compile(r"(.+)\.(lora_(?:(?:embedding_)?[AB]|magnitude_vector)(?:\..+)?)")
_CHECK_BOTH = "the two files must come from the same save; save the adapter again"
_MATCH_SECONDS = 2.0


class Module(NamedTuple):
    """One adapted layer. Its update is scale · B A, with B (outputs, rank) and A (rank, inputs).

    With several experts, A's rows run expert by expert and B's columns rank by rank.
    """

    name: str
    """As in the base model."""
    a: str
    b: str
    """The keys of the two factors."""
    rank: int
    scale: float
    """NaN if only the base model can tell: patterns give one module's parameters several."""
    inputs: int
    outputs: int
    kind: Kind = "linear"
    experts: int = 1


def modules(config: Config, tensors: Tensors) -> list[Module]:
    """The LoRA layers of a file, in its order. Refuses tensors that the config does not explain."""
    if not is_lora(config):
        return []
    rules = Rules(config)
    found = []
    for key, tensor in tensors.items():
        for ending, other_ending in _PARTNERS.items():
            if not key.endswith(ending):
                continue
            stem = key.removesuffix(ending)
            partner = tensors.get(stem + other_ending)
            if partner is None:
                raise InputError(f"the weights have {key} but no {stem}{other_ending}", _CHECK_BOTH)
            if ending in _A_TO_B:
                found.append(_module(rules, stem, tensor, partner))
    return found


def split_key(key: str) -> tuple[str, str]:
    """What precedes LoRA's own part of a key, and that part, such as "lora_A.weight", or "".

    A module of the base may have a name that begins with "lora_" too.
    """
    found = _OWN_TENSOR.fullmatch(key)
    return (found[1], found[2]) if found else (key, "")


def other_tensors(tensors: Tensors) -> list[str]:
    """The keys that are no A or B factor: biases, magnitudes, heads, whole matrices."""
    factors = tuple(_PARTNERS)
    return [key for key in tensors if not key.endswith(factors)]


def features(config: Config, tensors: Tensors) -> list[str]:
    """What an adapter uses beyond A and B on linear layers at the scale alpha / r.

    Options go by their names in the config. The others are "bias", "embedding", "convolution",
    "other_tensors" and "rewrites_base". A method that is not LoRA has only its own name.
    """
    if not is_lora(config):
        return [str(config.get("peft_type"))]
    found = {
        **{option: config.get(option) for option in _OPTIONS},
        "bias": config.get("bias", "none") != "none",
        "embedding": any(key.endswith(".lora_embedding_A") for key in tensors),
        "convolution": any(".lora_A." in key and len(t.shape) > 2 for key, t in tensors.items()),
        "other_tensors": other_tensors(tensors),
        "rewrites_base": rewrites_base(config),
    }
    return [name for name, used in found.items() if used]


def rewrites_base(config: Config) -> str:
    """The setting with which loading the adapter would change the base's weights, if any."""
    init = str(config.get("init_lora_weights")).lower()
    if init.startswith(_REWRITING_INITS):
        return init
    return "kasa" if config.get("kasa_config") else ""


class Rules:
    """Which layers a config adapts, and at what rank and alpha."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._matcher = Matcher(_MATCH_SECONDS)
        self._ranks = PatternTable(config.get("rank_pattern") or {}, self._matcher)
        self._alphas = PatternTable(config.get("alpha_pattern") or {}, self._matcher)
        self._lists = {
            key: frozenset(config[key])
            for key in ("target_modules", "exclude_modules", "target_parameters")
            if isinstance(config.get(key), list)
        }
        self._parameters: dict[str, list[str]] = {}
        for target in config.get("target_parameters") or ():
            parent, _, parameter = target.rpartition(".")
            self._parameters.setdefault(parent, []).append(parameter)

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = self._ranks.get(name, self.config.get("r", 8))
        alpha = self._alphas.get(name, self.config.get("lora_alpha", 8))
        if self.config.get("use_rslora"):
            return rank, alpha / math.sqrt(rank)
        return rank, alpha / rank

    def parameters(self, name: str) -> list[str]:
        """The full names of the parameters of a module that `target_parameters` may mean."""
        if not self._parameters:
            return []
        return [
            f"{name}.{parameter}"
            for parent in (*endings(name), "")
            for parameter in self._parameters.get(parent, ())
        ]

    def targets(self, name: str) -> bool:
        """Whether PEFT adapts this module. Without `target_modules`, any may be."""
        if self._matches("exclude_modules", name):
            return False
        if self.config.get("target_modules") in (None, "all-linear"):
            return True
        if not self._matches("target_modules", name):
            return False
        layers = self.config.get("layers_to_transform")
        listed = self._lists.get("target_modules")
        # A pattern, or a name that is listed in full, is not limited to those layers.
        if layers in (None, []) or listed is None or name in listed:
            return True
        return self._layer_number(name) in _as_list(layers)

    def _matches(self, key: str, name: str) -> bool:
        """Whether the config's list or pattern under this key covers the module."""
        if key in self._lists:
            return not self._lists[key].isdisjoint(endings(name))
        pattern = self.config.get(key)
        self._matcher.allow()
        return bool(pattern and self._matcher.match(rf"(?:{pattern})\Z", name))

    def _layer_number(self, name: str) -> int | None:
        patterns = _as_list(self.config.get("layers_pattern") or [])
        starts = [rf"(?:^|.*?\.){pattern}" for pattern in patterns]
        for start in starts or [r".*?\.[^.]*"]:
            match = self._matcher.match(rf"{start}\.(?P<layer>\d+)\.", name)
            if match:
                return int(match["layer"]) if match["layer"] else None
        return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _module(rules: Rules, stem: str, a: TensorEntry, b: TensorEntry) -> Module:
    name = stem.removeprefix(PREFIX).replace(".base_layer", "")
    if min(len(a.shape), len(b.shape)) < 2 or 0 in a.shape + b.shape:
        raise InputError(f"{name} has factors of shapes {a.shape} and {b.shape}", _CHECK_BOTH)
    kind = _kind(rules, name, a)
    rows = a.shape[0]
    experts = 1
    if kind == "parameter":
        choices = {rules.rank_and_scale(parameter) for parameter in rules.parameters(name)}
        rank, scale = choices.pop() if len(choices) == 1 else (rows, math.nan)
        experts = max(1, rows // rank)
    else:
        rank, scale = rules.rank_and_scale(name)
    b_is_in_blocks = rules.config.get("use_bdlora") or kind == "convolution"
    if rows != rank * experts or (b.shape[1] != rows and not b_is_in_blocks):
        raise InputError(
            f"the config gives {name} rank {rank}, but its factors have shapes "
            f"{list(a.shape)} and {list(b.shape)}",
            _CHECK_BOTH,
        )
    inputs = math.prod(a.shape[1:])
    return Module(name, a.name, b.name, rank, scale, inputs, b.shape[0], kind, experts)


def _kind(rules: Rules, name: str, a: TensorEntry) -> Kind:
    if rules.parameters(name) and not (rules.config.get("target_modules") and rules.targets(name)):
        return "parameter"
    if len(a.shape) > 2:
        return "convolution"
    return "embedding" if a.name.endswith(".lora_embedding_A") else "linear"
