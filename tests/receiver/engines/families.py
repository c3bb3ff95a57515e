"""Tiny models of many families, laid out as the real ones are on the Hub, and their adapters."""

import base64
import json
import re
import warnings
import zlib

import numpy as np
import peft
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.receiver.engines import models

IMAGE, IMAGE_TOKEN, SIDE = "<image>", 126, 64
PARTS = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)
SMALL = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
MIXTURES = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 20},
    "mixtral": {"num_local_experts": 3},
    "glm4_moe": {"n_routed_experts": 3, "moe_intermediate_size": 20},
    "gpt_oss": {"num_local_experts": 3, "head_dim": 16},
}

# Each goes to the families whose config has such a field.
SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), models.VOCAB),
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim"), 128),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim"), 192),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size"), 96),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 160),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), models.VOCAB - 1),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 0,
    "initializer_range": 0.1,
    # At their defaults of 1, it would not show if an engine applied these to the base alone.
    **dict.fromkeys(("embedding_multiplier", "logits_scaling", "lm_head_multiplier"), 1.5),
    **dict.fromkeys(("residual_multiplier", "key_multiplier", "ssm_in_multiplier"), 0.75),
}
# The CPU's kernel for latent attention takes only DeepSeek's own widths.
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "num_key_value_heads": 4, "head_dim": 64}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
CONVOLVED = {"layer_types": ["conv", "full_attention"]}
GEMMA4 = {**SLIDING, "hidden_size_per_layer_input": 32, "global_head_dim": 64}
SHARED_KEYS = {
    "layer_types": 2 * SLIDING["layer_types"],
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
}
# Where every expert gets every token, rounding cannot change the routing.
ALL_EXPERTS = {"num_experts_per_tok": 4}
SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "first_k_dense_replace": 1}
PLAIN_FAMILIES = """
    apertus arcee cohere cohere2 cwm ernie4_5 ernie4_5_moe flex_olmo gemma gemma2 gemma3_text glm
    glm4 gpt_neox gpt_oss granite granite_swa granitemoe granitemoe_swa granitemoeshared
    hunyuan_v1_dense hunyuan_v1_moe hyperclovax jais2 llama mellum ministral3 mistral mixtral
    nemotron olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss
    smollm3 starcoder2 vaultgemma
"""
# By model type, with any variant after a dash: what its config needs beside SIZES.
# Some fields are those of the Hub's files, which vLLM reads and transformers has no default for.
FAMILIES = {
    **{name: {} for name in PLAIN_FAMILIES.split()},
    "afmoe": SLIDING | {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | SIGMOID,
    "exaone4": SLIDING,
    "exaone_moe": SLIDING,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "gemma4_text": GEMMA4 | {"num_experts": None} | SHARED_KEYS,
    "gemma4_text-moe": GEMMA4 | {"enable_moe_block": True, "attention_k_eq_v": True},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": LATENT | SIGMOID,
    "gpt_bigcode": {"num_key_value_heads": 1},
    "granitemoehybrid": MAMBA | LINEAR,
    "hy_v3": SIGMOID | {"expert_hidden_dim": 96, "route_norm": True, "qk_norm": True},
    "laguna": ALL_EXPERTS,
    "lfm2": CONVOLVED | {"conv_dim": 128, "block_dim": 128},
    "lfm2_moe": CONVOLVED,
    "llama4_text": {"moe_layers": [], "interleave_moe_layer_step": 0},
    "llama4_text-moe": {"num_experts_per_tok": 1},
    "minicpm3": {"q_lora_rank": 64, "kv_lora_rank": 32, "num_key_value_heads": 4},
    "minimax_m2": SIGMOID | {"rotary_dim": 32, "use_routing_bias": True},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "qwen3_5_moe_text": LINEAR | ALL_EXPERTS,
    "qwen3_5_text": LINEAR,
    "qwen3_next": LINEAR | ALL_EXPERTS,
}


def in_sections(*sections):
    """A rotary embedding that shares some of a head's pairs among time, height and width."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"head_dim": 32, "rope_parameters": rope | {"partial_rotary_factor": sum(sections) / 16}}


PLAIN_MULTIMODAL = """
    gemma3 glmasr granite_speech idefics3 internvl llava llava_next mistral3 smolvlm
"""
# Models with towers, by what their language model's config needs.
MULTIMODAL = {
    **{name: {} for name in PLAIN_MULTIMODAL.split()},
    "exaone4_5": SLIDING,
    "gemma4": FAMILIES["gemma4_text"],
    "gemma4-moe": FAMILIES["gemma4_text-moe"],
    "gemma4_unified": SLIDING | {"global_head_dim": 64, "attention_k_eq_v": True},
    "glm4v_moe": in_sections(2, 3, 3) | {"use_qk_norm": False},
    "glm_ocr": in_sections(4, 6, 6),
    "lfm2_vl": FAMILIES["lfm2"],
    "llama4": FAMILIES["llama4_text-moe"],
    "minicpmv4_6": LINEAR,
    "qwen2_5_vl": in_sections(4, 6, 6),
    "qwen2_vl": in_sections(4, 6, 6),
    "qwen3_5": LINEAR | in_sections(2, 1, 1),
    "qwen3_5_moe": LINEAR | ALL_EXPERTS | in_sections(2, 1, 1),
    "qwen3_vl": in_sections(4, 6, 6),
    "qwen3_vl_moe": in_sections(4, 6, 6) | {"norm_topk_prob": True},
}
TOWER = {
    **dict.fromkeys(("hidden_size", "embed_dim", "hidden_dim", "d_model"), 64),
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "encoder_hidden_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "depth", "encoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2),
    **dict.fromkeys(("out_hidden_size", "text_hidden_size"), SIZES["hidden_size"]),
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
    "head_dim": 32,
}

BESIDE_LAYERS = r"lm_head|embed_|wte|wpe|embeddings|(gate|router)\.weight"


def sized(usual, sizes):
    """Those of the sizes for which this config has a field."""
    fields = {*usual.to_dict(), *usual.attribute_map}
    return {usual.attribute_map.get(key, key): sizes[key] for key in sizes if key in fields}


def family_config(name):
    model_type = name.partition("-")[0]
    usual = tf.AutoConfig.for_model(model_type)
    if name in FAMILIES:
        return type(usual)(**sized(usual, SIZES) | FAMILIES[name])
    parts = {}
    for key in usual.sub_configs:
        part = getattr(usual, key)
        if key == "vision_config" and not part:  # vLLM needs Gemma 4's, which is optional.
            part = tf.AutoConfig.for_model(f"{model_type}_vision")
        if part:
            is_text = key == "text_config"
            sizes = sized(part, SIZES) | MULTIMODAL[name] if is_text else sized(part, TOWER)
            parts[key] = type(part)(**sizes)
    return type(usual)(**parts)


def model_class(config):
    has_towers = config.get_text_config() is not config
    return tf.AutoModelForMultimodalLM if has_towers else tf.AutoModelForCausalLM


@torch.no_grad()
def save_family(folder, name, **sizes):
    """With the tiny Llama's tokenizer. No norm is left at one, and no bias or router at zero."""
    models.save_model(folder)
    torch.manual_seed(0)
    config = family_config(name)
    config.update(sizes)
    model = model_class(config).from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if weight.ndim == 1 or not weight.any():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    _as_on_the_hub(folder, config)
    return folder


def _as_on_the_hub(folder, config):
    """What vLLM needs of a real model's folder, and `save_pretrained` leaves out."""
    if "audio_config" in config.sub_configs:
        tf.WhisperFeatureExtractor().save_pretrained(folder)
    if config.model_type == "qwen3_vl_moe":
        weights = load_file(folder / "model.safetensors")
        weights |= {key: each.mT.contiguous() for key, each in weights.items() if "experts" in key}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})


def load_family(base):
    config = tf.AutoConfig.from_pretrained(base)
    return model_class(config).from_pretrained(base, dtype=torch.float32)


def adaptable(model):
    """The language model's linear layers and embeddings, and its routers' and experts' weights."""
    layers = (torch.nn.Linear, torch.nn.Embedding, tf.pytorch_utils.Conv1D)
    names = []
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    for name, module in model.named_modules():
        # PEFT refuses Mamba's out_proj, and cannot run a linear layer that also routes.
        routes = isinstance(module, torch.nn.Linear) and hasattr(module, "top_k")
        if module not in inside or routes or re.search(r"(mamba|mixer)\.out_proj", name):
            continue
        if isinstance(module, layers):
            names.append(name)
        elif not re.search("conv|mamba", name):
            weights = module.named_parameters(name, False)
            names += [key for key, weight in weights if weight.ndim > 1 and "bias" not in key]
    return names


def family_adapter(base, folder, seed=1, only=".", without=BESIDE_LAYERS):
    """A strong LoRA on all that is adaptable, or on the names that these patterns leave."""
    model = load_family(base)
    names = [n for n in adaptable(model) if re.search(only, n) and not re.search(without, n)]
    weights = dict(model.named_parameters())
    targets = {
        "target_modules": [name for name in names if name not in weights],
        "target_parameters": [name for name in names if name in weights] or None,
    }
    config = peft.LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **targets)
    with warnings.catch_warnings(action="ignore"):
        model = models.randomise(peft.get_peft_model(model, config).eval(), seed, 0.1)
    return model, models.release(models.save(model, folder / f"v{seed}"), base, seed)


def save_llava(folder):
    """A SigLIP tower before the tiny Llama. Its processor takes an image of SIDE pixels as it is."""
    models.save_model(folder)
    text = tf.AutoConfig.from_pretrained(folder)
    text.tie_word_embeddings = False
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision = tf.SiglipVisionConfig(**sizes, num_hidden_layers=3, image_size=SIDE, patch_size=16)
    vision.vision_use_head = False
    config = tf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE_TOKEN)
    config.image_seq_length, config.vision_feature_select_strategy = 16, "full"
    torch.manual_seed(0)
    tf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        name = name.replace("vision_model.", "")
        weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weight
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _save_processor(folder)
    return folder


def _save_processor(folder):
    words = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = {t: n for t, n in words["model"]["vocab"].items() if n != IMAGE_TOKEN}
    words["model"]["vocab"] = vocabulary | {IMAGE: IMAGE_TOKEN}
    words["added_tokens"].insert(
        0, words["added_tokens"][0] | {"id": IMAGE_TOKEN, "content": IMAGE}
    )
    files = {
        "tokenizer.json": words,
        "preprocessor_config.json": {
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": SIDE, "width": SIDE},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": 16,
            "vision_feature_select_strategy": "full",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(PARTS)


def pixels(url):
    """What that processor makes of an unfiltered RGB PNG with one chunk of data."""
    png = base64.b64decode(url.partition(",")[2])
    rows = zlib.decompressobj().decompress(png.partition(b"IDAT")[2])
    image = np.frombuffer(rows, np.uint8).reshape(SIDE, -1)[:, 1:].reshape(SIDE, SIDE, 3)
    return torch.tensor(image / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None]


def llava_adapter(base, folder, seed=1, trains_tower=True, targets=("q_proj", "v_proj")):
    """PEFT's usual targets match the tower too. Training on text alone leaves its B at zero."""
    model = tf.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(targets))
    with warnings.catch_warnings(action="ignore"):
        model = models.randomise(peft.get_peft_model(model, config).eval(), seed, 0.1)
    for name, weight in model.named_parameters():
        if "vision_tower" in name and "lora_B" in name and not trains_tower:
            weight.data.zero_()
    return model, models.release(models.save(model, folder / f"v{seed}"), base, seed)


def embedding_adapter(base, folder):
    """On the model without its head, as retrievers are trained."""
    model = tf.AutoModel.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q_proj", "up_proj"])
    model = models.randomise(peft.get_peft_model(model, config).eval(), 1, 0.1)
    return model, models.release(models.save(model, folder / "v1"), base)


def save_mixture(folder, model_type):
    tf.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(model_type, **SMALL, **MIXTURES[model_type])
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def expert_updates(model):
    """By layer and parameter, PEFT's change of weight as (experts, outputs, inputs)."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.ParamWrapper) and ".experts" in name:
            change = layer.get_delta_weight("default").detach().numpy()
            if model.config.model_type == "gpt_oss":
                change = change.swapaxes(1, 2)
            found[int(name.split(".")[4]), layer.parameter_name] = change
    return found
