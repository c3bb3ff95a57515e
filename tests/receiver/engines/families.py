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
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 0,
    "initializer_range": 0.1,
}
# The CPU's kernel for latent attention takes only DeepSeek's own widths.
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "num_key_value_heads": 4, "head_dim": 64}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
CONVOLVED = {"layer_types": ["conv", "full_attention"]}
GEMMA4 = {**SLIDING, "hidden_size_per_layer_input": 32, "global_head_dim": 64}
PLAIN_FAMILIES = """
    apertus arcee cohere cohere2 cwm ernie4_5 ernie4_5_moe flex_olmo gemma gemma2 gemma3_text glm
    glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa granitemoe granitemoe_swa
    granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2 llama mellum minimax_m2
    ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe opt phi phi3 phimoe qwen2 qwen2_moe
    qwen3 qwen3_moe seed_oss smollm3 starcoder2 vaultgemma
"""
# By model type, with any variant after a dash: what its config needs beside SIZES.
FAMILIES = {
    **{name: {} for name in PLAIN_FAMILIES.split()},
    "afmoe": SLIDING,
    "axk1": LATENT,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "exaone4": SLIDING,
    "exaone_moe": SLIDING,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "gemma4_text": GEMMA4,
    "gemma4_text-moe": GEMMA4 | {"enable_moe_block": True, "attention_k_eq_v": True},
    "glm4_moe_lite": LATENT,
    "granitemoehybrid": MAMBA | LINEAR,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 16},
    "laguna": {},
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "llama4_text": {"moe_layers": [], "interleave_moe_layer_step": 0},
    "llama4_text-moe": {"num_experts_per_tok": 1},
    "longcat_flash": LATENT | {"num_layers": 1, "ffn_hidden_size": 192, "zero_expert_num": 2},
    "minicpm3": {"q_lora_rank": 64, "kv_lora_rank": 32, "num_key_value_heads": 4},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 1,
        "moe_shared_expert_intermediate_size": 160,
        "chunk_size": 16,
    },
    "olmo_hybrid": LINEAR,
    "qwen3_5_moe_text": LINEAR,
    "qwen3_5_text": LINEAR,
    "qwen3_next": LINEAR,
}

BESIDE_LAYERS = r"lm_head|embed_|wte|wpe|embeddings|(gate|router)\.weight"


def family_config(name):
    model_type = name.partition("-")[0]
    usual = tf.AutoConfig.for_model(model_type)
    fields = {*usual.to_dict(), *usual.attribute_map}
    sizes = {usual.attribute_map.get(key, key): SIZES[key] for key in SIZES if key in fields}
    return tf.AutoConfig.for_model(model_type, **sizes | FAMILIES[name])


@torch.no_grad()
def save_family(folder, name):
    """With the tiny Llama's tokenizer. No norm is left at one, and no bias or router at zero."""
    models.save_model(folder)
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(family_config(name), dtype=torch.float32)
    for weight in model.parameters():
        if weight.ndim == 1 or not weight.any():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def load_family(base):
    return tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def adaptable(model):
    """The names of every linear layer and embedding, and of routers' and experts' bare weights."""
    layers = (torch.nn.Linear, torch.nn.Embedding, tf.pytorch_utils.Conv1D)
    names = []
    for name, module in model.named_modules():
        if isinstance(module, layers):
            names.append(name)
        elif "conv" not in name:
            names += [
                key for key, weight in module.named_parameters(name, False) if weight.ndim > 1
            ]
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
