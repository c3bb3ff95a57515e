"""Where SGLang's form of a model differs from that of transformers, as of SGLang 1.0.1.

SGLang has one slot for each last name in each numbered layer, and takes no notice of the rest of a
module's name. The trials find the modules that it ignores. Here are those that it would apply
wrongly, and those whose first request would end the server.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from epaup.base.view import BaseView
from epaup.errors import RefusedError
from epaup.lora.compatibility import missing_partners
from epaup.lora.experts import is_fused_experts
from epaup_rx.engines.convert import experts
from epaup_rx.engines.convert.low_rank import Updates, halves_from_pairs


class Misread(NamedTuple):
    architectures: str
    """A pattern for how their names begin."""
    modules: str
    """A pattern for a part of their names."""
    cause: str


_ANY = "."
_Q_OR_K = r"self_attn\.[qk]_proj$"
_QKV = r"\.([qkv]|qkv)_proj$"
_IN_A_LAYER = r"layers\.\d"

# Their towers have numbered layers, and SGLang does not keep a LoRA out of them.
_OPEN_TOWERS = (
    "Mistral3For|Pixtral|LightOnOCR|Step3VL|InternVL|InternS1For|MiniCPM[VO]|Mllama|Lfm[23]Vl"
    "|LlavaFor|PaddleOCR|Qwen3Omni|Qwen3ASR|Voxtral"
)
_INTO_THE_TOWER = "it gives the layers of this model's tower the same LoRA"
_MISREAD = (
    Misread(_ANY, r"\.(gate|router)$", "it has no LoRA for a router"),
    Misread(_OPEN_TOWERS, _QKV, _INTO_THE_TOWER),
    Misread("Mistral3For|Pixtral|LightOnOCR", r"\.(gate|up|down)_proj$", _INTO_THE_TOWER),
    Misread("LongcatFlash|HrmText", _IN_A_LAYER, "two modules of this model share each slot"),
    Misread("Zaya", _IN_A_LAYER, "it numbers this model's layers differently"),
    Misread("Ernie4_5_VL", r"\.experts\.", "it numbers this model's experts differently"),
    Misread(
        "Gemma4|Qwen3Next|Step3p|MiMoV2",
        rf"{_QKV}|\.o_proj$",
        "its slots do not have the widths of this model's attention",
    ),
    Misread("NemotronH", r"\.in_proj$", "its slot holds only a part of that layer's outputs"),
    Misread("NemotronH", r"\.experts\.", "it takes only gated experts by their usual names"),
    Misread("HunYuan", r"\.qkv_proj$", "it regroups that layer's rows"),
    Misread("HYV4", r"indexer\.(wq_b|wk)$", "it reorders that layer's rows"),
    Misread("Muse", _Q_OR_K, "it may hold that layer's rows in another order"),
    Misread("Grok1", "lm_head$", "it scales that layer's weight"),
    Misread("(Vault)?Gemma", "embed_tokens$", "it scales the embedding, but not the update"),
    Misread("Muse|Inkling", "embed_tokens$", "it adds the update before the embedding's norm"),
    Misread(
        "Llama4ForCausalLM",
        _ANY,
        "it reorders q and k only in Llama4ForConditionalGeneration, and so gets this base wrong",
    ),
    Misread(
        _ANY,
        r"\.kv_b_proj$",
        "it leaves that LoRA out of a long cached prompt, and on some models out of decoding",
    ),
)

# These compute their logits with the embedding's own module, where that is their head.
_ALWAYS_TIED = "Cohere|Gemma|GPT2|GPTBigCode"
_OFTEN_TIED = "MiniCPM|ExaoneFor|BailingMo[eE]|LLaDA2"
# Those whose experts are known to be laid out as PEFT's, with the gate's rows before up's.
_PLAIN_EXPERTS = (
    "Cohere2Moe|DeepseekV[23]|Ernie4_5_Moe|Glm4Moe|GraniteMoe|Laguna|Mellum|Mixtral|Olmoe"
    "|Qwen(2|3|3_5)Moe|Qwen3Next"
)
_NUMBERED_EXPERT = re.compile(r"(.*\.experts\.\d+\.)(w[123])")


def module_name(name: str) -> str:
    """It renames such experts' weights itself, but not the targets in their config."""
    match = _NUMBERED_EXPERT.fullmatch(name)
    return match[1] + experts.NAMED[experts.NUMBERED.index(match[2])] if match else name


def lay_out(architecture: str, base: BaseView, updates: Updates) -> Updates:
    """The same updates as SGLang needs them. Raises RefusedError if there is no such form."""
    _check_modules(architecture, base, list(updates))
    _check_partners(list(updates))
    if architecture == "Llama4ForConditionalGeneration":
        updates = _with_rotary_halves(base, updates)
    return experts.split_fused(experts.complete_fused(updates), experts.NAMED)


def _check_modules(architecture: str, base: BaseView, names: list[str]) -> None:
    for architectures, modules, cause in _MISREAD:
        if re.match(architectures, architecture):
            for name in filter(re.compile(modules).search, names):
                raise _refusal(name, cause)
    for name in names:
        if name.endswith("lm_head") and _lacks_head(architecture, base):
            raise _refusal(name, "it has no module for this model's head, which is tied")
        if is_fused_experts(name) and not re.match(_PLAIN_EXPERTS, architecture):
            raise _refusal(name, f"its layout of the experts of {architecture} is not known")


def _lacks_head(architecture: str, base: BaseView) -> bool:
    """It makes a module for a tied head only at a model's top, where Qwen's has its head."""
    is_tied = base.ties_embeddings
    if re.match(_OFTEN_TIED, architecture):
        return is_tied is not False
    is_nested = "text_config" in base.config and not architecture.startswith("Qwen")
    return bool(re.match(_ALWAYS_TIED, architecture) or (is_tied and is_nested))


def _check_partners(names: list[str]) -> None:
    """Zeros have been added for every partner whose shape is known."""
    for partner in missing_partners(names):
        # An MLP may have no gate, and a trial then shows whether its up_proj is applied.
        if not partner.endswith(".gate_proj") or ".experts." in partner:
            parent, _, leaf = partner.rpartition(".")
            raise _refusal(parent, f"it needs a {leaf} there, and the base has none of known shape")


def _with_rotary_halves(base: BaseView, updates: Updates) -> Updates:
    head_width = base.text_config.get("head_dim")
    corrected = dict(updates)
    for name in filter(re.compile(_Q_OR_K).search, updates):
        if not head_width:
            raise _refusal(name, "it reorders each head's rows, and the base's config is not here")
        order = halves_from_pairs(updates[name].outputs, head_width)
        corrected[name] = replace(updates[name], output_order=order)
    return corrected


def _refusal(name: str, cause: str) -> RefusedError:
    return RefusedError(
        f"SGLang cannot apply a LoRA on {name}: {cause}",
        "serve it with vLLM or `epaup-rx serve --model BASE`, or train it without that module",
    )
