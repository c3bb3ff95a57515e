"""From a live model to real vLLM, started as a user would start it. `.ci/run` ends with this."""

import httpx
import pytest
import torch

from epaup_tx import Publisher
from tests.receiver.engines import models
from tests.receiver.engines.calls import PROMPT, TOLERANCE
from tests.receiver.engines.real import KEY, RealVllm, needs_engines

pytestmark = needs_engines


def served_logprobs(front, model):
    request = {"model": model, "prompt": PROMPT, "max_tokens": 1, "echo": True, "logprobs": 0}
    answer = front.post("/v1/completions", json=request).raise_for_status().json()
    assert answer["model"] == model
    return answer["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)]


def pefts_logprobs(model):
    return models.logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def test_two_training_steps_go_through_the_plugin_and_answer_as_peft_does(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # vLLM would compile its sampler.
    base = models.save_model(tmp_path / "tiny")
    model, tokens = models.wrap(base), torch.tensor([PROMPT])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
    with RealVllm(base, tmp_path / "log") as server, Publisher(fleet.home) as publisher:
        serve = ("serve", "--engine", f"vllm={server.url}", "--listen", "127.0.0.1:0")
        receiver = fleet.spawn("epaup-rx", *serve, env={"EPAUP_ENGINE_API_KEY": KEY})
        url = receiver.wait_for(r"answering on (http://\S+)")[1]
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as front:
            for version in (1, 2):
                before = pefts_logprobs(model)
                model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                publisher.publish(model, "policy", wait=True, timeout=300)
                served = served_logprobs(front, f"policy@{version}")
                assert served == pytest.approx(pefts_logprobs(model), abs=TOLERANCE)
                assert served != pytest.approx(before, abs=100 * TOLERANCE)
        for command in ("epaup-tx", "epaup-rx"):
            assert "by the plugin" in fleet.run(command, "status", "--json").stdout
