import dataclasses
import json

import pytest
import torch

from epaup.errors import InputError
from epaup_tx import Publisher
from epaup_tx.method import load
from epaup_tx.method.training.job import Job
from epaup_tx.method.training.run import run_job
from epaup_tx.read.e_paup.settings import Settings
from tests.transmitter.method import tiny


@pytest.fixture
def job(tmp_path):
    rows = [json.dumps({"prompt": f"w{i}", "completion": "w100 w101"}) for i in range(7, 47)]
    (tmp_path / "data.jsonl").write_text("\n".join(rows))
    return Job(str(tiny.saved()), tmp_path / "data.jsonl", tmp_path / "out", steps=20, rate=1e-2)


def test_the_command_trains_and_publishes_an_adapter_that_gives_the_answer(fleet, job):
    report = fleet.json(
        *("epaup-tx", "train", "--base", job.base, "--data", job.data, "--out", job.out),
        *("--form", "both", "--lr", 1e-2, "--rcra", 0.2, "--publish", "--name", "answers"),
    )
    assert (report["examples"], report["held_out"], report["steps"]) == (40, 4, 50)
    assert report["loss_after"] < report["loss_before"] / 4
    assert (report["published"]["name"], report["published"]["version"]) == ("answers", 1)
    with Publisher() as publisher:
        stock = tiny.peft.PeftModel.from_pretrained(tiny.base(), publisher.fetch("answers"))
    answer = stock.generate(input_ids=torch.tensor([[1, 20]]), max_new_tokens=5)
    assert answer.tolist() == [[1, 20, 100, 101, 2]]


def test_the_command_replays_unless_it_is_given_a_guard(fleet, job):
    def trained(*options):
        command = "epaup-tx", "train", "--base", job.base, "--data", job.data, "--out", job.out
        fleet.json(*command, "--lr", 1e-2, "--steps", 20, "--overwrite", *options)
        return load(tiny.base(), job.out)

    by_default, unguarded = trained(), trained("--guard", 0)
    base = tiny.logits(tiny.base()).log_softmax(2)
    drifts = [
        (base.exp() * (base - tiny.logits(model).log_softmax(2))).sum()
        for model in (by_default, unguarded)
    ]
    assert drifts[0] < drifts[1] / 2
    assert by_default.epaup_state().settings.guard == 0


def test_an_adapter_with_a_guard_is_resumed_with_it(job):
    run_job(dataclasses.replace(job, settings=Settings(rank=2, guard=4), steps=1))
    for settings in (job.settings, Settings(rank=2, guard=0)):
        run_job(dataclasses.replace(job, resume=True, settings=settings, steps=1))
    assert load(tiny.base(), job.out).epaup_state().settings == Settings(rank=2, guard=4)


def test_an_adapter_is_replaced_or_trained_on_only_when_asked(job):
    first = run_job(job)
    with pytest.raises(InputError, match="--overwrite"):
        run_job(job)
    (job.out / "README.md").write_text("mine")
    with pytest.raises(InputError, match="keeps the adapter's"):
        run_job(dataclasses.replace(job, resume=True, settings=Settings(rank=2)))
    second = run_job(dataclasses.replace(job, resume=True))
    assert second.loss_before == first.loss_after > second.loss_after
    assert run_job(dataclasses.replace(job, overwrite=True)) == first
    assert (job.out / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rate": float("nan")}, "--lr cannot be nan"),
        ({"replay": -1}, "--replay cannot be -1"),
        ({"steps": 0}, "--steps cannot be 0"),
        ({"epochs": 2}, "give one of them"),
        ({"resume": True}, "holds no E-PAUP adapter"),
        ({"device": "abacus"}, "'abacus' cannot be used"),
        ({"base": "./absent"}, "does not exist"),
        ({"settings": Settings(targets=["absent"])}, "no linear layer"),
    ],
)
def test_a_bad_job_is_refused_and_leaves_nothing(job, change, message):
    with pytest.raises(InputError, match=message):
        run_job(dataclasses.replace(job, **change))
    assert {path.name for path in job.out.parent.iterdir()} <= {"data.jsonl", "home"}


def test_a_base_without_a_tokenizer_is_refused(job, tmp_path):
    tiny.base("gpt2").save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="okenizer"):
        run_job(dataclasses.replace(job, base=str(tmp_path / "base")))
