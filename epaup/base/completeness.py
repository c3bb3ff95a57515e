"""Whether the base and the adapter together hold every weight of the model that was trained.

A weight that neither holds is drawn at random as the model loads, anew on each receiver.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from epaup import lora
from epaup.base.view import BaseView
from epaup.errors import InputError
from epaup.formats.base_model import SavedModel
from epaup.formats.model_names import INPUT, OUTPUT, is_vocabulary, layer_of
from epaup.formats.pretrained import build_skeleton
from epaup.lora import PREFIX, Config, Tensors

SAVE_EMBEDDINGS = "save the adapter with save_pretrained(save_embedding_layers=True)"
_GENERATING_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_CANNOT_GENERATE = re.compile(r"\w+(Classification|(?<!LMHead)Model)")
_HAS_A_HEAD = re.compile(r"[A-Z]\w+For[A-Z]\w+")


def check_task_layers(base: BaseView, config: Config, tensors: Tensors) -> None:
    files = base.files
    missing = _missing_task_weights(files, config, tensors) if files and files.tensors else []
    if missing:
        layer = missing[0].rpartition(".")[0]
        raise InputError(
            f"{missing[0]} is in neither the adapter nor the base {base.names[0]}, so each "
            "receiver would draw its own at random",
            f"train with modules_to_save=[{layer!r}], or save the model that it was trained on "
            "and give that with --base",
        )


def check_vocabulary(
    base: BaseView, config: Config, modules: Sequence[lora.Module], tensors: Tensors
) -> None:
    whole = whole_matrices(tensors)
    rows = max([0, *whole.values(), *_rows_adapted(config, modules)])
    if not rows or not 0 < base_rows(base) < rows:
        return
    grown = [layer for layer, count in whole.items() if count == rows]
    heads = (OUTPUT.fullmatch(_leaf(layer_of(key))) for key in base.weights)
    is_tied = base.ties_embeddings or not any(heads)
    if is_tied and grown:
        return
    needed = {"embedding": INPUT}
    if config.get("task_type") in _GENERATING_TASKS:
        needed["head"] = OUTPUT
    for part, names in needed.items():
        if not any(map(names.fullmatch, grown)):
            raise InputError(
                f"the vocabulary was grown past the base's {base_rows(base):,} tokens, but the "
                f"{part}'s new rows are in neither the base nor the adapter",
                "train with the embedding and the head in modules_to_save, or else "
                + SAVE_EMBEDDINGS,
            )


def base_rows(base: BaseView) -> int:
    """The tokens that the base has rows for, or 0 if it has no embedding that we know."""
    shapes = [shape for layer, shape in base.shapes.items() if shape and is_vocabulary(layer)]
    return max((shape[0] for shape in shapes), default=0)


def whole_matrices(tensors: Tensors) -> dict[str, int]:
    """The rows of each embedding and head that the adapter holds whole, by the layer's last name."""
    layers = {
        _leaf(layer_of(key)): tensor.shape[0]
        for key, tensor in tensors.items()
        if ".lora_" not in key and key.endswith(".weight") and len(tensor.shape) == 2
    }
    return {layer: rows for layer, rows in layers.items() if is_vocabulary(layer)}


def _rows_adapted(config: Config, modules: Sequence[lora.Module]) -> Iterator[int]:
    for module in modules:
        if module.kind == "embedding" and is_vocabulary(module.name):
            yield module.inputs
        elif _leaf(module.name) == "lm_head":
            yield module.outputs
    tokens = config.get("trainable_token_indices")
    for indices in tokens.values() if isinstance(tokens, dict) else [tokens]:
        if isinstance(indices, list):
            yield from (index + 1 for index in indices if isinstance(index, int))


def _leaf(layer: str) -> str:
    return layer.rpartition(".")[2]


def _missing_task_weights(base: SavedModel, config: Config, tensors: Tensors) -> list[str]:
    """The weights that the adapter's task adds to the base's own class, and that no file holds."""
    class_name = _class_that_adds_layers(base, config, tensors)
    model = build_skeleton(base.folder, class_name) if class_name else None
    if model is None or base.skeleton is None:
        return []
    held = {_without_wrappers(key) for key in tensors}
    # The base's own class stands for the weights that transformers renames or fuses as it loads.
    own = {_inner_name(base.skeleton, name) for name in base.skeleton.state_dict()}
    return [
        name
        for name, _ in model.named_parameters()
        if not (name in held or base.tensor(name) or _inner_name(model, name) in own)
    ]


def _class_that_adds_layers(base: SavedModel, config: Config, tensors: Tensors) -> str | None:
    """The class that was trained, unless names alone show it to be whole. Building it is slow."""
    task = config.get("task_type")
    architecture = str(next(iter(base.config.get("architectures") or ()), ""))
    if not architecture or f"{PREFIX}score.weight" in tensors:  # A decoder's only task layer.
        return None
    if task in _GENERATING_TASKS and not _CANNOT_GENERATE.fullmatch(architecture):
        return None
    mapping = config.get("auto_mapping")
    recorded = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    trained = _CLASS_OF_TASK.get(task or "") or str(recorded)
    if not _HAS_A_HEAD.fullmatch(trained):
        return None
    is_the_same = architecture.partition("For")[2] == trained.partition("For")[2]
    return None if is_the_same else trained


def _without_wrappers(key: str) -> str:
    # Prompt tuning puts only "base_model." before the names of its heads.
    return key.removeprefix(PREFIX).removeprefix("base_model.").replace(".base_layer.", ".")


def _inner_name(model: Any, name: str) -> str:
    """A weight's name as every class of the model has it: without "bert." or "model."."""
    return name.removeprefix(f"{model.base_model_prefix}.")
