"""The base model inside a live one, and where it differs from what a receiver would load."""

import functools
from typing import Any

import torch
from torch import nn

from epaup import lora
from epaup.base.view import describe_visible
from epaup.formats.base_model import Matrix, SavedModel
from epaup.formats.model_names import IN_A_LAYER, WeightNames, plain_name
from epaup_tx.read.live.sharding import Weights, has_counted

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class LiveBase:
    """Tensors go by their names in the live model. With sharded weights, every rank calls."""

    def __init__(self, model: Any, weights: Weights, name: str) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.prefix = weights.tree.prefix_of(self.model)
        self.described = weights.described()
        self.name = name
        self._weights = weights
        self._modules = dict(zip(weights.tree.prefixes, weights.tree.modules, strict=True))
        adapters = set(model.peft_config)
        self._adapted_layers_differ = _adapted_layers_differ(model, weights)
        self.tensors = {
            name: tensor
            for name, tensor in self.described.items()
            if name.startswith(self.prefix) and not self._is_adapters(name, adapters)
        }

    def plain(self, name: str) -> str:
        """A tensor's name in the base by itself."""
        return plain_name(name.removeprefix(self.prefix))

    def changed_vocabulary(self) -> list[str]:
        """The embedding's and the head's tensors, if the embedding is trained or resized."""
        embedding = self._tensors_of("get_input_embeddings")
        # A vision model's input embedding is a convolution, and no vocabulary.
        tables = [self.tensors[name] for name in embedding if self.tensors[name].ndim == 2]
        is_trained = any(table.requires_grad for table in tables)
        if is_trained or self._weights.agree(self._is_resized):
            return [*embedding, *self._tensors_of("get_output_embeddings")]
        return []

    def changed(self) -> list[str]:
        """The tensors that a receiver's own copy of the base would not match."""
        trained = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        return [*trained, *self._weights.agree(self._moved_or_missing)]

    def sample(self) -> dict[str, Matrix]:
        """For the fingerprint, the first rows of the weights that only all ranks together hold."""
        names = [
            name
            for name, tensor in self.tensors.items()
            if tensor.dtype in _PLAIN_FLOATS and tensor.numel() and self._is_parameter(name)
        ]
        if self._adapted_layers_differ:
            names = [name for name in names if ".base_layer." not in name]
        return {self.plain(name): rows for name, rows in self._weights.sample(names).items()}

    def whole_module(self, name: str) -> list[str]:
        """Every tensor of the module that holds this one. Empty if PEFT could not save it."""
        prefix = name[: name.rfind(".") + 1]
        inside = [other for other in self.described if other.startswith(prefix)]
        is_adapted = ".base_layer." in name or not all(other in self.tensors for other in inside)
        if is_adapted or prefix == self.prefix or isinstance(self._modules[prefix], _CONTAINERS):
            return []
        # PEFT would take any module whose name ends the same for another one to save.
        ending = self.plain(prefix)
        if any(other.endswith(ending) and other != ending for other in self._plain_modules):
            return []
        return inside

    @functools.cached_property
    def _plain_modules(self) -> set[str]:
        return {self.plain(prefix) for prefix in self._modules}

    def _is_adapters(self, name: str, adapters: set[str]) -> bool:
        """PEFT keeps what it adds in dictionaries, by the adapter's name."""
        parts = name.split(".")
        for place, part in enumerate(parts):
            if part in adapters:
                parent = self._modules.get("".join(f"{outer}." for outer in parts[:place]))
                if hasattr(type(parent), "keys"):
                    return True
        return "original_module" in parts

    def _is_parameter(self, name: str) -> bool:
        end = name.rfind(".") + 1
        return name[end:] not in self._modules[name[:end]]._buffers

    def _tensors_of(self, getter: str) -> list[str]:
        try:
            prefix = self._weights.tree.prefix_of(getattr(self.model, getter)())
        except (AttributeError, NotImplementedError, ValueError):  # The model has no such layer.
            return []
        return [name for name in self.tensors if name.startswith(prefix)]

    def _is_resized(self) -> bool:
        if not hasattr(getattr(self.model, "config", None), "get_text_config"):
            return False
        size = describe_visible(self.name).text_config.get("vocab_size")
        now = getattr(self.model.config.get_text_config(), "vocab_size", size)
        return size is not None and size != now

    def _moved_or_missing(self) -> list[str]:
        moved = [
            name
            for name, tensor in self._weights.tree.tensors.items()
            if name.endswith(".num_batches_tracked")
            and name in self.tensors
            and has_counted(tensor)
        ]
        return [*moved, *self._missing()]

    def _missing(self) -> list[str]:
        """Weights that the files lack, which every process that loads them draws at random.

        Only a task's own layers are looked for. The fingerprint finds any in the numbered layers.
        """
        saved = SavedModel.visible(self.name)
        if not saved or not saved.tensors:
            return []
        stored = {id(t) for name, t in self.tensors.items() if saved.tensor(self.plain(name))}
        missing = [
            name
            for name, tensor in self.tensors.items()
            if id(tensor) not in stored and not IN_A_LAYER.search(name) and self._is_drawn(name)
        ]
        if not missing or saved.skeleton is None:
            return []
        # transformers renames some weights as it loads them, so it has the last word.
        built = WeightNames(saved.skeleton.state_dict())
        return [name for name in missing if not built.find(self.plain(name))]

    def _is_drawn(self, name: str) -> bool:
        was_loaded = getattr(self.tensors[name], "_is_hf_initialized", False)
        return self._is_parameter(name) and not was_loaded


def _adapted_layers_differ(model: Any, weights: Weights) -> bool:
    """Whether an adapter is merged into its layers, or was initialised out of them."""
    if any(lora.rewrites_base(config.to_dict()) for config in model.peft_config.values()):
        return True
    return any(vars(module).get("merged_adapters") for module in weights.tree.modules)
