"""The base model as the publisher sees it, and whether an adapter fits it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from epaup import lora
from epaup.errors import InputError
from epaup.formats.base_model import SavedModel as SavedModel
from epaup.lora import PREFIX, Config, Tensors
from epaup_tx.read.locate import HUB_ID

HEADS = frozenset({"classifier", "pre_classifier", "score", "qa_outputs", "pooler"})
"""Layers that a task adds, so that a base's files may lack them."""
VOCABULARY = re.compile(
    r"lm_head|embed_(tokens|in|out)|(word|tok)_embeddings|wte|shared|predictions|output_layer"
    r"|proj_out|vocab_projector"
)
"""Layers with a row for each token. They may be tied, and so stored once, or grown."""


def check_base_name(name: str, role: str = "base") -> str:
    """Refuse a `--base` that can be neither a model's folder nor a Hub id."""
    name = os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
    if SavedModel.visible(name):
        return name
    if HUB_ID.fullmatch(name) and "@" not in name and not Path(name).parent.exists():
        return name
    problem = "has no config.json" if name and os.path.lexists(name) else "does not exist"
    raise InputError(
        f"the {role} model {name!r} {problem}", "give a model's folder, or its Hub id as org/name"
    )


def check_fit(name: str, config: Config, modules: list[lora.Module], tensors: Tensors) -> None:
    """Refuse an adapter that does not fit its base, if that is on this machine."""
    base = SavedModel.visible(name)
    if not base or not base.tensors or config.get("layer_replication"):
        return
    hint = "give the model that it was trained on with --base"
    layers = [m for m in modules if m.kind != "parameter" and not _may_be_absent(m.name)]
    weights = {module.name: base.weight(module.name) for module in layers}
    if not (base.is_quantised or config.get("use_qalora") or config.get("use_bdlora")):
        for module in layers:
            weight, expected = weights[module.name], (module.outputs, module.inputs)
            if weight and len(weight.shape) == 2 and weight.shape not in (expected, expected[::-1]):
                raise InputError(
                    f"{module.name} is {list(expected)} in the adapter, but "
                    f"{list(weight.shape)} in the base {name}",
                    hint,
                )
    adapted = set(weights) if modules else _adapted_by_other_method(tensors)
    problem = _misfit(config, adapted, base.layer, base.layers)
    # transformers renames some models' weights as it loads them, so it has the last word.
    if problem and base.skeleton is not None:
        built = dict(base.skeleton.named_modules())
        weighted = {layer for layer, module in built.items() if hasattr(module, "weight")}
        problem = _misfit(config, adapted, lambda n: n if n in built else None, weighted)
    if problem:
        raise InputError(f"{problem} the base {name}", hint)


def _misfit(
    config: Config, adapted: set[str], find: Callable[[str], str | None], layers: set[str]
) -> str:
    """`find` gives the one of the base's `layers` that a name of the adapter's stands for."""
    # AutoModel lacks the outermost name, which a model with a head has.
    headless = config.get("task_type") in (None, "FEATURE_EXTRACTION")
    inner = {layer.partition(".")[2]: layer for layer in layers} if headless else {}
    found = {name: find(name) or inner.get(name) for name in adapted}
    if unknown := sorted(name for name, layer in found.items() if not layer):
        return f"{len(unknown)} of the adapter's layers, such as {unknown[0]}, match nothing in"
    if not lora.is_lora(config) or config.get("target_modules") in (None, "all-linear"):
        return ""
    rules, saved = lora.Rules(config), config.get("modules_to_save") or ()
    for layer in sorted(layers - set(found.values())):
        if rules.targets(layer) and not (_may_be_absent(layer) or any(s in layer for s in saved)):
            return f"the weights have nothing for {layer}, which the config adapts in"
    return ""


def _may_be_absent(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return bool(VOCABULARY.fullmatch(leaf)) or not HEADS.isdisjoint(name.split("."))


def _adapted_by_other_method(tensors: Tensors) -> set[str]:
    """Methods such as IA3, LoHa and VeRA keep each tensor right under the layer that it adapts."""
    ours = re.compile(
        rf"{re.escape(PREFIX)}(.+)\.(ia3|hada|lokr|vera|oft|boft|lora)_\w+(\.weight)?"
    )
    names = {match[1] for key in tensors if (match := ours.fullmatch(key))}
    return {name for name in names if not _may_be_absent(name)}
