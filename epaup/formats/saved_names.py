"""A live model's weights under the names that they have in its files.

transformers renames many models' weights as it loads them, and fuses their experts. A trainer's
live model has to be comparable with the files that vLLM was started on, and the other way round.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.formats.base_model import Matrix, SavedModel, StoredTensor
from epaup.formats.model_names import WeightNames, plain_name

_STACKS_EXPERTS = ([("SplitModulelist", 0)], [("Chunk", 1), ("SplitModulelist", 0)])


def as_saved(model: Any, weights: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """As the model's own files name them, or as `save_pretrained` would."""
    used = getattr(model, "_weight_conversions", None)
    return _Reverter(model, _usual_conversions(model) if used is None else used).revert(weights)


def under_every_name(model: Any, weights: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """Also as they are named in files from any other version of transformers."""
    usual = _Reverter(model, _usual_conversions(model))
    unchanged = {name: matrix for name, matrix in weights.items() if not usual.rearranges(name)}
    return unchanged | usual.revert(weights) | as_saved(model, weights)


def find_stored(saved: SavedModel, name: str) -> StoredTensor | None:
    """Like `saved.tensor`, and then under the name that transformers has for it in files. Slow."""
    found = saved.tensor(name)
    if found or saved.skeleton is None:
        return found
    return saved.tensor(_Reverter(saved.skeleton, _usual_conversions(saved.skeleton)).renamed(name))


def as_loaded(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """The model's names for those of these layers that it has under another name."""
    present = {name for name, _ in model.named_modules(remove_duplicate=False)}
    missing = set(layers) - present
    if not missing:
        return {}
    renamings = [each for each in _all_conversions(model) if not hasattr(each, "operations")]
    nested = WeightNames(f"{name}.weight" for name in present)
    renamed = {}
    for old in missing:
        new = _apply(renamings, f"{old}.weight")
        found = nested.find(new) or ""
        # A multimodal model's text half is the same model, whether it stands alone or not.
        if found and (found == new or "language_model." in found + new):
            renamed[old] = found.removesuffix(".weight")
    return renamed


def _apply(renamings: list[Any], name: str) -> str:
    for renaming in renamings:
        name = renaming.rename_source_key(name)[0]
    return name


def _usual_conversions(model: Any) -> list[Any]:
    """Those that `save_pretrained` undoes for a model that was not loaded from files."""
    return [each for each in _all_conversions(model) if type(each).__name__ != "PrefixChange"]


def _all_conversions(model: Any) -> list[Any]:
    if not hasattr(model, "base_model_prefix"):
        return []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # A trainer may have transformers 4, which converts nothing.
        return []
    return get_model_conversion_mapping(model, add_legacy=False)


@dataclass(frozen=True)
class _Rows:
    """Some adjacent rows of a matrix."""

    whole: Matrix
    first: int
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.whole.shape[1]

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.whole.rows(self.first + start, self.first + min(stop, self.count))


class _Reverter:
    """Undoes conversions by name alone, where transformers' own way would copy the weights."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self._shapes = {plain_name(name): p.shape for name, p in model.named_parameters()}
        self._renamings = []
        self._converters = []
        for conversion in reversed(conversions):
            try:
                reverse = conversion.reverse_transform()
            except (ValueError, NotImplementedError):  # Quantising has no way back.
                continue
            if hasattr(reverse, "operations"):
                self._converters.append(reverse)
            else:
                self._renamings.append(reverse)

    def revert(self, weights: Mapping[str, Matrix]) -> dict[str, Matrix]:
        reverted = {}
        for name, matrix in weights.items():
            converter = self._converter_of(name)
            if converter is None:
                reverted[self.renamed(name)] = matrix
            elif self._is_stack(name, matrix, converter):
                reverted.update(self._experts(name, matrix, converter))
            else:
                # Transposed or permuted, it can be compared only with another live model's.
                reverted[f"{name}:loaded"] = matrix
        return reverted

    def renamed(self, name: str) -> str:
        return _apply(self._renamings, name)

    def rearranges(self, name: str) -> bool:
        """Whether files may hold other values, or the same in another order, under this name."""
        converter = self._converter_of(name)
        return converter is not None and converter.rename_source_key(name)[0] == name

    def _converter_of(self, name: str) -> Any:
        return next((each for each in self._converters if each.rename_source_key(name)[1]), None)

    def _is_stack(self, name: str, matrix: Matrix, converter: Any) -> bool:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        shape = self._shapes.get(name, ())
        return steps in _STACKS_EXPERTS and len(shape) == 3 and shape[2] == matrix.shape[1]

    def _experts(self, name: str, matrix: Matrix, converter: Any) -> Iterator[tuple[str, Matrix]]:
        """Its rows are each expert's parts in turn, such as a gate and then an up projection."""
        parts = converter.target_patterns
        first_part = converter.rename_source_key(name)[0]
        height = self._shapes[name][1] // len(parts)
        for index in range(matrix.shape[0] // height):
            expert, part = divmod(index, len(parts))
            saved = first_part.replace(parts[0], parts[part]).replace("*", str(expert))
            yield self.renamed(saved), _Rows(matrix, index * height, height)
