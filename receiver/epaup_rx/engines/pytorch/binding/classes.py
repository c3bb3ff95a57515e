"""A base that was given by name, as the model class that each adapter was trained on.

One folder loads as a language model, a classifier, a bare encoder or the text half of a
multimodal model. Each class is loaded when an adapter first needs it, and then shares the
weights that are in memory already.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from epaup import lora
from epaup.errors import UnavailableError
from epaup.formats.base_model import find_base
from epaup.formats.pretrained import build_empty
from epaup.system import disk
from epaup_rx.engines.pytorch.base import BaseModel, load_base, load_config
from epaup_rx.engines.pytorch.binding.config import layers_of

_MOST_CLASSES = 8
_CLASSIFIERS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
_GENERATORS = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_LAST_LAYERS = ("classifier", "score", "qa_outputs", "out_proj")


class ModelClasses:
    """With no `name`, the base is the caller's module, and is the only class there is."""

    def __init__(self, base: BaseModel, name: str) -> None:
        self._base = base
        self._folder = find_base(name)
        self._stamps = _stamps(self._folder) if self._folder else None
        self._loaded: OrderedDict[tuple[Any, int | None], BaseModel] = OrderedDict()
        # from_pretrained is not thread-safe. Adapters of the saved class never wait for this.
        self._lock = threading.Lock()

    def find(self, config: lora.Config, tensors: Mapping[str, Tensor]) -> BaseModel:
        if self._folder is None:
            return self._base
        chosen = self._choose(config, layers_of(tensors))
        labels = _count_labels(tensors) if _classifies(chosen) else None
        saved = self._base.module
        if chosen is type(saved) and (labels is None or labels == saved.config.num_labels):
            return self._base
        with self._lock:
            if (chosen, labels) not in self._loaded:
                self._loaded[chosen, labels] = self._load(self._folder, chosen, labels)
            if len(self._loaded) > _MOST_CLASSES:
                self._loaded.popitem(last=False)
            return self._loaded[chosen, labels]

    def _choose(self, config: lora.Config, layers: set[str]) -> Any:
        """The first likely class that has the adapter's layers, or else the likeliest."""
        saved = self._base.module
        existing = []
        for candidate in self._candidates(config, bool(layers)):
            model = saved if candidate is type(saved) else self._build(candidate)
            if model is None:
                continue
            existing.append(type(saved) if type(model) is type(saved) else candidate)
            if layers <= {name for name, _ in model.named_modules(remove_duplicate=False)}:
                return existing[-1]
        return existing[0] if existing else type(saved)

    def _candidates(self, config: lora.Config, has_layers: bool) -> list[Any]:
        saved = self._base.module
        task = str(config.get("task_type"))
        if task in _CLASSIFIERS:
            if type(saved).__name__.endswith(_CLASSIFIERS[task]):
                return [type(saved)]
            return [getattr(transformers, f"AutoModelFor{_CLASSIFIERS[task]}")]
        if task in _GENERATORS:
            generator = getattr(transformers, _GENERATORS[task])
            is_seq2seq = task == "SEQ_2_SEQ_LM"
            # Virtual tokens are text, so they go to a multimodal model's text half.
            if (
                has_layers
                and saved.can_generate()
                and saved.config.is_encoder_decoder == is_seq2seq
            ):
                return [type(saved), generator]
            return [generator, type(saved)]
        usual = [type(saved), transformers.AutoModel, transformers.AutoModelForCausalLM]
        if task == "FEATURE_EXTRACTION" and saved.base_model is not saved:
            usual.insert(0, transformers.AutoModel)
        return [*_recorded_class(config, saved.config), *usual]

    def _build(self, model_class: Any) -> Any:
        """With no weights. None if this architecture has no such class."""
        try:
            return build_empty(model_class, load_config(str(self._folder)))
        except (ValueError, AttributeError):
            return None

    def _load(self, folder: Path, model_class: Any, labels: int | None) -> BaseModel:
        if _stamps(folder) != self._stamps:
            raise UnavailableError(
                f"this adapter needs {folder} as another model class, but its files have changed",
                "restart the receiver",
            )
        options: dict[str, Any] = {"dtype": self._base.module.dtype}
        if labels:
            options |= {"num_labels": labels, "ignore_mismatched_sizes": True}
        base = load_base(model_class, str(folder), **options)
        _share_weights(base.module, self._base.module)
        return base


def _stamps(folder: Path) -> set[object]:
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return {disk.stamp(file) for file in files}


def _recorded_class(config: lora.Config, model_config: Any) -> list[Any]:
    """PEFT records the class if there is no task. Only transformers' own are ever loaded."""
    recorded = config.get("auto_mapping")
    name = recorded.get("base_model_class") if isinstance(recorded, dict) else None
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    configs = (type(model_config), type(model_config.get_text_config()))
    return [found] if is_model and getattr(found, "config_class", None) in configs else []


def _classifies(model_class: Any) -> bool:
    return any(head in model_class.__name__ for head in ("Classification", "QuestionAnswering"))


def _count_labels(tensors: Mapping[str, Tensor]) -> int | None:
    """The config does not say, so it is the number of rows in the head's last layer."""
    for key, tensor in tensors.items():
        parts = key.replace(".base_layer", "").split(".")
        in_head = any(part in _LAST_LAYERS[:3] or "classification_head" in part for part in parts)
        if in_head and parts[-1] == "weight" and parts[-2] in _LAST_LAYERS and tensor.ndim == 2:
            return tensor.shape[0]
    return None


def _share_weights(model: Any, existing: Any) -> None:
    """Point each weight at an equal one of `existing`, and move the others to its device."""
    by_start = defaultdict(list)
    for weight in existing.parameters():
        by_start[_start_of(weight)].append(weight)
    for weight in model.parameters():
        for twin in by_start[_start_of(weight)]:
            if torch.equal(weight.data.to(twin.device), twin.data):
                weight.data = twin.data
                break
    if any(weight.device != existing.device for weight in (*model.parameters(), *model.buffers())):
        model.to(existing.device)


def _start_of(weight: Tensor) -> tuple[object, ...]:
    """Tells weights apart without their names, which differ from class to class."""
    return weight.dtype, weight.shape, *weight.data.flatten()[:8].tolist()
