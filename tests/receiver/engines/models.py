"""A tiny Llama that every engine can run, adapters for it, and what stock PEFT makes of them."""

import hashlib
import json
import warnings
from pathlib import Path

import gguf
import numpy as np
import peft
import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file

from epaup.base.fingerprint import identify_saved
from epaup_rx.engines.protocol import StoredRelease

LETTERS = [chr(code) for code in range(33, 127)]
"""Token i is LETTERS[i]. The tokens after them have zero weights, so none is ever chosen."""

VOCAB, END = 128, "<|end|>"
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STYLES = {
    "plain": {},
    "rslora": {"use_rslora": True, "lora_alpha": 6},
    "pattern": {
        "rank_pattern": {"layers.1.self_attn.q_proj": 12, "q_proj": 4, "down_proj": 2},
        "alpha_pattern": {r"layers\.0\..*v_proj": 40, ".*v_proj": 4},
    },
}


def save_model(folder, seed=0):
    """Its heads are 32 wide, the least that vLLM's CPU attention takes."""
    config = tf.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=VOCAB - 1,
        eos_token_id=VOCAB - 1,
    )
    torch.manual_seed(seed)
    tf.logging.disable_progress_bar()
    model = tf.LlamaForCausalLM(config)
    model.get_input_embeddings().weight.data[len(LETTERS) :] = 0
    model.save_pretrained(folder)
    unused = [f"Ġ{letter}" for letter in LETTERS[: VOCAB - len(LETTERS) - 2]]
    vocabulary = {token: i for i, token in enumerate([*LETTERS, "Ġ", *unused, END])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "!")]))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=END)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def save_gguf(folder, path, quantised=False):
    """A saved Llama as llama.cpp's converter lays it out, in float32 or 8 bits."""
    config = tf.AutoConfig.from_pretrained(folder)
    bpe = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(bpe["model"]["vocab"], key=bpe["model"]["vocab"].get)
    special = {token["content"] for token in bpe["added_tokens"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in bpe["model"]["merges"]]
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        data, kind = weight.float().numpy(), None
        if "q_proj" in name or "k_proj" in name:
            data = interleave(data, config.head_dim)
        if quantised and data.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
            data = gguf.quantize(data, kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def interleave(rows, head):
    """Rows 0, h/2, 1, h/2 + 1, ... of each head of h rows."""
    order = [
        s + i + half
        for s in range(0, len(rows), head)
        for i in range(head // 2)
        for half in (0, head // 2)
    ]
    return np.ascontiguousarray(rows[order])


def wrap(base, **options):
    """Stock PEFT on a float32 copy of the base."""
    tf.logging.disable_progress_bar()
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    settings = {"r": 8, "lora_alpha": 16, "task_type": "CAUSAL_LM", "target_modules": SEVEN}
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(**settings | options)).eval()


@torch.no_grad()
def randomise(model, seed, size=0.05):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(torch.randn(weight.shape, generator=generator) * size)
    return model


def save(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


@torch.no_grad()
def logprobs(model, ids):
    """Of every next token, after each position."""
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


def updates(model):
    """Each module's change of weight, as PEFT would merge it."""
    return {
        name.removeprefix("base_model.model."): layer.get_delta_weight("default").detach().numpy()
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }


def release(folder: Path, base, version=1, name="support"):
    """A saved adapter, as the receiver hands it to an engine."""
    digest = hashlib.sha256(b"".join(p.read_bytes() for p in sorted(folder.glob("adapter_*"))))
    derived = folder.with_name(f"{folder.name}-derived")
    identity = identify_saved(str(base))
    for file, content in identity.files.items():
        (folder / file).write_bytes(content)
    return StoredRelease(name, version, digest.hexdigest(), identity.base, folder, derived)


def adapter(base, folder, seed=1, size=0.05, **options):
    """A PEFT model with random factors, and its release, whose version is the seed."""
    model = randomise(wrap(base, **options), seed, size)
    return model, release(save(model, folder / f"v{seed}"), base, seed)
