"""TRL's own GRPOTrainer, through the gateway, on two real vLLM samplers."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.fleet import eventually
from tests.receiver.engines import models
from tests.receiver.engines.real import INSTALLED, KEY, RealVllm, needs_engines
from tests.samplers import http_client

HERE = Path(__file__).parent
ANSWERING = r"answering on http://(\S+)"
STEPS = 6


class Sampler:
    """A machine with vLLM and a receiver, which shares nothing with the trainer but an invite."""

    def __init__(self, fleet, base, name):
        self.fleet = fleet
        self.address = "127.0.0.1:0"
        self.vllm = RealVllm(base, fleet.folder / f"{name}.log")
        self.env = {
            "EPAUP_HOME": str(fleet.folder / name),
            "EPAUP_INVITE": fleet.json("epaup-tx", "invite", "--names", "policy")["invite"],
            "EPAUP_ENGINE_API_KEY": KEY,
        }

    def start(self):
        options = ("--engine", f"vllm={self.vllm.url}", "--listen", self.address)
        self.receiver = self.fleet.spawn("epaup-rx", "serve", *options, env=self.env)
        self.vllm.start()
        self.address = self.receiver.wait_for(ANSWERING)[1]
        return self

    def kill(self):
        self.vllm.stop()
        self.receiver.kill()

    def answered(self):
        with http_client(self.address) as front:
            page = front.get("/metrics").text
        return sum(
            map(float, re.findall(r'requests_total\{name="policy",outcome="ok".* (\S+)', page))
        )


def test_the_example_imports_nothing_of_ours():
    source = (HERE.parents[1] / "examples" / "trl_grpo.py").read_text()
    assert not re.search(r"(import|from) epaup", source)


@needs_engines
@pytest.mark.timeout(1800)
def test_grpo_samples_from_its_own_weights_while_a_sampler_dies_and_returns(fleet, tmp_path):
    base = models.save_model(tmp_path / "tiny")
    with contextlib.ExitStack() as stack:
        steady, unlucky = Sampler(fleet, base, "steady"), Sampler(fleet, base, "unlucky")
        options = ["--name", "policy", "--listen", "127.0.0.1:0"]
        for sampler in (steady, unlucky):
            stack.callback(sampler.start().kill)
            options += ["--sampler", sampler.address]
        gateway = fleet.spawn("epaup-tx", "gateway", *options)
        url = "http://" + gateway.wait_for(ANSWERING)[1]
        eventually(lambda: gateway.log.count("using the sampler") >= 2, 120)

        log = tmp_path / "trainer.log"
        command = [f"{INSTALLED}/trl/bin/python", HERE / "trl_trainer.py", base, url, str(STEPS)]
        trainer = subprocess.Popen(
            [*command, tmp_path / "grpo"],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(log.open("w")),
            text=True,
        )
        stack.enter_context(trainer)
        stack.callback(trainer.kill)

        def next_report():
            line = trainer.stdout.readline()
            assert line, log.read_text()[-4000:]
            return json.loads(line)

        reports = []
        for step in range(1, STEPS + 1):
            reports.append(next_report())
            if step == 2:
                assert steady.answered() == unlucky.answered() == 2
                unlucky.kill()
            if step == 4:
                unlucky.start()
                with http_client(unlucky.address) as front:
                    eventually(lambda: front.get("/v1/models/policy@4").is_success, 120)
                eventually(lambda: "using" in last_line_about(unlucky.address, gateway.log))
            print(file=trainer.stdin, flush=True)

        assert "no weight-transfer engine" in next_report()["whole_weights"]
        assert (steady.answered(), unlucky.answered()) == (STEPS, STEPS - 4)

    print(*reports, sep="\n")
    assert [(report["samples"], report["failures"]) for report in reports] == [(64, 0)] * STEPS
    assert all(report["error"] < 1e-3 for report in reports)
    assert all(report["error_of_the_step_before"] > 1e-2 for report in reports[1:])
    assert f"step={STEPS}" in fleet.tx("history", "policy").stdout


def last_line_about(address, log):
    return [line for line in log.splitlines() if address in line][-1]
