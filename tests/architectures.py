"""Tiny random models of many architectures, each as users save it and as they load it."""

import copy
import functools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as tf

IDS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
ENCODER = IDS | SIZES | {"num_attention_heads": 2}
TEXT = ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
NO_HEAD_DIM = ENCODER | {"num_key_value_heads": 2}
MOE = TEXT | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
LOCAL_MOE = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}
TOWER = SIZES | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
SEQ2SEQ = IDS | {
    "d_model": 32,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
WAVES = {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
TOKENS = torch.tensor([[3, 5, 7, 9, 40, 100]])


@dataclass(frozen=True)
class Architecture:
    saved_as: str
    config: dict[str, Any]
    targets: list[str] = field(default_factory=lambda: ["q_proj", "v_proj"])
    task: str | None = "CAUSAL_LM"
    loaded_as: str = ""
    """The class that a trainer loads the folder as, if it is another."""
    options: dict[str, Any] = field(default_factory=dict)
    """For `from_pretrained`."""

    def load(self, folder: Path) -> Any:
        kind = getattr(tf, self.loaded_as or self.saved_as)
        return kind.from_pretrained(folder, **self.options).eval()


def text_half(saved_as: str, config: dict[str, Any]) -> Architecture:
    return Architecture(saved_as, config, loaded_as="AutoModelForCausalLM")


def head(saved_as: str, config: dict, targets: list[str], task: str, labels: int) -> Architecture:
    name = {"SEQ": "SequenceClassification", "TOK": "TokenClassification"}.get(task[:3])
    kind = f"AutoModelFor{name or 'QuestionAnswering'}"
    return Architecture(saved_as, config, targets, task, kind, {"num_labels": labels})


QKV, BERT = ["query_key_value"], ["query", "value"]
LLAVA = {"text_config": TEXT, "vision_config": TOWER | {"model_type": "clip_vision_model"}}
QWEN3_5 = {
    "text_config": TEXT | {"layer_types": ["full_attention"] * 2},
    "vision_config": QWEN_TOWER | {"out_hidden_size": 32},
}
ARCHITECTURES = {
    # Dense
    "llama": Architecture("LlamaForCausalLM", TEXT),
    "llama-tied": Architecture("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "mistral": Architecture("MistralForCausalLM", TEXT),
    "qwen2": Architecture("Qwen2ForCausalLM", NO_HEAD_DIM),
    "qwen3": Architecture("Qwen3ForCausalLM", TEXT),
    "gemma2": Architecture("Gemma2ForCausalLM", TEXT),
    "phi3": Architecture("Phi3ForCausalLM", NO_HEAD_DIM, ["qkv_proj"]),
    "gpt2": Architecture("GPT2LMHeadModel", ENCODER, ["c_attn"]),
    "gpt-neox": Architecture("GPTNeoXForCausalLM", ENCODER, QKV),
    "bloom": Architecture("BloomForCausalLM", ENCODER, QKV),
    "falcon": Architecture("FalconForCausalLM", ENCODER, QKV),
    "opt": Architecture("OPTForCausalLM", ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    # Mixtures of experts
    "mixtral": Architecture("MixtralForCausalLM", LOCAL_MOE),
    "qwen3-moe": Architecture("Qwen3MoeForCausalLM", MOE),
    "olmoe": Architecture("OlmoeForCausalLM", NO_HEAD_DIM | {"num_experts": 8}),
    "gpt-oss": Architecture("GptOssForCausalLM", LOCAL_MOE),
    "granite-moe": Architecture("GraniteMoeForCausalLM", LOCAL_MOE),
    # Multimodal
    "llava": Architecture("LlavaForConditionalGeneration", LLAVA | {"image_token_index": 127}),
    "gemma3": Architecture(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT,
            "vision_config": TOWER,
            "mm_tokens_per_image": 4,
            "image_token_index": 127,
        },
    ),
    "qwen2.5-vl": Architecture(
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": NO_HEAD_DIM | {"rope_parameters": QWEN_ROPE},
            "vision_config": QWEN_TOWER | {"out_hidden_size": 32},
        },
    ),
    "qwen3.5": Architecture("Qwen3_5ForConditionalGeneration", QWEN3_5),
    "qwen3.5-text": text_half("Qwen3_5ForConditionalGeneration", QWEN3_5),
    "vit": Architecture("ViTForImageClassification", TOWER, task=None),
    # State-space and hybrid
    "mamba": Architecture("MambaForCausalLM", IDS | SIZES | {"state_size": 4}, ["in_proj"]),
    "falcon-mamba": Architecture("FalconMambaForCausalLM", IDS | SIZES, ["in_proj"]),
    "lfm2": Architecture(
        "Lfm2ForCausalLM", NO_HEAD_DIM | {"layer_types": ["conv", "full_attention"]}
    ),
    # Encoders, heads and encoder-decoders
    "bert-classifier": head("BertForPreTraining", ENCODER, BERT, "SEQ_CLS", 3),
    "bert-features": Architecture("BertForMaskedLM", ENCODER, BERT, None, "BertForMaskedLM"),
    "bert-embedder": Architecture(
        "BertForPreTraining", ENCODER, BERT, "FEATURE_EXTRACTION", "AutoModel"
    ),
    "roberta-classifier": head("RobertaForMaskedLM", ENCODER, BERT, "SEQ_CLS", 5),
    "distilbert-tagger": head(
        "DistilBertForMaskedLM", ENCODER | {"hidden_dim": 48}, ["q_lin"], "TOKEN_CLS", 4
    ),
    "electra-answers": head("ElectraForPreTraining", ENCODER, BERT, "QUESTION_ANS", 2),
    "llama-reward": head("LlamaForCausalLM", TEXT, ["q_proj", "v_proj"], "SEQ_CLS", 1),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        ENCODER | {"d_kv": 16, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        ["q", "v"],
        "SEQ_2_SEQ_LM",
    ),
    "bart": Architecture("BartForConditionalGeneration", SEQ2SEQ, task="SEQ_2_SEQ_LM"),
    # Speech
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 8, "begin_suppress_tokens": None},
        task=None,
    ),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", ENCODER | WAVES, task=None),
}


def inputs_for(model: Any) -> dict[str, torch.Tensor]:
    draws = torch.Generator().manual_seed(0)
    shapes = {"pixel_values": (1, 3, 16, 16), "input_features": (1, 8, 16)}
    shape = (shapes | {"input_values": (1, 200)}).get(model.main_input_name)
    inputs = {model.main_input_name: torch.randn(shape, generator=draws) if shape else TOKENS}
    if model.config.model_type in ("llava", "gemma3"):  # Four tokens stand for the image.
        inputs["input_ids"] = torch.cat([torch.full((1, 4), 127), TOKENS], 1)
        inputs["pixel_values"] = torch.randn(shapes["pixel_values"], generator=draws)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    return inputs


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="epaup-architectures-")


@functools.cache
def saved_base(name: str, original_names: bool = True) -> Path:
    """Made once for all tests. Without `original_names`, its files have the live model's."""
    architecture = ARCHITECTURES[name]
    kind = getattr(tf, architecture.saved_as)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(architecture.config)))
    with torch.no_grad():
        for weight in model.parameters():  # Norms and biases start out all alike.
            weight += 0.02 * torch.randn_like(weight)
    folder = Path(_folder().name, "original" if original_names else "new", name)
    model.save_pretrained(folder, save_original_format=original_names)
    return folder
