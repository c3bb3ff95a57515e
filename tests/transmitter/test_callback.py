import subprocess
import threading

import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

from epaup.errors import EpaupError, InputError, UnavailableError
from epaup_tx import PublishCallback, Publisher
from epaup_tx.read.live.copier import Copier
from tests.fleet import BIN, eventually
from tests.forms import FORMS
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Linked(Publisher):
    """A real publisher that first passes through `link`, which may hold it up or fail."""

    def __init__(self, link):
        super().__init__()
        self.link = link

    def _send(self, *arguments, **options):
        self.link()
        return super()._send(*arguments, **options)


class AtEachStep(tf.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step)


def released_logits(name):
    with Publisher() as publisher:
        return tiny.stock_logits(publisher.fetch(name))


@pytest.mark.parametrize("kind", ["epaup", "lora-fp32", "ia3"])
def test_a_slow_link_stalls_nothing_skips_to_the_newest_and_gets_the_last(kind, tmp_path):
    model = (
        tiny.attached() if kind == "epaup" else peft.get_peft_model(tiny.base(), FORMS[kind].config)
    )
    entered, opened, seen = threading.Event(), threading.Event(), {}

    def link():
        entered.set()
        assert opened.wait(60)

    def watch(step):
        seen[step] = tiny.logits(model)
        if step == 2:
            assert entered.wait(60)
        if step == 8:
            opened.set()
            eventually(lambda: 8 in callback.published)

    with Linked(link) as publisher:
        callback = PublishCallback("live", every=2, publisher=publisher)
        tiny.trainer(model, tmp_path, callbacks=[callback, AtEachStep(watch)], max_steps=9).train()
    assert {step: done.version for step, done in callback.published.items()} == {2: 1, 8: 2, 9: 3}
    with Publisher() as publisher:
        assert [version.labels["step"] for version in publisher.versions("live")] == list("982")
    for step, done in callback.published.items():
        assert_close(released_logits(f"live@{done.version}"), seen[step], atol=2e-4, rtol=0)


def test_a_step_is_signed_so_that_model_signings_command_verifies_it(tmp_path):
    callback = PublishCallback("live", every=1)
    tiny.trainer(tiny.attached(), tmp_path, callbacks=[callback], max_steps=2).train()
    with Publisher() as publisher:
        folder, key = publisher.fetch("live@1"), publisher.home / "keys/publisher.pub"
    options = ["--signature", folder / "model.sig", "--public_key", key]
    subprocess.run([BIN / "model_signing", "verify", "key", folder, *options], check=True)


TOKENIZER_CHANGES = {
    "template": lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages[0].content }}"),
    "end token": lambda tokenizer: setattr(tokenizer, "eos_token", "end"),
    "new token": lambda tokenizer: tokenizer.add_tokens(["<tool>"]),
}


@pytest.mark.parametrize("change", TOKENIZER_CHANGES)
def test_every_step_has_the_trainers_tokenizer_if_it_is_not_the_bases(tmp_path, change):
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny.saved())
    TOKENIZER_CHANGES[change](tokenizer)
    callback = PublishCallback("live", every=2)
    trainer = tiny.trainer(tiny.attached(), tmp_path, callbacks=[callback], max_steps=3)
    trainer.processing_class = trainer.callback_handler.processing_class = tokenizer
    trainer.train()
    with Publisher() as publisher:
        for version in ("live@1", "live@2"):
            shipped = tf.AutoTokenizer.from_pretrained(publisher.fetch(version))
            assert shipped.get_vocab() == tokenizer.get_vocab()
            assert shipped.chat_template == tokenizer.chat_template
            assert shipped.eos_token == tokenizer.eos_token


def test_the_bases_tokenizer_stays_behind_until_it_is_changed():
    model, tokenizer = tiny.attached(), tf.AutoTokenizer.from_pretrained(tiny.saved())
    tokenizer.pad_token = tokenizer.eos_token
    with Publisher() as publisher:
        publisher.publish(model, "live", tokenizer=tokenizer)
        assert not list(publisher.fetch("live").glob("token*"))
        TOKENIZER_CHANGES["template"](tokenizer)
        publisher.submit(model, "live", tokenizer=tokenizer).result()
        shipped = tf.AutoTokenizer.from_pretrained(publisher.fetch("live"))
        assert shipped.chat_template == tokenizer.chat_template
        with pytest.raises(InputError, match="not a tokenizer"):
            publisher.publish(model, "live", tokenizer="gpt2")


def test_failures_do_not_stop_training_and_the_last_is_tried_again(tmp_path):
    failures = {True: 1, False: 99}

    def link():
        last = threading.current_thread() is threading.main_thread()
        failures[last] -= 1
        if failures[last] >= 0:
            raise UnavailableError("the link is down")

    model = tiny.attached()
    with Linked(link) as publisher:
        callback = PublishCallback("live", every=1, publisher=publisher)
        tiny.trainer(model, tmp_path, callbacks=[callback]).train()
    assert list(callback.published) == [4]
    assert_close(released_logits("live"), tiny.logits(model), atol=2e-4, rtol=0)


def test_a_last_step_that_cannot_be_published_is_saved(tmp_path):
    def link():
        raise UnavailableError("the link is down")

    model = tiny.attached()
    with Linked(link) as publisher, pytest.raises(UnavailableError, match="unpublished-4"):
        callback = PublishCallback("live", publisher=publisher, patience=0)
        tiny.trainer(model, tmp_path, callbacks=[callback]).train()
    assert_close(
        tiny.stock_logits(tmp_path / "unpublished-4"), tiny.logits(model), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("lasts", [False, True], ids=["for a while", "to the end"])
def test_a_lack_of_memory_neither_stops_training_nor_loses_it(lasts, tmp_path, monkeypatch, caplog):
    def copy(*given, real=Copier.copy):
        if lasts or trainer.state.global_step < 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*given)

    monkeypatch.setattr(Copier, "copy", copy)
    model = peft.get_peft_model(tiny.base(), FORMS["lora-fp32"].config)
    trainer = tiny.trainer(model, tmp_path, callbacks=[PublishCallback("live", every=1)])
    if lasts:
        with pytest.raises(EpaupError, match=r"out of memory\n.*saved in .*unpublished-4"):
            trainer.train()
        found = tiny.stock_logits(tmp_path / "unpublished-4")
    else:
        trainer.train()
        found = released_logits("live")
    assert trainer.state.global_step == 4
    assert "step 2 was not published: OutOfMemoryError" in caplog.text
    assert_close(found, tiny.logits(model))


def test_mistakes_are_refused_before_the_first_step(tmp_path):
    with pytest.raises(InputError, match="not a name"):
        PublishCallback("Not A Name")
    with pytest.raises(TypeError, match="budgett"):
        PublishCallback("live", budgett=None)
    trainer = tiny.trainer(tiny.base(), tmp_path, callbacks=[PublishCallback("live")])
    with pytest.raises(InputError, match="not an adapter"):
        trainer.train()
    assert trainer.state.global_step == 0
