"""One rank of several `Trainer` runs under DeepSpeed. Each leaves its logits in the folder.

usage: deepspeed_ranks.py RANK DECODER ENCODER FOLDER
"""

import datetime
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

RANK, DECODER, ENCODER, FOLDER = int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4])
os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(RANK)))
os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), "2"))
os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

import deepspeed  # noqa: E402 (It reads the environment as it is imported.)
import peft  # noqa: E402
import torch  # noqa: E402
import transformers as tf  # noqa: E402

from epaup_tx import PublishCallback, Publisher  # noqa: E402
from epaup_tx.read.live.copier import Copier  # noqa: E402

TOKENS = torch.tensor([[3, 5, 7, 9, 40, 100]])


def arguments(stage):
    """transformers shards a model as it loads only if these exist by then."""
    zero = {
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 40},
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
    }
    return tf.TrainingArguments(
        FOLDER / "run",
        max_steps=3,
        per_device_train_batch_size=1,
        learning_rate=0.05,
        use_cpu=True,
        ddp_backend="gloo",
        deepspeed=zero,
        optim="adamw_torch",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )


def train(name, stage=3, is_classifier=False):
    settings = arguments(stage)
    if is_classifier:
        base = tf.AutoModelForSequenceClassification.from_pretrained(ENCODER)
        config, labels = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]), 1
    else:
        base = tf.AutoModelForCausalLM.from_pretrained(DECODER)
        config, labels = (
            peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]),
            TOKENS[0],
        )
    model = peft.get_peft_model(base, config)
    callback = PublishCallback(name, every=1)
    data = [{"input_ids": TOKENS[0], "labels": labels}] * 8
    tf.Trainer(model, settings, train_dataset=data, callbacks=[callback]).train()
    assert all(hasattr(weight, "ds_id") == (stage == 3) for weight in model.parameters())
    assert (3 in callback.published) == (RANK == 0)
    keep_logits(name, model)
    return model


@torch.no_grad()
def keep_logits(name, model):
    logits = model.eval()(input_ids=TOKENS).logits
    if RANK == 0:
        torch.save(logits, FOLDER / f"{name}.pt")


def write(weight, rows):
    with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
        weight.data[rows] *= 2


def change_between_steps(model):
    layer = model.model.model.layers[1].self_attn
    with Publisher() as publisher:
        publisher.publish(model, "rescaled")
        layer.v_proj.scale_layer(3)
        keep_logits("rescaled", model)
        publisher.publish(model, "rescaled")
    write(model.get_input_embeddings().weight, [100])  # The second rank holds it.
    keep_logits("new-tokens", model)
    with Publisher() as publisher:
        publisher.publish(model, "new-tokens")
        write(layer.o_proj.weight, slice(None))
        publisher.publish(model, "written")


def train_short_of_memory():
    """On the rank that publishes, before the first step and at it."""
    failures = [torch.OutOfMemoryError("no room")] * 2

    def copy(*given, real=Copier.copy):
        if failures:
            raise failures.pop()
        return real(*given)

    with mock.patch.object(Copier, "copy", copy):
        train("short-of-memory")
    assert bool(failures) == (RANK != 0)


def main():
    warnings.simplefilter("ignore")
    # Or else it compiles C++, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    limit = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{FOLDER}/meeting", limit, 2, RANK)
    deepspeed.init_distributed("gloo")
    train("zero2", stage=2)
    change_between_steps(train("zero3"))
    train("classifier", is_classifier=True)
    train_short_of_memory()
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
