"""Tiny multimodal models and mixtures of experts, laid out as the real ones are on the Hub."""

import base64
import json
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
    "gpt_oss": {"num_local_experts": 3, "head_dim": 16},
}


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
