"""The different names that one model, or one of its weights, goes by."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

# What a copy of a model adds to its name: Llama-3-8B-AWQ, unsloth/llama-3-8b-bnb-4bit.
_PACKAGING = re.compile(
    r"awq|gptq|bnb|hqq|eetq|gguf|mlx|hf|meta|unsloth|quanti[sz]ed|autoround|dynamic|static|block"
    r"|\d+bits?|int\d+|(b|nv|mx)?fp?(4|8|16|32)|nf4|w\d+a\d+|g\d{2,3}|\d{2,3}g"
)
# Folders that could hold any model: /opt/ml/model, /mnt/base_model.
_ANY_MODEL = re.compile(r"(base|pretrained|llm|models?|weights|snapshot|main|\d)*")
_NESTING = re.compile(r"(?<![^.])(language_)?model\.")


def portable_name(name: str) -> str:
    """A Hub id as it is. Of a path from any system, the part that means the same elsewhere."""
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
