"""From `publish` to a real model's answer, through a real transmitter."""

import json
import shutil

import httpx
import openai
import peft
import pytest
import torch

from epaup.errors import InputError, RefusedError
from epaup_rx import Receiver
from epaup_rx.front.app import serve_front
from epaup_tx import Publisher
from tests.fleet import eventually
from tests.forms import FORMS, make_form, save_tokenizer
from tests.receiver.in_process import WEIGHTS, edited, lies_in, mappings_of, next_step

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_form_arrives_with_stock_logits_and_tensors_in_the_files_mapping(fleet, tmp_path):
    names = [name for name, form in FORMS.items() if form.config]
    with Publisher() as publisher:
        for base in sorted({FORMS[name].base for name in names}):
            entries = {n: make_form(n, tmp_path / "forms") for n in names if FORMS[n].base == base}
            with Receiver(next(iter(entries.values())).load_base(), follow=entries) as receiver:
                for name, entry in entries.items():
                    publisher.publish(entry.path, name, wait=True)
                    with receiver.use(name) as adapter:
                        logits = adapter.model(**entry.inputs).logits
                        tensors = adapter.tensors.values()
                        mappings = mappings_of(adapter.path / WEIGHTS)
                        assert all(lies_in(tensor, mappings) for tensor in tensors), name
                        stock = entry.stock_logits(adapter.path)
                    torch.testing.assert_close(logits, stock, rtol=1e-5, atol=2e-6, msg=name)
                    torch.testing.assert_close(logits, entry.logits, rtol=0, atol=1e-4, msg=name)


def test_a_lease_keeps_its_version_through_swaps_and_a_refusal_changes_nothing(fleet, tmp_path):
    entry = make_form("all-linear", tmp_path / "forms")
    with Receiver(entry.load_base(), follow="support") as receiver, Publisher() as publisher:
        publisher.publish(entry.path, "support", wait=True)
        with receiver.use("support") as first:
            for step in range(4):
                folder = next_step(entry.path, tmp_path / str(step), step)
                publisher.publish(folder, "support", wait=True)
                with receiver.use("support") as newest:
                    logits = newest.model(**entry.inputs).logits
                torch.testing.assert_close(logits, entry.stock_logits(folder))
            torch.testing.assert_close(first.model(**entry.inputs).logits, entry.logits)

        # Finite values, which only running the model shows to be useless.
        diverged = edited(
            entry.path, tmp_path / "bad", lambda ts: {key: t * 1e30 for key, t in ts.items()}
        )
        with pytest.raises(RefusedError, match="logits are NaN"):
            publisher.publish(diverged, "support", wait=True)
        with receiver.use("support") as live:
            assert live.version == 5 and torch.equal(live.model(**entry.inputs).logits, logits)

        kept, file = first.model, first.path / WEIGHTS
        del first
        eventually(lambda: not file.exists() and not mappings_of(file))
        with pytest.raises(InputError, match="unloaded"):
            kept(**entry.inputs)


def test_a_dropped_stream_frees_its_lease(fleet, tmp_path):
    entry = make_form("added-tokens", tmp_path / "forms")
    request = {"model": "support", "prompt": [5], "max_tokens": 63, "n": 128, "stream": True}
    with Receiver(entry.base) as receiver, serve_front(receiver, "127.0.0.1:0", None) as address:
        with Publisher() as publisher:
            publisher.publish(entry.path, "support", wait=True)
        url = f"http://{address}/v1/completions"
        with httpx.stream("POST", url, json=request, trust_env=False) as response:
            lines = response.iter_lines()
            assert json.loads(next(lines).removeprefix("data:"))["model"] == "support@1"
            assert receiver._slots.counts() == (1, 1)
        eventually(lambda: receiver._slots.counts() == (1, 0), timeout=5)


def test_the_daemon_answers_the_openai_client_as_stock_peft_would(fleet, tmp_path):
    entry = make_form("all-linear", tmp_path / "forms")
    base = shutil.copytree(entry.base, tmp_path / "base")
    save_tokenizer(base)
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    arguments = ("serve", "--model", base, "--device", "cpu", "--listen", "127.0.0.1:0")
    daemon = fleet.spawn("epaup-rx", *arguments, env={"EPAUP_API_KEY": "sesame"})
    url = daemon.wait_for(r"answering on (http://\S+)")[1]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", http_client=direct)
    folders = [entry.path, next_step(entry.path, tmp_path / "next")]
    options = {"max_tokens": 1, "temperature": 0}

    def best(folder):
        stock = peft.PeftModel.from_pretrained(entry.load_base(), str(folder))
        value, token = stock(torch.tensor([[5]])).logits[0, -1].detach().log_softmax(0).max(0)
        return f"w{token}", pytest.approx(float(value), abs=1e-5)

    for version, folder in enumerate(folders, 1):
        done = fleet.tx("publish", folder, "--name", "support", "--wait")
        assert done.returncode == 0, done.stderr
        answer = client.completions.create(model="support", prompt="w5", logprobs=0, **options)
        found = answer.choices[0].logprobs
        assert answer.model == f"support@{version}"
        assert (found.tokens[0], found.token_logprobs[0]) == best(folder)

    messages = [{"role": "user", "content": "w5"}]
    (chunk,) = client.chat.completions.create(
        model="support@1", messages=messages, logprobs=True, stream=True, **options
    )
    found = chunk.choices[0].logprobs.content[0]
    assert (chunk.model, (found.token, found.logprob)) == ("support@1", best(folders[0]))
    assert [model.id for model in client.models.list()] == ["support", str(base)]
    for unknown in ("other", "support@3"):
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model=unknown, prompt="w5")
    with pytest.raises(openai.BadRequestError, match="echo"):
        client.completions.create(model="support", prompt="w5", echo=True)
    assert daemon.stop() == 0 and "Traceback" not in daemon.log and "sesame" not in daemon.log
