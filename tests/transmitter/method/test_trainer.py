import os
import subprocess
import sys

import peft
import pytest
import torch
from torch.testing import assert_close

from epaup_tx.method import RCRA, Replay, attach, load
from epaup_tx.read.reader import read_adapter
from tests.forms import lora
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CLOSE = {"atol": 1e-3, "rtol": 0}


def after(model, folder, rcra=False, **options):
    tiny.trainer(model, folder, RCRA(model, 0.8) if rcra else None, **options).train()
    return tiny.logits(model)


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    unbroken = after(tiny.attached(), tmp_path / "a", **options)
    # Another draw of the guards, as another machine might make: the checkpoint's must win.
    model = attach(tiny.base(), "both", sample=tiny.SAMPLE.flip(1))
    tiny.trainer(model, tmp_path / "b", **options).train(str(tmp_path / "a" / "checkpoint-2"))
    assert torch.equal(tiny.logits(model), unbroken)
    release = tiny.write(read_adapter(tmp_path / "a" / "checkpoint-4"), tmp_path / "release")
    assert_close(tiny.stock_logits(release), unbroken, **CLOSE)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_changes_nothing(reentrant, tmp_path):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    found = after(tiny.attached(), tmp_path, gradient_checkpointing=True, **options)
    assert_close(found, after(tiny.attached(), tmp_path), **CLOSE)


@pytest.mark.parametrize("autocast", [True, False])
def test_a_bf16_model_learns_and_publishes_for_its_fp32_base(autocast, tmp_path):
    model = tiny.attached("llama-tied", dtype=torch.bfloat16)
    before, found = tiny.logits(model), after(model, tmp_path, rcra=True, bf16=autocast)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    model.save_pretrained(tmp_path / "saved")
    release = tiny.write(read_adapter(tmp_path / "saved"), tmp_path / "release")
    assert (tiny.stock_logits(release, "llama-tied") - found).norm() < 0.05 * (
        found - before
    ).norm()


@pytest.mark.parametrize("kind", ["epaup", "lora"])
def test_accumulating_rcra_equals_one_large_batch(kind, tmp_path):
    def model():
        torch.manual_seed(0)
        return tiny.attached() if kind == "epaup" else peft.get_peft_model(tiny.base(), lora())

    plain = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}
    whole = after(model(), tmp_path, True, per_device_train_batch_size=8, **plain)
    assert_close(
        after(model(), tmp_path, True, gradient_accumulation_steps=2, **plain), whole, **CLOSE
    )
    without = after(model(), tmp_path, per_device_train_batch_size=8, **plain)
    assert (without - whole).abs().max() > 0.01


def test_two_processes_train_as_one_with_twice_the_batch(tmp_path):
    script = f"""
import os, torch
from epaup_tx.method import RCRA, Replay, attach
from tests.transmitter.method import tiny
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", {(tmp_path / "meet").as_uri()!r}, rank=rank, world_size=2)
torch.manual_seed(rank)
base = tiny.tf.AutoModelForCausalLM.from_pretrained({str(tiny.saved())!r})
model = attach(base, "both", sample=tiny.SAMPLE.roll(rank, 1))
loss = Replay(model, sample=tiny.SAMPLE, task_loss=RCRA(model, 0.8))
trainer = tiny.trainer(model, {str(tmp_path)!r}, loss, ddp_backend="gloo",
    optim="sgd", learning_rate=0.1, save_strategy="steps", save_steps=4)
trainer.train()
assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
torch.distributed.destroy_process_group()
"""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    env = os.environ | shared | {"GLOO_SOCKET_IFNAME": loopback}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=env | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    plain = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 8}
    model = tiny.attached()
    loss = Replay(model, sample=tiny.SAMPLE, task_loss=RCRA(model, 0.8))
    tiny.trainer(model, tmp_path / "alone", loss, **plain).train()
    alone = tiny.logits(model)
    assert_close(tiny.logits(load(tiny.base(), tmp_path / "checkpoint-4")), alone, **CLOSE)
