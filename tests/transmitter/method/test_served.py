import pytest
import torch
import transformers as tf
from torch.testing import assert_close

from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.method import attach
from tests.fleet import eventually
from tests.forms import LLAMA
from tests.receiver.engines import models
from tests.receiver.engines.real import RealVllm, needs_engines
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
load = tf.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    config = tf.LlamaConfig(**LLAMA | {"vocab_size": 8192}, tie_word_embeddings=True)
    tf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.usefixtures("apart")
def test_a_receiver_with_the_base_fetches_coefficients_and_one_without_it_everything(fleet, base):
    model = tiny.stepped(attach(load(base, dtype=torch.float32), "vocab", guard=0))
    with (
        Receiver(load(base, dtype=torch.float32)) as wide,
        Receiver(load(base, dtype=torch.bfloat16)) as narrow,
        Receiver() as bare,
        Publisher() as publisher,
    ):
        receivers = (wide, narrow, bare)
        eventually(lambda: all(receiver.ready for receiver in receivers))
        published = publisher.publish(model, "words", wait=True)
        for receiver in receivers:
            with receiver.use("words") as adapter:
                assert adapter.digest == published.digest
        with wide.use("words") as adapter:
            assert_close(tiny.logits(adapter.model), tiny.logits(model), atol=1e-4, rtol=0)
    fetched = {report.id: report.fetched_bytes for report in published.receivers}
    assert fetched[wide.id] == fetched[narrow.id] < fetched[bare.id] / 25


@needs_engines
@pytest.mark.timeout(1800)
def test_vllm_answers_as_the_trained_model_on_a_tied_head(tmp_path):
    base = models.save_model(tmp_path / "base")
    model = tiny.stepped(attach(load(base), "both"))
    with Publisher() as publisher, RealVllm(base, tmp_path / "log") as server:
        publisher.publish(model, "both")
        release = {"lora_name": "both", "lora_path": str(publisher.fetch("both"))}
        server.client.post("/v1/load_lora_adapter", json=release).raise_for_status()
        request = {"model": "both", "prompt": tiny.IDS[0].tolist(), "max_tokens": 1, "logprobs": 5}
        reply = server.client.post("/v1/completions", json=request | {"temperature": 0}).json()
    found = sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values(), reverse=True)
    expected = tiny.logits(model)[0, -1].log_softmax(0).topk(5).values
    assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)
