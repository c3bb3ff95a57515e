"""Images and retrievers on real vLLM. `make test-engines` runs these."""

import contextlib

import pytest
import torch

from epaup.errors import RefusedError
from epaup_rx.engines.checks.questions import about_an_image
from epaup_rx.engines.registry import open_engine
from tests.receiver.engines import families, models
from tests.receiver.engines.calls import ask, live, relay, rewrite
from tests.receiver.engines.real import KEY, RealVllm, needs_engines

pytestmark = [needs_engines, pytest.mark.timeout(1800)]

TOLERANCE = 2e-3
# vLLM's LLaVA imports this for another tower. It needs torchvision, which the CPU build lacks.
WITHOUT_PIXTRAL = """
import sys, unittest.mock
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = unittest.mock.Mock()
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return families.save_llava(tmp_path_factory.mktemp("base") / "llava")


@pytest.fixture(scope="module")
def server(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "sitecustomize.py").write_text(WITHOUT_PIXTRAL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        with RealVllm(base, folder / "log") as server:
            yield server


@pytest.fixture
def engine(server, tmp_path):
    engine = open_engine(f"vllm={server.url}", store=tmp_path / "store", api_key=KEY)
    with contextlib.closing(engine):
        yield engine


@torch.no_grad()
def gap(engine, loaded, model):
    """To PEFT's top five log-probabilities, after an image and a question."""
    request = about_an_image().body
    status, body = ask(engine, loaded, "chat/completions", return_token_ids=True, **request)
    assert status == 200, body
    found = body["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    image = families.pixels(request["messages"][0]["content"][0]["image_url"]["url"])
    logits = model(input_ids=torch.tensor([body["prompt_token_ids"]]), pixel_values=image).logits
    expected = logits[0, -1].log_softmax(-1).topk(5).values.tolist()
    return max(abs(a["logprob"] - b) for a, b in zip(found, expected, strict=True))


def assert_equals_peft(engine, loaded, model):
    assert gap(engine, loaded, model) < TOLERANCE
    with model.disable_adapter():
        assert gap(engine, loaded, model) > 10 * TOLERANCE


def test_a_fine_tune_on_text_needs_no_flag(engine, server, base, tmp_path):
    server.run_with()
    model, release = families.llava_adapter(base, tmp_path, trains_tower=False)
    assert_equals_peft(engine, live(engine, release), model)


def test_an_adapter_of_the_language_model_alone_is_applied(engine, server, base, tmp_path):
    server.run_with()
    model, release = families.llava_adapter(base, tmp_path, targets=["down_proj", "o_proj"])
    rewrite(release, lambda key, tensor: (key.replace("language_model.", ""), tensor))
    assert_equals_peft(engine, live(engine, release), model)


def test_a_trained_tower_is_refused_without_its_flag(engine, server, base, tmp_path):
    server.run_with()
    with pytest.raises(RefusedError, match="--enable-tower-connector-lora"):
        live(engine, families.llava_adapter(base, tmp_path)[1])


def test_a_trained_tower_is_applied_with_its_flag(engine, server, base, tmp_path):
    server.run_with("--enable-tower-connector-lora")
    targets = ["q_proj", "v_proj", "fc1", "linear_1"]
    model, release = families.llava_adapter(base, tmp_path, targets=targets)
    assert_equals_peft(engine, live(engine, release), model)


def test_a_retrievers_embeddings_equal_pefts(tmp_path):
    base = models.save_model(tmp_path / "tiny")
    model, release = families.embedding_adapter(base, tmp_path)
    tokens = list(range(60, 84))
    with RealVllm(base, tmp_path / "log", "--runner", "pooling", "--convert", "embed") as server:
        engine = open_engine(f"vllm={server.url}", store=tmp_path, api_key=KEY)
        with contextlib.closing(engine):
            answer = relay(engine, live(engine, release), "/v1/embeddings", input=tokens)

    @torch.no_grad()
    def distance():
        last = model(input_ids=torch.tensor([tokens])).last_hidden_state[0, -1]
        return torch.dist(torch.tensor(answer["data"][0]["embedding"]), last / last.norm())

    assert distance() < TOLERANCE
    with model.disable_adapter():
        assert distance() > 10 * TOLERANCE
