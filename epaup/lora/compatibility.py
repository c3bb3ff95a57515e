"""What each engine makes of an adapter, from its config and tensor names alone."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from epaup import lora
from epaup.errors import RefusedError
from epaup.lora import Config, Module, Tensors
from epaup.lora.experts import is_fused_experts, name_parameters

ENGINES = ("pytorch", "vllm", "sglang", "llama.cpp")

_STACKED = {
    "q_proj": ("v_proj",),
    "k_proj": ("q_proj", "v_proj"),
    "v_proj": ("q_proj",),
    "up_proj": ("gate_proj",),
    "q_a_proj": ("kv_a_proj_with_mqa",),
    "kv_a_proj_with_mqa": ("q_a_proj",),
}
"""SGLang stacks projections, and finds each of these only through the ones beside it."""

BASE_COPY = ".base_layer.weight"
"""PEFT saves the frozen matrix beside a LoRA on an embedding or a head."""

# What the PyTorch engine runs. Of the others, X-LoRA and Shadow load further models by name,
# and AdaMSS rebuilds itself from a randomised SVD of the base.
METHODS = frozenset(
    "ADALORA ADAPTION_PROMPT BEFT BOFT C3A CARTRIDGE CPT DEFT DELORA FOURIERFT FROD GLORA "  # noqa: SIM905
    "GRALORA HIRA HRA IA3 LILY LN_TUNING LOHA LOKR LORA MISS MULTITASK_PROMPT_TUNING OFT OSF PACA "
    "PEANUT POLY PREFIX_TUNING PROMPT_TUNING PSOFT PVERA P_TUNING RANDLORA ROAD SHIRA SUPERTUNING "
    "TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT".split()
)
_MOST_LAYERS = 1024

_BEYOND_LORA = {
    **{variant: f"{variant} is more than a low-rank update" for variant in lora.VARIANTS},
    "use_dora": "DoRA is more than a low-rank update",
    "lora_bias": "lora_B has a bias",
    "trainable_token_indices": "it replaces rows of the embedding",
    "layer_replication": "it adds layers to the model",
    "rewrites_base": "its initialisation rewrites the base",
    "convolution": "it adapts convolutions",
}
_HARMLESS_INITS = (True, False, "gaussian")

_TOWER = re.compile(
    r"(?<![^.])((vision|image|audio)_(tower|model|encoder)|embed_(vision|audio)|visual|vit|vpm"
    r"|(multi_modal|mm)_projector|connector|resampler|mlp1)\."
)
_LAYER = re.compile(r"layers\.\d+\.")


@dataclass(frozen=True)
class Verdict:
    """An engine serves an adapter as it is, serves an exact conversion, or refuses it."""

    outcome: Literal["serves", "converts", "refuses"]
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        words = {"serves": "as it is", "converts": "converted exactly", "refuses": "refused"}
        if not self.reasons:
            return words[self.outcome]
        return f"{words[self.outcome]}: {'; '.join(self.reasons)}"


def verdicts(config: Config, tensors: Tensors) -> dict[str, Verdict]:
    """The verdict of each engine. A base or a server's settings may still rule an adapter out."""
    modules = name_parameters(config, tensors, lora.modules(config, tensors))
    return {engine: verdict(engine, config, tensors, modules) for engine in ENGINES}


def verdict(engine: str, config: Config, tensors: Tensors, modules: Sequence[Module]) -> Verdict:
    """`modules` come from `name_parameters`. An unknown engine is given only the plainest LoRA."""
    if engine == "pytorch":
        try:
            check_method(config)
        except RefusedError as refusal:
            return Verdict("refuses", (refusal.message,))
        return Verdict("serves")
    refusals = (*_beyond_lora(engine, config, tensors, modules), *_unreadable(engine, modules))
    if refusals:
        return Verdict("refuses", refusals)
    if engine == "llama.cpp":
        return Verdict("converts", ("to GGUF",))
    misread = tuple(_misread(engine, config, tensors, modules))
    if misread:
        return Verdict("converts", misread)
    return Verdict("serves")


def is_in_tower(module: str) -> bool:
    """Whether it is in a multimodal model's encoder of images or sound, or its connector."""
    return bool(_TOWER.search(module))


def check_method(config: Config) -> None:
    """Refuse a config that would make PEFT import, fetch or rewrite something."""
    if config.get("peft_type") not in METHODS or config.get("arrow_config"):
        method = "Arrow" if config.get("arrow_config") else config.get("peft_type")
        raise RefusedError(
            f"the PyTorch engine does not serve adapters of the type {method!r}",
            "publish a LoRA, or use the release's folder yourself",
        )
    if config.get("megatron_config"):
        raise RefusedError(
            f"megatron_config would make PEFT import the module {config.get('megatron_core')!r}",
            "set megatron_config to null, and publish again",
        )
    setting = lora.rewrites_base(config)
    if setting:
        raise RefusedError(
            f"the adapter was initialised with {setting}, so it needs a rewritten base",
            "convert it to a plain LoRA, and publish again",
        )
    try:
        layers = sum(abs(end - start) for start, end in config.get("layer_replication") or ())
    except (TypeError, ValueError):
        raise RefusedError("layer_replication must list pairs of numbers", "correct it") from None
    if layers > _MOST_LAYERS:
        raise RefusedError(f"layer_replication makes more than {_MOST_LAYERS} layers", "use fewer")


def missing_partners(modules: Iterable[str]) -> list[str]:
    """The projections that SGLang needs beside these, and the adapter lacks."""
    names = dict.fromkeys(modules)
    missing: dict[str, None] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        for partner in _STACKED.get(leaf, ()):
            if f"{parent}.{partner}" not in names:
                missing[f"{parent}.{partner}"] = None
    return list(missing)


def _beyond_lora(
    engine: str, config: Config, tensors: Tensors, modules: Sequence[Module]
) -> Iterator[str]:
    """What is more than low-rank updates to a model of the engine's own."""
    if not lora.is_lora(config):
        yield f"it is {config.get('peft_type')}, not LoRA"
        return
    embeds_on_vllm = (engine, config.get("task_type")) == ("vllm", "FEATURE_EXTRACTION")
    if config.get("task_type") not in (None, "CAUSAL_LM") and not embeds_on_vllm:
        yield f"its task is {config['task_type']}, not CAUSAL_LM"
    used = lora.features(config, tensors)
    beyond = [reason for feature, reason in _BEYOND_LORA.items() if feature in used]
    yield from beyond
    has_head = any(module.name.endswith("lm_head") for module in modules)
    if "ensure_weight_tying" in used and "embedding" in used and not has_head:
        yield "it ties the head's LoRA to the embedding's, and holds no factors for the head"
    whole = [key for key in lora.other_tensors(tensors) if not key.endswith(BASE_COPY)]
    if whole and not beyond:
        yield f"it replaces whole weights, such as {whole[0].removeprefix(lora.PREFIX)}"
    elif not modules:
        yield "it holds no LoRA factors"


def _unreadable(engine: str, modules: Sequence[Module]) -> Iterator[str]:
    """Modules that this engine has no place for."""
    parameters = [module.name for module in modules if module.kind == "parameter"]
    if engine in ("vllm", "sglang"):
        parameters = [name for name in parameters if not is_fused_experts(name)]
    if parameters:
        yield f"it adapts fused parameters, such as {parameters[0]}"
    if engine not in ("sglang", "llama.cpp"):
        return
    towers = [module.name for module in modules if is_in_tower(module.name)]
    # SGLang goes by a layer's number alone, and ends if two modules claim one place.
    stacks = {_LAYER.split(module.name)[0] for module in modules if _LAYER.search(module.name)}
    if towers:
        yield f"it adapts {towers[0]}, outside the language model (unless that is untrained)"
    elif len(stacks) > 1:
        yield f"it adapts more than one stack of layers: {', '.join(sorted(stacks))}"


def _misread(
    engine: str, config: Config, tensors: Tensors, modules: Sequence[Module]
) -> Iterator[str]:
    """What a conversion must change, since the engine would get it wrong."""
    used = lora.features(config, tensors)
    # vLLM reads the patterns only in its latest releases, and older ones do not say so.
    if "rank_pattern" in used or "alpha_pattern" in used:
        yield "one rank and scale for all modules"
    has_spare_options = {"bias", "modules_to_save", "target_parameters"}.intersection(used)
    lacks_options = not {"r", "lora_alpha", "target_modules"} <= config.keys()
    has_odd_init = config.get("init_lora_weights", True) not in _HARMLESS_INITS
    if any(is_fused_experts(module.name) for module in modules):
        yield "experts in the engine's layout"
    elif has_spare_options or lacks_options or has_odd_init:
        yield "a config with only what the weights use"
    if engine == "vllm":
        return
    if "use_rslora" in used:
        yield "rsLoRA's scale as alpha"
    if not isinstance(config.get("target_modules"), list):
        yield "targets as a list"
    if "other_tensors" in used:
        yield "no copy of the base's embedding"
    if engine == "sglang" and missing_partners(module.name for module in modules):
        yield "zero factors to complete stacked projections"
