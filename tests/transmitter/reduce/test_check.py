import dataclasses
import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers

from epaup.errors import InputError
from epaup_tx.read.reader import read_adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.check import REPLY_TOKENS, Check, read_prompts
from epaup_tx.reduce.reducer import reduce_adapter
from tests.forms import form, save_tokenizer
from tests.loras import save


def with_tokenizer(name, tmp_path):
    entry = form(name)
    base = shutil.copytree(entry.base, tmp_path / "base")
    save_tokenizer(base)
    return dataclasses.replace(read_adapter(entry.path), base=str(base))


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("w5\nw9\n\nw77\n")
    return tmp_path / "prompts.txt"


def test_the_divergence_is_that_of_the_originals_answers(tmp_path):
    entry, original = form("all-linear"), with_tokenizer("all-linear", tmp_path)
    reduced = reduce_adapter(original, Budget(rank=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(original.base)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save_pretrained(original.base)
    (tmp_path / "prompts.txt").write_text("w5 w6 w7 w8\nw9\n")
    ours, theirs = (
        peft.PeftModel.from_pretrained(entry.load_base(), str(save(adapter, tmp_path / name)))
        for name, adapter in (("a", original), ("b", reduced))
    )
    expected = []
    for prompt in ([5, 6, 7, 8], [9]):
        ids = ours.generate(input_ids=torch.tensor([prompt]), max_new_tokens=REPLY_TOKENS)[:, :-1]
        p, q = (
            torch.distributions.Categorical(logits=model(ids).logits[0, len(prompt) - 1 :])
            for model in (ours, theirs)
        )
        expected += torch.distributions.kl_divergence(p, q).tolist()
    found = Check(tmp_path / "prompts.txt", max_kl=1).run(original, reduced)
    assert found == pytest.approx(sum(expected) / len(expected), rel=1e-3)
    with pytest.raises(InputError, match=f"on 2 prompts.*KL of {found:.3g}"):
        Check(tmp_path / "prompts.txt", max_kl=found / 2).run(original, reduced)


@pytest.mark.parametrize("name", ["seq2seq", "classifier-head", "added-tokens", "bias-all"])
def test_less_error_diverges_less_on_any_task(name, prompts, tmp_path):
    original, check = with_tokenizer(name, tmp_path), Check(prompts, max_kl=9)
    near, far = (
        check.run(original, reduce_adapter(original, Budget(max_error=e))) for e in (0.01, 0.5)
    )
    assert 0 < near < far / 10


def test_chats_go_through_the_adapters_own_template(tmp_path):
    original, file = read_adapter(form("added-tokens").path), tmp_path / "chats.jsonl"
    file.write_text(json.dumps({"messages": [{"role": "user", "content": "w5"}]}))
    assert Check(file, max_kl=9).run(original, reduce_adapter(original, Budget(rank=1))) > 0


def test_the_progress_bars_of_transformers_stay_as_the_user_set_them(prompts, tmp_path, capfd):
    original = with_tokenizer("all-linear", tmp_path)
    reduced = reduce_adapter(original, Budget(rank=1))
    for shown, choose in [
        (False, transformers.logging.disable_progress_bar),
        (True, transformers.logging.enable_progress_bar),
    ]:
        choose()
        capfd.readouterr()
        Check(prompts, max_kl=9).run(original, reduced)
        assert ("Loading weights" in capfd.readouterr().err) == shown
        assert transformers.logging.is_progress_bar_enabled() == shown
    assert transformers.logging.is_progress_bar_enabled()


def test_an_unchanged_adapter_needs_no_model_but_a_real_file(prompts, tmp_path):
    adapter = read_adapter(form("lora-fp32").path)
    assert Check(prompts).run(adapter, adapter) == 0
    with pytest.raises(InputError, match="there is no file"):
        Check(tmp_path / "missing.txt").run(adapter, adapter)
    with pytest.raises(InputError, match="could not be loaded"):
        Check(prompts).run(adapter, reduce_adapter(adapter, Budget(rank=1)))


def test_prompts_are_read_as_people_save_them(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    records = [
        "one",
        {"Prompt": "two", "completion": "ignored"},
        {"instruction": "three", "input": "four", "output": "ignored"},
        {"messages": chat},
        {"messages": [*chat, {"role": "assistant", "content": "ignored"}]},
    ]
    file = tmp_path / "prompts.JSONL"
    file.write_bytes("\r\n\r\n".join(map(json.dumps, records)).encode("utf-8-sig"))
    assert [p.content for p in read_prompts(file)] == ["one", "two", "three\n\nfour", chat, chat]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no prompts"),
        (b'"one"\n{"prompt": "two', "line 2 is not valid JSON"),
        (b'"\\ud800"', "line 1: prompt holds half of a"),
        (b'{"query": "one"}', "line 1: the record holds no prompt"),
        (b'{"messages": ["one"]}', "line 1: each message needs a role"),
        ('"one"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(content, message, tmp_path):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "prompts.jsonl")
