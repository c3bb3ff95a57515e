"""The different names that one model, or one of its weights, goes by."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
HEADS = frozenset({"classifier", "pre_classifier", "score", "qa_outputs", "pooler"})
"""Layers that a task adds, so that a base's files may lack them."""
INPUT = re.compile(r"embed_(tokens|in)|(word_|tok_)?embeddings|tokens_embed|wte|shared")
OUTPUT = re.compile(
    r"lm_head|embed_out|predictions|output_(layer|projection)|proj_out|vocab_projector"
)
VOCABULARY = re.compile(f"{INPUT.pattern}|{OUTPUT.pattern}")
"""Layers with a row for each token. They may be tied, and so stored once, or grown."""
IN_A_LAYER = re.compile(r"\.\d+\.")

# Where the wrappers of torch.compile, FSDP and activation checkpointing hold their module.
COMPILED_INNER = "_orig_mod"
FSDP_INNER = "_fsdp_wrapped_module"
CHECKPOINTED_INNER = "_checkpoint_wrapped_module"
ANY_INNER = f"(?:{COMPILED_INNER}|{FSDP_INNER}|{CHECKPOINTED_INNER})"

# What a copy of a model adds to its name: Llama-3-8B-AWQ, unsloth/llama-3-8b-bnb-4bit.
_PACKAGING = re.compile(
    r"awq|gptq|bnb|hqq|eetq|gguf|mlx|hf|meta|unsloth|quanti[sz]ed|autoround|dynamic|static|block"
    r"|\d+bits?|int\d+|(b|nv|mx)?fp?(4|8|16|32)|nf4|w\d+a\d+|g\d{2,3}|\d{2,3}g"
)
# Folders that could hold any model: /opt/ml/model, /mnt/base_model.
_ANY_MODEL = re.compile(r"(base|pretrained|llm|models?|weights|snapshot|main|\d)*")
_NESTING = re.compile(r"(?<![^.])(language_)?model\.")
_WRAPPERS = re.compile(rf"(?<![^.])(base_layer|original_module|token_adapter|{ANY_INNER})\.")
_WRAPPED_PARAMETER = re.compile(r"(\.token_adapter)?(\.base_layer)?\.\w+$")
_AT_A_REVISION = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)@(\S+)")


def split_revision(name: str) -> tuple[str, str | None]:
    """The Hub id and the revision of `org/name@revision`. A folder has none."""
    match = _AT_A_REVISION.fullmatch(name)
    return (match[1], match[2]) if match and not os.path.lexists(name) else (name, None)


def at_revision(name: str, revision: object) -> str:
    """A Hub id with this revision. Like transformers, a folder pays it no heed."""
    pinned = f"{name}@{revision}"
    is_needed = revision not in (None, "", "main") and not os.path.lexists(name)
    return pinned if is_needed and "@" not in name and _AT_A_REVISION.fullmatch(pinned) else name


def portable_name(name: str) -> str:
    """A Hub id as it is. Of a path from any system, the part that means the same elsewhere."""
    name = split_revision(name)[0]
    is_here = os.path.isdir(name)  # noqa: PTH112 (Path's raises on a long or unreadable name)
    parts = [part for part in re.split(r"[/\\]", name) if part]
    if len(parts) > 2 and parts[-2] == "snapshots":
        return parts[-3].removeprefix("models--").replace("--", "/")
    if is_here:
        return Path(name).resolve().name
    is_path = len(parts) > 2 or "\\" in name or name.startswith(("/", ".", "~"))
    if is_path and parts:
        return parts[-1]
    return name


def model_identity(name: str) -> str:
    """Equal for a model and its quantised copies. Empty if the name could be any model's."""
    title = portable_name(name).rstrip("/").rpartition("/")[2].lower()
    words = [word for word in re.split(r"[\W_]+", title) if not _PACKAGING.fullmatch(word)]
    identity = "".join(words)
    return "" if _ANY_MODEL.fullmatch(identity) else identity


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers of PEFT, FSDP, checkpointing and torch.compile."""
    return _WRAPPERS.sub("", name)


def layer_of(key: str) -> str:
    """The layer that holds a whole weight or bias of an adapter's, without PEFT's wrappers."""
    return _WRAPPED_PARAMETER.sub("", key)


def is_vocabulary(layer: str) -> bool:
    return bool(VOCABULARY.fullmatch(layer.rpartition(".")[2]))


class WeightNames:
    """Finds a weight among `names`, though it was named by another class of the same model."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        # Multimodal models nest their parts in one order in files, and in another once loaded.
        self._unnested = _unambiguous({name: _NESTING.sub("", name) for name in self._names})
        # A model with a head puts one more name in front, such as GPT-2's "transformer.".
        self._inner = _unambiguous({name: name.partition(".")[2] for name in self._names})

    def find(self, name: str) -> str | None:
        if name in self._names:
            return name
        inner = name.partition(".")[2]
        if inner in self._names and not inner.startswith("model."):
            return inner
        return self._unnested.get(_NESTING.sub("", name)) or self._inner.get(name)


def _unambiguous(short_names: Mapping[str, str]) -> dict[str, str]:
    """The names by their short forms, but for forms that several share."""
    counts = Counter(short_names.values())
    return {short: name for name, short in short_names.items() if counts[short] == 1}
