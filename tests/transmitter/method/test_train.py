import dataclasses
import json
import re
import shutil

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
        done = fleet.run(*command, "--lr", 1e-2, "--steps", 20, "--overwrite", *options)
        logged = re.findall(r"training, loss [0-9.]+: ([0-9]+) of 20", done.stderr)
        assert done.returncode == 0 and {*map(int, logged)} >= {*range(2, 21, 2)}
        return load(tiny.base(), job.out)

    by_default, unguarded = trained(), trained("--guard", 0)
    base = tiny.logits(tiny.base()).log_softmax(2)
    drifts = [
        (base.exp() * (base - tiny.logits(model).log_softmax(2))).sum()
        for model in (by_default, unguarded)
    ]
    assert drifts[0] < drifts[1] / 2
    assert by_default.epaup_state().settings.guard == 0


def test_a_resumed_adapter_takes_or_refuses_each_option(job, tmp_path):
    def resume(**changes):
        run_job(dataclasses.replace(job, resume=True, steps=1, **changes))
        return load(tiny.base(), job.out).epaup_state()

    first = {"form": "both", "rank": 2, "guard": 4, "targets": ["q_proj", "o_proj"]}
    run_job(dataclasses.replace(job, settings=first, steps=1))
    # Each of these but the last is what a new adapter has by default.
    for change in ({"form": "attention"}, {"rank": 8}, {"guard": 0}, {"targets": []}, {"k": 3}):
        with pytest.raises(InputError, match=f"keeps the adapter's --{min(change)}, which is"):
            resume(settings=change)
    k = tiny.base().config.hidden_size // 4
    for same in ({}, {"rank": 2}, first | {"k": k, "targets": ["o_proj", "q_proj"]}):
        assert resume(settings=same).settings == Settings(**first)
    assert job.replay_weight(Settings(**first)) == 0
    moved = str(shutil.copytree(job.base, tmp_path / "moved"))
    resume(base=moved)
    assert tiny.peft.PeftConfig.from_pretrained(job.out).base_model_name_or_path == moved


def test_the_sequences_of_a_chat_are_held_out_together(job, tmp_path):
    base = shutil.copytree(job.base, tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        tiny.TEMPLATE + "{{ 'w7' * (not add_generation_prompt) }}"
    )
    pairs = [{"history": [["w8", "w9"]], "prompt": f"w{n}", "output": "w9"} for n in (10, 11)]
    job.data.write_text(json.dumps(pairs))
    assert run_job(dataclasses.replace(job, base=str(base), steps=1)).held_out == 2


def test_an_adapter_is_replaced_or_trained_on_only_when_asked(job):
    first = run_job(job)
    with pytest.raises(InputError, match="--overwrite"):
        run_job(job)
    (job.out / "README.md").write_text("mine")
    with pytest.raises(InputError, match="keeps the adapter's"):
        run_job(dataclasses.replace(job, resume=True, settings={"rank": 2}))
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
        ({"resume": True, "overwrite": True}, "give one of them"),
        ({"settings": {"form": "vocab", "k": 4}}, "not for the vocab form"),
        ({"device": "abacus"}, "'abacus' cannot be used"),
        ({"base": "./absent"}, "does not exist"),
        ({"settings": {"targets": ["absent"]}}, "no linear layer"),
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
