"""What PEFT makes of an adapter's config and tensor names, worked out with no torch."""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from epaup.errors import InputError
from epaup.limits import LIMITS, check_limit
from epaup.tensorfile import TensorEntry

Config = Mapping[str, Any]
Tensors = Mapping[str, TensorEntry]
Kind = Literal["linear", "embedding", "convolution", "parameter"]

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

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
_PAIRS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}
_PLAIN = re.compile(r"\^?((?:\w|\\?\.)+)\$?")
_CHECK_BOTH = "the two files must come from the same save; save the adapter again"
_MATCH_SECONDS, _SECONDS_PER_NAME = 2.0, 0.001


@dataclass(frozen=True, slots=True)
class Module:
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
    """NaN if only the base model can tell: a pattern parts the parameters of one module."""
    inputs: int
    outputs: int
    kind: Kind = "linear"
    experts: int = 1


def read_config(source: Path | bytes, label: str = CONFIG) -> dict[str, Any]:
    """Parse a config, keeping the order of its keys, and check the values that we rely on."""
    if isinstance(source, Path):
        label = str(source)
        check_limit(f"bytes in {label}", source.stat().st_size, LIMITS.config_bytes)
        source = source.read_bytes()
    try:
        config = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{label} is not valid JSON: {error}", "correct it, or save the adapter again"
        ) from None
    if not isinstance(config, dict):
        raise InputError(f"{label} must hold one JSON object", "save the adapter again")
    fields = _LORA_FIELDS if is_lora(config) else _FIELDS if "peft_type" in config else {}
    for key, (expected, fits) in fields.items():
        if key in config and not fits(config[key]):
            raise InputError(
                f"{label}: {key} must be {expected}, not {json.dumps(config[key]):.60}",
                "correct it, or save the adapter again",
            )
    return config


def plain_config(rank: Any, alpha: Any, targets: Iterable[str], **options: Any) -> dict[str, Any]:
    """A LoRA with one rank and one scale, for a causal model unless `options` say otherwise."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(targets),
        **options,
    }


def is_lora(config: Config) -> bool:
    return config.get("peft_type") == "LORA"


def modules(config: Config, tensors: Tensors) -> list[Module]:
    """The LoRA layers of a file, in its order. Refuses tensors that the config does not explain."""
    if not is_lora(config):
        return []
    rules, found = Rules(config), []
    for key in tensors:
        for a, b in _PAIRS.items():
            if key.endswith((a, b)):
                stem = key[: -len(a)]
                for needed in (stem + a, stem + b):
                    if needed not in tensors:
                        raise InputError(f"the weights have {key} but no {needed}", _CHECK_BOTH)
                if key.endswith(a):
                    found.append(_module(rules, stem, tensors[key], tensors[stem + b]))
    return found


def other_tensors(tensors: Tensors) -> list[str]:
    """The keys that are no A or B factor: biases, magnitudes, heads, whole matrices."""
    factors = (*_PAIRS, *_PAIRS.values())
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
        self._clock = _Clock()
        self._ranks = _Patterns(config.get("rank_pattern") or {}, self._clock)
        self._alphas = _Patterns(config.get("alpha_pattern") or {}, self._clock)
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
        return rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def parameters(self, name: str) -> list[str]:
        """The full names of the parameters of a module that `target_parameters` may mean."""
        if not self._parameters:
            return []
        return [
            f"{name}.{p}" for end in (*endings(name), "") for p in self._parameters.get(end, ())
        ]

    def targets(self, name: str) -> bool:
        """Whether PEFT adapts this module. Without `target_modules`, any may be."""
        if self._names("exclude_modules", name):
            return False
        if self.config.get("target_modules") in (None, "all-linear"):
            return True
        if not self._names("target_modules", name):
            return False
        layers = self.config.get("layers_to_transform")
        if layers in (None, []) or name in self._lists.get("target_modules", (name,)):
            return True
        return self._layer(name) in (layers if isinstance(layers, list) else [layers])

    def _names(self, key: str, name: str) -> bool:
        if key in self._lists:
            return not self._lists[key].isdisjoint(endings(name))
        pattern = self.config.get(key)
        self._clock.allow()
        return bool(pattern and self._clock.match(rf"(?:{pattern})\Z", name))

    def _layer(self, name: str) -> int | None:
        given = self.config.get("layers_pattern") or []
        starts = [rf"(?:^|.*?\.){p}" for p in ([given] if isinstance(given, str) else given)]
        for start in starts or [r".*?\.[^.]*"]:
            if match := self._clock.match(rf"{start}\.(?P<layer>\d+)\.", name):
                return int(match["layer"]) if match["layer"] else None
        return None


def endings(name: str) -> Iterator[str]:
    """The name, then what follows each of its dots."""
    while name:
        yield name
        name = name.partition(".")[2]


def _module(rules: Rules, stem: str, a: TensorEntry, b: TensorEntry) -> Module:
    name = stem.removeprefix(PREFIX).replace(".base_layer", "")
    if min(len(a.shape), len(b.shape)) < 2 or 0 in a.shape + b.shape:
        raise InputError(f"{name} has factors of shapes {a.shape} and {b.shape}", _CHECK_BOTH)
    stored, experts = a.shape[0], 1
    parameters = rules.parameters(name)
    listed = rules.config.get("target_modules") and rules.targets(name)
    kind: Kind
    if parameters and not listed:
        kind = "parameter"
        (rank, scale), *others = {rules.rank_and_scale(parameter) for parameter in parameters}
        rank, scale = (stored, math.nan) if others else (rank, scale)
        experts = max(1, stored // rank)
    else:
        kind = "embedding" if a.name.endswith("_A") else "linear"
        kind = "convolution" if len(a.shape) > 2 else kind
        rank, scale = rules.rank_and_scale(name)
    blocks = rules.config.get("use_bdlora") or kind == "convolution"
    if stored != rank * experts or (b.shape[1] != stored and not blocks):
        raise InputError(
            f"the config gives {name} rank {rank}, but its factors have shapes "
            f"{list(a.shape)} and {list(b.shape)}",
            _CHECK_BOTH,
        )
    inputs = math.prod(a.shape[1:])
    return Module(name, a.name, b.name, rank, scale, inputs, b.shape[0], kind, experts)


class _Clock:
    """Matches a config's regular expressions within one allowance of time, so none can hang."""

    def __init__(self) -> None:
        self._left = _MATCH_SECONDS
        self._compiled: dict[str, Any] = {}

    def allow(self) -> None:
        self._left += _SECONDS_PER_NAME

    def match(self, pattern: str, name: str) -> Any:
        import regex

        started = time.thread_time()
        try:
            if self._left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                re.compile(pattern)  # PEFT's own dialect decides what is valid.
                self._compiled[pattern] = regex.compile(_bounded(pattern))
            return self._compiled[pattern].match(name, timeout=self._left)
        except TimeoutError:
            problem = "takes too long to match"
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            problem = f"is not a valid regular expression: {error}"
        finally:
            self._left -= time.thread_time() - started
        raise InputError(f"the config's pattern {pattern!r:.100} {problem}", "name modules plainly")


def _bounded(pattern: str) -> str:
    """The `regex` package unrolls counted repeats as it compiles, with no limit on time."""
    if math.prod(max(1, int(n)) for n in re.findall(r"\{(\d+)", pattern)) > 10_000:
        raise TimeoutError
    return pattern


class _Patterns:
    """`rank_pattern` or `alpha_pattern`: the first key that matches the end of a name wins."""

    def __init__(self, values: Mapping[str, Any], clock: _Clock) -> None:
        self._values, self._clock = values, clock
        # Plain names are looked up, so that a key for each of thousands of modules stays linear.
        self._plain: dict[str, list[tuple[int, str, str]]] = {}
        self._general: list[tuple[int, str]] = []
        for order, key in enumerate(values):
            if plain := _PLAIN.fullmatch(key):
                # "?" stands for any character, as an unescaped dot does.
                mask = plain[1].replace(".", "?").replace("\\?", ".")
                index = mask.replace("?", ".").replace("_", ".")
                self._plain.setdefault(index, []).append((order, key, mask))
            else:
                self._general.append((order, key))

    def get(self, name: str, default: Any) -> Any:
        if not self._values:
            return default
        self._clock.allow()
        first, winner = min(
            (
                (order, key)
                for end in endings(name)
                for order, key, mask in self._plain.get(end.replace("_", "."), ())
                if (end == name or key[0] != "^")
                and all(wanted in (found, "?") for wanted, found in zip(mask, end, strict=True))
            ),
            default=(len(self._values), name),
        )
        for order, key in self._general:
            if order > first:
                break
            if self._clock.match(rf"(.*\.)?({key})$", name):
                return self._values[key]
        return self._values.get(winner, default)


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 32


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_names(value: Any) -> bool:
    return value is None or (isinstance(value, list) and all(isinstance(n, str) for n in value))


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_table(value: Any, fits: Any) -> bool:
    return isinstance(value, dict) and all(map(fits, value.values()))


def _is_layers(value: Any) -> bool:
    layers = value if isinstance(value, list) else [value]
    return value is None or all(type(layer) is int for layer in layers)


def _is_keyword(value: Any) -> bool:
    return value is None or (isinstance(value, str) and bool(re.fullmatch("[A-Z0-9_]+", value)))


_FIELDS: dict[str, tuple[str, Any]] = {
    "peft_type": ('in capitals, as in "LORA"', _is_keyword),
    "task_type": ('in capitals, as in "CAUSAL_LM"', _is_keyword),
    "base_model_name_or_path": ("text", _is_text),
}
_LORA_FIELDS: dict[str, tuple[str, Any]] = {
    **_FIELDS,
    "r": ("a positive whole number", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "lora_dropout": ("a number from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1),
    "bias": ('"none", "all" or "lora_only"', lambda v: v in ("none", "all", "lora_only")),
    "rank_pattern": ("a table of ranks", lambda v: _is_table(v, _is_rank)),
    "alpha_pattern": ("a table of numbers", lambda v: _is_table(v, _is_number)),
    "layers_to_transform": ("layer numbers", _is_layers),
    **dict.fromkeys(
        ("target_modules", "exclude_modules", "layers_pattern"),
        ("a list of names, or a pattern", lambda v: _is_text(v) or _is_names(v)),
    ),
    **dict.fromkeys(("modules_to_save", "target_parameters"), ("a list of names", _is_names)),
    # PEFT would take the text "false" for true.
    **dict.fromkeys(
        ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"),
        ("true or false", lambda v: v in (True, False, None)),
    ),
}
