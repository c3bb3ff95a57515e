"""Tiny seeded base models, and one adapter in each form that PEFT users really save.

`make_form(name, out)` writes bases/NAME, adapters/NAME and references/NAME.safetensors (model
inputs, and the logits that PEFT gave for them) under `out`. Nothing is downloaded.
"""

import copy
import functools
import hashlib
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

VOCAB, ADDED = 128, ["<tool>", "</tool>", "<think>", "</think>"]
IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = dict(
    IDS,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)
BASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", dict(LLAMA, tie_word_embeddings=False)),
    "llama-tied": ("LlamaForCausalLM", dict(LLAMA, tie_word_embeddings=True)),
    "gpt2": ("GPT2LMHeadModel", dict(IDS, n_embd=64, n_layer=2, n_head=4, n_positions=64)),
    "t5": (
        "T5ForConditionalGeneration",
        dict(
            IDS, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4, decoder_start_token_id=0
        ),
    ),
    "distilbert": (
        "DistilBertForSequenceClassification",
        dict(IDS, dim=64, hidden_dim=96, n_layers=2, n_heads=4, max_position_embeddings=64),
    ),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        dict(LLAMA, head_dim=16, moe_intermediate_size=24, num_experts=4, num_experts_per_tok=2),
    ),
}
QV, EMBED = ["q_proj", "v_proj"], ["embed_tokens", "lm_head"]


@dataclass(frozen=True)
class Form:
    """One way of saving a fine-tune. Without a config it is a whole model."""

    description: str
    config: peft.PeftConfig | None
    base: str = "llama"
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Entry:
    """A saved form. With `peft_type` None, `path` is a whole model."""

    path: Path
    base: Path
    model_class: str
    peft_type: str | None
    vocab_size: int | None
    reference: Path

    def __getitem__(self, field: str) -> Any:
        return getattr(self, field)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return {key: value for key, value in load_file(self.reference).items() if key != "logits"}

    @property
    def logits(self) -> torch.Tensor:
        return load_file(self.reference)["logits"]

    def load_base(self, resize: bool = False) -> torch.nn.Module:
        model = getattr(tf, self.model_class).from_pretrained(self.base).eval()
        if resize and self.vocab_size:
            model.resize_token_embeddings(self.vocab_size, mean_resizing=False)
        return model

    @torch.no_grad()
    def stock_logits(self, folder: Path) -> torch.Tensor:
        """What stock PEFT answers with the adapter in `folder` on this base."""
        model = peft.PeftModel.from_pretrained(self.load_base(resize=True), str(folder))
        return model.eval()(**self.inputs).logits


def lora(targets: str | list[str] = QV, **options: Any) -> peft.LoraConfig:
    defaults = {"r": 8, "lora_alpha": 16, "task_type": "CAUSAL_LM", "target_modules": targets}
    return peft.LoraConfig(**(defaults | options))


FORMS = {
    "lora-fp32": Form("Plain LoRA on q_proj and v_proj", lora()),
    "lora-bf16": Form("Plain LoRA stored in bfloat16", lora(), dtype=torch.bfloat16),
    "lora-fp16": Form("Plain LoRA stored in float16", lora(), dtype=torch.float16),
    "all-linear": Form("LoRA on every linear layer but the head", lora("all-linear")),
    "regex-targets": Form("target_modules is one regex", lora(r".*\.1\.mlp\.(up|down)_proj")),
    "rank-alpha-pattern": Form(
        "Per-module rank and alpha; the order of the keys matters",
        lora(
            rank_pattern={"layers.1.self_attn.q_proj": 12, "q_proj": 4},
            alpha_pattern={r"layers\.0\..*v_proj": 64, ".*v_proj": 4},
        ),
    ),
    "rslora": Form("Scale is alpha/sqrt(r)", lora(use_rslora=True)),
    "dora": Form("DoRA: a magnitude vector rescales each output row", lora(use_dora=True)),
    "lora-bias": Form(
        "lora_B has a bias", lora(["c_attn"], fan_in_fan_out=True, lora_bias=True), "gpt2"
    ),
    "bias-all": Form(
        "Replaces every bias of the base", lora(["c_attn"], fan_in_fan_out=True, bias="all"), "gpt2"
    ),
    "classifier-head": Form(
        "modules_to_save holds a classifier head",
        lora(["q_lin", "v_lin"], task_type="SEQ_CLS"),
        "distilbert",
    ),
    "added-tokens": Form(
        "Grown embed_tokens and lm_head saved whole, with a tokenizer", lora(modules_to_save=EMBED)
    ),
    "embedding-lora": Form("LoRA on embed_tokens and lm_head", lora(QV + EMBED)),
    "embedding-lora-tied": Form(
        "LoRA on a tied embed_tokens and lm_head", lora(QV + EMBED), "llama-tied"
    ),
    "trainable-tokens": Form(
        "Three embedding rows are replaced", lora(trainable_token_indices=[3, 5, 7]), "llama-tied"
    ),
    "fan-in-fan-out": Form(
        "LoRA on GPT-2's transposed Conv1D weights",
        lora(["c_attn", "c_proj"], fan_in_fan_out=True),
        "gpt2",
    ),
    "layers-to-transform": Form("LoRA on layer 1 only", lora(layers_to_transform=[1])),
    "seq2seq": Form("LoRA on an encoder-decoder", lora(["q", "v"], task_type="SEQ_2_SEQ_LM"), "t5"),
    "moe-experts": Form(
        "target_parameters on fused 3-D expert weights",
        lora(target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        "qwen3-moe",
    ),
    "pissa": Form("Unconverted PiSSA: loading rewrites the base", lora(init_lora_weights="pissa")),
    "pissa-converted": Form(
        "PiSSA as a plain LoRA of twice the rank", lora(init_lora_weights="pissa")
    ),
    "pickle-bin": Form("Weights in adapter_model.bin", lora()),
    "named-subfolder": Form("Adapter named 'support', so saved in a subfolder", lora()),
    "trainer-checkpoint": Form("Trainer checkpoint with optimizer and RNG pickles", lora()),
    "hub-snapshot": Form("Hub cache snapshot: every file is a symlink into blobs/", lora()),
    "ia3": Form(
        "IA3 scaling vectors",
        peft.IA3Config(
            target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]
        ),
    ),
    "loha": Form(
        "LoHa: Hadamard product of two factor pairs",
        peft.LoHaConfig(r=4, alpha=8, target_modules=QV),
    ),
    "vera": Form(
        "VeRA: shared projections and per-layer vectors", peft.VeraConfig(r=16, target_modules=QV)
    ),
    "prompt-tuning": Form(
        "Six virtual tokens; the logits are six positions longer",
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6),
    ),
    "full-finetune": Form("Whole model: matrices move by rank 4 plus noise, norms by noise", None),
}


def save_base(name: str, folder: Path) -> None:
    class_name, options = BASES[name]
    model_class = getattr(tf, class_name)
    torch.manual_seed(0)
    model_class(model_class.config_class(**options)).save_pretrained(folder)


def save_tokenizer(folder: Path) -> None:
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0")
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.add_tokens(ADDED, special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}<think>{{ m.content }}</think>{% endfor %}"
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def imitate_training(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Move each trainable weight by a change with a decaying spectrum, rounded to `dtype`."""
    whole = not isinstance(model, peft.PeftModel)
    for weight in (p for p in model.parameters() if p.requires_grad):
        change = torch.randn_like(weight) * (0.001 if whole else 0.05)
        if weight.ndim == 2:
            u, _, vh = torch.linalg.svd(torch.randn_like(weight), full_matrices=False)
            spectrum = 0.7 ** torch.arange(len(vh))
            if whole:
                spectrum[4:] = 0
            change = change * whole + (u * spectrum * 0.5) @ vh
        weight.copy_((weight + change).to(dtype))


def save_checkpoint(model: peft.PeftModel, folder: Path, ids: torch.Tensor) -> Path:
    arguments = tf.TrainingArguments(
        str(folder), max_steps=2, save_steps=2, use_cpu=True, report_to="none", disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = tf.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train()
    return folder / "checkpoint-2"


def save_snapshot(model: peft.PeftModel, folder: Path) -> Path:
    repo, revision = folder / "models--example--adapter", hashlib.sha1(b"main").hexdigest()
    snapshot = repo / "snapshots" / revision
    model.save_pretrained(str(snapshot))
    (repo / "blobs").mkdir()
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(revision)
    for file in sorted(snapshot.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(repo / "blobs" / digest)
        file.symlink_to(Path("../../blobs", digest))
    return snapshot


def _save_form(name: str, out: Path, scratch: str) -> Entry:
    form, folder = FORMS[name], out / "adapters" / name
    class_name = BASES[form.base][0]
    shutil.rmtree(folder, ignore_errors=True)
    model = getattr(tf, class_name).from_pretrained(out / "bases" / form.base)
    torch.manual_seed(int(hashlib.sha256(name.encode()).hexdigest()[:8], 16))
    vocab_size = VOCAB + len(ADDED) if name == "added-tokens" else None
    ids = torch.randint(3, VOCAB, (2, 12))
    ids[0, :4] = torch.tensor([3, 5, 7, (vocab_size or VOCAB) - 1])
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(1)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        save_tokenizer(folder)
    adapter_name = "support" if name == "named-subfolder" else "default"
    if form.config:
        model = peft.get_peft_model(model, copy.deepcopy(form.config), adapter_name=adapter_name)
    options: dict[str, Any] = {"safe_serialization": False} if name == "pickle-bin" else {}
    if name == "pissa-converted":
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(scratch)
        model.peft_config["default"].init_lora_weights = "pissa"
        options["path_initial_model_for_weight_conversion"] = scratch
    imitate_training(model, form.dtype)
    path = folder / adapter_name if name == "named-subfolder" else folder
    if name == "trainer-checkpoint":
        path = save_checkpoint(model, folder, ids)
    with torch.no_grad():
        logits = model.eval()(**inputs).logits
    reference = out / "references" / f"{name}.safetensors"
    save_file(inputs | {"logits": logits.contiguous()}, reference)
    if name == "hub-snapshot":
        path = save_snapshot(model, folder)
    elif name != "trainer-checkpoint":
        model.to(form.dtype).save_pretrained(str(folder), **options)
    peft_type = form.config.peft_type.value if form.config else None
    return Entry(path, out / "bases" / form.base, class_name, peft_type, vocab_size, reference)


@functools.cache
def make_form(name: str, out: Path) -> Entry:
    """Write one form, and its base if `out` lacks it. A second call returns the same entry."""
    out = out.resolve()
    tf.logging.disable_progress_bar()
    (out / "references").mkdir(parents=True, exist_ok=True)
    if not (base := out / "bases" / FORMS[name].base).exists():
        save_base(FORMS[name].base, base)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        return _save_form(name, out, scratch)


@functools.cache
def _shared_folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="epaup-forms-")


def form(name: str) -> Entry:
    """A form that is made once for all tests. Copy it before changing it."""
    return make_form(name, Path(_shared_folder().name))
