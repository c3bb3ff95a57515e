"""Tiny seeded language models of each kind that the method must fit."""

import functools
import tempfile
from pathlib import Path

import peft
import tokenizers
import torch
import transformers as tf

from epaup_tx.method import attach
from tests.forms import BASES, LLAMA, VOCAB

KINDS = {
    **{name: BASES[name] for name in ("llama", "llama-tied", "gpt2")},
    "head-bias": ("PhiForCausalLM", LLAMA),
    "fused-qkv": ("GPTNeoXForCausalLM", LLAMA),
    "soft-capped": ("Gemma2ForCausalLM", dict(LLAMA, head_dim=8, final_logit_softcapping=2.0)),
    "experts": BASES["qwen3-moe"],
}
IDS = torch.randint(3, VOCAB, (8, 12), generator=torch.Generator().manual_seed(0))
SAMPLE = torch.randint(3, VOCAB, (8, 32), generator=torch.Generator().manual_seed(1))
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)

_FOLDER = tempfile.TemporaryDirectory()


def tokenizer():
    names = ["pad", "bos", "eos", "user", "assistant", "system", "end"]
    words = {word: i for i, word in enumerate([*names, *(f"w{i}" for i in range(7, VOCAB))])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="pad"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing("bos $A", None, [("bos", 1)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="bos", eos_token="eos", chat_template=TEMPLATE
    )


@functools.cache
def saved(kind="llama", seed=0, dtype=torch.float32):
    tf.logging.disable_progress_bar()
    class_name, options = KINDS[kind]
    model_class, folder = getattr(tf, class_name), Path(tempfile.mkdtemp(dir=_FOLDER.name))
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = model_class(model_class.config_class(**options, initializer_range=0.1))
        if (bias := model.get_output_embeddings().bias) is not None:
            bias.data.normal_()
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def base(kind="llama", seed=0, **options):
    return tf.AutoModelForCausalLM.from_pretrained(saved(kind, seed), **options)


def attached(kind="llama", form="both", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    return attach(base(kind, dtype=dtype), form, sample=SAMPLE, **settings)


def trained(kind="llama", form="both", **settings):
    return stepped(attached(kind, form, **settings))


def stepped(model, steps=3, rate=1e-2):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits.float()


def write(adapter, folder):
    folder.mkdir()
    for name, content in adapter.files.items():
        (folder / name).write_bytes(content)
    return folder


def stock_logits(folder, kind="llama"):
    return logits(peft.PeftModel.from_pretrained(base(kind), str(folder)))


def trainer(model, folder, loss=None, callbacks=(), **options):
    defaults = {
        "max_steps": 4,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
    }
    arguments = tf.TrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
    )
    # Each row ignores another number of labels, so that a mean of means would be wrong.
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) <= n, -100)}
        for n, ids in enumerate(IDS)
    ]
    return tf.Trainer(
        model, arguments, train_dataset=rows, compute_loss_func=loss, callbacks=list(callbacks)
    )
