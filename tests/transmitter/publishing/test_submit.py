"""`Publisher.submit`: its order, what gives way, and what a step leaves behind."""

import functools
import gc
import shutil
import subprocess
import sys
import threading
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file

from epaup.errors import InputError, RefusedError, WaitError
from epaup.lora import WEIGHTS
from epaup_rx import Receiver
from epaup_tx import Budget, Publisher
from epaup_tx.publishing.submissions import Submissions
from epaup_tx.read.live.copier import Copier
from tests.forms import form, imitate_training, lora
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Gate:
    """A progress callback that holds up a publish once it has begun."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, *progress):
        self.entered.set()
        assert self.opened.wait(60)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return peft.get_peft_model(tiny.base(), lora("all-linear", init_lora_weights=False))


def step(model, dtype=torch.float32):
    """Move the weights a little, and give a copy of them."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=1e-5)
    tensors = peft.get_peft_model_state_dict(model)
    return {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}


def assert_holds(publisher, version, expected):
    found = load_file(publisher.fetch(version) / WEIGHTS)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_each_step_is_the_models_at_the_call_and_travels_as_a_delta(model, dtype):
    steps = []
    with Publisher() as publisher:
        for number in range(1, 5):
            steps.append(step(model, getattr(torch, dtype or "float32")))
            pending = publisher.submit(model, "policy", budget=Budget(dtype=dtype))
            step(model)
            published = pending.result()
            assert published.version == number
            assert ("delta" in published.recipes) == (number > 1)
            assert 0.001 < published.error < 0.004 if dtype else published.error == 0
        for number, expected in enumerate(steps, 1):
            assert_holds(publisher, f"policy@{number}", expected)


def test_one_that_has_not_begun_gives_way_and_close_finishes_the_last(model):
    gate = Gate()
    with Publisher() as publisher:
        first = step(model)
        begun = publisher.submit(model, "policy", progress=gate)
        assert gate.entered.wait(60)
        waiting = []
        for _ in range(3):
            last = step(model)
            waiting.append(publisher.submit(model, "policy"))
        assert publisher.submit(model, "other").result(60).version == 1
        gate.opened.set()
    assert begun.result(0).version == 1
    assert [future.result(0).version for future in waiting] == [2, 2, 2]
    with Publisher() as publisher:
        assert_holds(publisher, "policy@1", first)
        assert_holds(publisher, "policy", last)


def test_a_publish_or_a_rollback_comes_after_what_was_submitted(model):
    gate = Gate()
    with Publisher() as publisher:
        publisher.submit(model, "policy", progress=gate)
        assert gate.entered.wait(60)
        step(model)
        publisher.submit(model, "policy")
        newest = step(model)
        with pytest.raises(WaitError, match="still being published"):
            publisher.retire("policy", timeout=0.01)
        threading.Timer(0.2, gate.opened.set).start()
        assert publisher.publish(model, "policy").version == 3
        step(model)
        publisher.submit(model, "policy")
        publisher.rollback("policy", to=3)
    with Publisher() as publisher:
        assert_holds(publisher, "policy", newest)


def test_a_failure_reaches_its_future_and_the_log_and_the_next_step_goes_on(model, caplog):
    weight = model.model.model.layers[0].mlp.up_proj.lora_A["default"].weight.data
    with Publisher() as publisher:
        with pytest.raises(TypeError, match="budgett"):
            publisher.submit(model, "policy", budgett=None)
        publisher.submit(model, "policy", budget=Budget(dtype="bfloat16")).result()
        weight[0, 0] = torch.nan
        with pytest.raises(InputError, match=r"0\.mlp\.up_proj\.lora_A.* NaN"):
            publisher.submit(model, "policy", budget=Budget(dtype="bfloat16")).result()
        assert "a submission to policy failed" in caplog.text
        weight[0, 0] = 0
        assert publisher.submit(model, "policy").result().version == 2


def test_a_folder_may_be_saved_over_once_it_is_submitted(model, tmp_path):
    folder, gate = shutil.copytree(form("lora-fp32").path, tmp_path / "saved"), Gate()
    with Publisher() as publisher:
        publisher.submit(model, "policy", progress=gate)
        assert gate.entered.wait(60)
        pending = publisher.submit(folder, "policy")
        shutil.rmtree(folder)
        gate.opened.set()
        assert pending.result().version == 2
        assert_holds(publisher, "policy", load_file(form("lora-fp32").path / WEIGHTS))


def test_a_delta_is_from_the_head_though_another_publisher_moved_it(model):
    with Publisher() as publisher, Publisher() as other:
        publisher.submit(model, "policy").result()
        step(model)
        other.publish(model, "policy")
        expected = step(model)
        assert "delta" in publisher.submit(model, "policy").result().recipes
        assert_holds(publisher, "policy@3", expected)


def test_the_last_step_is_kept_on_disk_for_the_next_publisher(model):
    with Publisher() as publisher:
        for _ in range(3):
            expected = step(model)
            publisher.submit(model, "policy")
    [kept] = publisher.home.glob(f"published/*/adapters/policy/*/{WEIGHTS}")
    torch.testing.assert_close(load_file(kept), expected, rtol=0, atol=0)


def test_labels_and_a_copy_go_through_submit(model):
    with Publisher() as publisher:
        first = publisher.submit(model, "staging", labels={"step": 7}, reason="a test").result()
        assert publisher.submit("staging@1", "prod").result().digest == first.digest
        assert [version.labels for version in publisher.versions("prod")] == [{"step": "7"}]


def test_steps_take_turns_in_two_buffers_with_no_help_from_the_collector(model, monkeypatch):
    made = []
    make = Copier._new_buffer
    monkeypatch.setattr(Copier, "_new_buffer", lambda copier: made.append(1) or make(copier))
    gc.disable()
    try:
        with Publisher() as publisher:
            for _ in range(6):
                step(model)
                publisher.publish(model, "policy")
    finally:
        gc.enable()
    assert len(made) == 2


def test_a_script_that_never_closes_still_sends_its_last_step():
    script = "import sys, epaup_tx; epaup_tx.Publisher().submit(sys.argv[1], 'policy')"
    subprocess.run([sys.executable, "-c", script, form("lora-fp32").path], check=True)
    with Publisher() as publisher:
        assert_holds(publisher, "policy", load_file(form("lora-fp32").path / WEIGHTS))


@pytest.mark.parametrize(
    "ending", ["with publisher: raise KeyboardInterrupt", "raise KeyboardInterrupt"]
)
def test_ctrl_c_gives_up_a_step_that_is_stuck_and_says_so(ending):
    script = f"""
import sys, threading, epaup_tx
from epaup_tx.publishing import submissions
submissions._PATIENCE_SECONDS = 0.1
def stick(*progress):
    if threading.current_thread() is not threading.main_thread():
        threading.Event().wait()
publisher = epaup_tx.Publisher()
publisher.submit(sys.argv[1], "policy", progress=stick)
{ending}
"""
    command = [sys.executable, "-c", script, form("lora-fp32").path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and done.stderr.count("policy may not be published") == 1


@pytest.mark.parametrize("kind", [InputError, RuntimeError])
def test_a_failed_future_does_not_keep_its_snapshot(kind):
    def job(snapshot):
        try:
            raise OSError
        except OSError as error:
            raise kind("it failed") from error

    submissions, snapshot = Submissions(lambda name: None), torch.zeros(1)
    kept = weakref.ref(snapshot)
    future = submissions.add("policy", functools.partial(job, snapshot))
    del snapshot
    submissions.close()
    assert isinstance(future.exception(), kind) and kept() is None
    assert kind is InputError or "in job" in future.exception().__notes__[0]


def test_a_lora_on_a_merged_model_runs_there_and_not_on_the_original(fleet):
    first = peft.get_peft_model(tiny.base(), lora(["up_proj"]))
    imitate_training(first, torch.float32)
    merged = first.merge_and_unload()
    merged.save_pretrained(fleet.folder / "merged")
    second = peft.get_peft_model(merged, lora())
    imitate_training(second, torch.float32)
    with Publisher() as publisher:
        publisher.submit(second, "policy")
    original = Receiver(model=tiny.base(), store=fleet.folder / "a")
    with original, pytest.raises(RefusedError, match="up_proj"):
        original.wait("policy", timeout=30)
    with Receiver(model=str(fleet.folder / "merged"), store=fleet.folder / "b") as receiver:
        receiver.wait("policy", timeout=30)
        with receiver.use("policy") as lease:
            torch.testing.assert_close(tiny.logits(lease.model), tiny.logits(second))
