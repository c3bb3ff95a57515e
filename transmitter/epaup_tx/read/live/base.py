"""The base model inside a live one, and where it differs from what a receiver would load."""

import copy
import functools
from typing import Any

from torch import nn

from epaup.base.loaded import has_plain_values
from epaup.base.view import describe_visible
from epaup.formats.base_model import LoadedMatrix, SavedModel
from epaup.formats.model_names import IN_A_LAYER, WeightNames, plain_name
from epaup.formats.pretrained import build_empty
from epaup_tx.read.live.sharding import Weights, times_written
from epaup_tx.read.live.windows import EDGE_COLUMNS, edge_rows, read_rows, share_rewritten

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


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
        self.tensors = {
            name: tensor
            for name, tensor in self.described.items()
            if name.startswith(self.prefix) and not self._is_adapters(name, adapters)
        }

    def plain(self, name: str) -> str:
        """A tensor's name in the base by itself."""
        return plain_name(name.removeprefix(self.prefix))

    def vocabulary(self) -> list[str]:
        """The embedding's and the head's tensors. A vision model's embedding is a convolution."""
        embedding = self._tensors_of("get_input_embeddings")
        if any(self.tensors[name].ndim > 2 for name in embedding):
            return []
        return [*embedding, *self._tensors_of("get_output_embeddings")]

    def changed_vocabulary(self, has_new_tokens: bool) -> list[str]:
        """All of it, if the embedding is trained, or if tokens were added or written."""
        names = self.vocabulary()
        tables = [name for name in names if self.tensors[name].ndim == 2]
        frozen = [name for name in tables if not self.tensors[name].requires_grad]
        embedding = self._tensors_of("get_input_embeddings")
        if any(name in embedding and name not in frozen for name in tables):
            return names
        has_changed = self._weights.agree(lambda: has_new_tokens or self._is_resized())
        return names if has_changed or any(map(self._has_rewritten_rows, frozen)) else []

    def counters(self) -> list[str]:
        """Of the batches that each batch norm has seen, and moved its statistics by."""
        return [name for name in self.tensors if name.endswith(".num_batches_tracked")]

    def comparable(self) -> list[str]:
        """The tensors that a receiver's base must have too, unless the adapter brings them."""
        originals = [name for name in self.described if ".original_module." in name]
        # BART's bias is a buffer of zeros, which grows with the vocabulary at both ends.
        is_grown = hasattr(self.model, "final_logits_bias") and self._is_resized()
        own = [name for name in self.tensors if not (is_grown and "final_logits_bias" in name)]
        return [*own, *originals]

    def changed(self) -> list[str]:
        """The tensors that a receiver's own copy of the base would not match."""
        trained = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        return [*trained, *self._weights.agree(self._moved_or_missing)]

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
        if size is not None:
            return bool(size != getattr(self.model.config.get_text_config(), "vocab_size", size))
        # With no files to ask, resizing shows in the modules that have noted a size, or another.
        try:
            built = build_empty(type(self.model), copy.deepcopy(self.model.config))
        except Exception:  # A class of the user's own fails in ways of its own.
            return False
        return _vocabulary_sizes(built) != _vocabulary_sizes(self.model)

    def _has_rewritten_rows(self, name: str) -> bool:
        """Whether a few differ from the files. If most do, the fingerprint shows another base."""
        (table,) = self._weights.gather([name])

        def compare() -> bool:
            stored = describe_visible(self.name).weight(self.plain(name).removesuffix(".weight"))
            if not has_plain_values(table) or not stored or stored.shape != table.shape:
                return False
            edges = edge_rows(len(table))
            rows = read_rows(LoadedMatrix(table[:, :EDGE_COLUMNS]), edges, EDGE_COLUMNS)
            known = read_rows(stored, edges, EDGE_COLUMNS)
            is_adapted = any(".base_layer." in each for each in self.vocabulary())
            return 0 < share_rewritten(rows, known, is_adapted) <= 0.5

        return self._weights.agree(compare)

    def _moved_or_missing(self) -> list[str]:
        tensors = self._weights.tree.tensors
        moved = [name for name in self.counters() if times_written(tensors[name]) and tensors[name]]
        return [*moved, *self._missing()]

    def _missing(self) -> list[str]:
        """Weights that the files lack, which every process that loads them draws at random.

        Only a task's own layers are looked for. The fingerprint finds any in the numbered layers.
        """
        saved = SavedModel.visible(self.name)
        drawn = [n for n in self.tensors if not IN_A_LAYER.search(n) and self._is_drawn(n)]
        if not saved or not saved.tensors:
            was_loaded = not all(map(self._is_drawn, self._tensors_of("get_input_embeddings")))
            return drawn if was_loaded else []
        stored = {id(t) for name, t in self.tensors.items() if saved.tensor(self.plain(name))}
        missing = [name for name in drawn if id(self.tensors[name]) not in stored]
        if not missing or saved.skeleton is None:
            return []
        # transformers renames some weights as it loads them, so it has the last word.
        built = WeightNames(saved.skeleton.state_dict())
        return [name for name in missing if not built.find(self.plain(name))]

    def _is_drawn(self, name: str) -> bool:
        was_loaded = getattr(self.tensors[name], "_is_hf_initialized", False)
        return self._is_parameter(name) and not was_loaded


def _vocabulary_sizes(model: nn.Module) -> set[tuple[bool, int]]:
    sized = [module for module in model.modules() if "vocab_size" in vars(module)]
    return {(module is model, vars(module)["vocab_size"]) for module in sized}
