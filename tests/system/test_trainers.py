"""TRL's two trainers, and prime-rl's and SkyRL's own clients, at one gateway before two real vLLMs.

Each runs in its own environment, by a script in trainers/. Stock PEFT says what each rollout's
log-probabilities should be.
"""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from tests.fleet import Fleet, eventually
from tests.receiver.engines import models
from tests.receiver.engines.real import INSTALLED, KEY, RealVllm, needs_engines
from tests.samplers import http_client

HERE = Path(__file__).parent
PRIME_RL = os.environ.get("EPAUP_TEST_PRIME_RL")
ANSWERING = r"answering on http://(\S+)"
STEPS = 6
GROUP = 24
RIGHT, WRONG = 1e-3, 1e-2
"""A rollout's error is under the first by the weights that made it, and over the second by others."""

pytestmark = pytest.mark.timeout(1800)


class Sampler:
    """A machine with vLLM and a receiver, which shares nothing with the trainer but an invite."""

    def __init__(self, fleet, base, name):
        self.fleet = fleet
        self.address = "127.0.0.1:0"
        flags = ("--max-loras", "6", "--logprobs-mode", "processed_logprobs", "--enable-scale-out")
        self.vllm = RealVllm(base, fleet.folder / f"{name}.log", *flags)
        self.env = {
            "EPAUP_HOME": str(fleet.folder / name),
            "EPAUP_INVITE": fleet.json("epaup-tx", "invite", "--names", "run-*")["invite"],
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

    def answered(self, name):
        with http_client(self.address) as front:
            page = front.get("/metrics").text
        counts = re.findall(rf'requests_total\{{name="{name}",outcome="ok".* (\S+)', page)
        return sum(map(float, counts))


class Site:
    """A transmitter, two samplers and a gateway, as docs/rl.md sets them up for many runs."""

    def __init__(self, folder, stack):
        self.base = models.save_model(folder / "tiny")
        self.fleet = stack.enter_context(Fleet(folder))
        self.samplers = [Sampler(self.fleet, self.base, name) for name in ("steady", "unlucky")]
        for sampler in self.samplers:
            stack.callback(sampler.start().kill)
        self.address = "127.0.0.1:0"
        self.start_gateway()

    def start_gateway(self):
        options = [
            "--name",
            "run-*",
            "--listen",
            self.address,
            "--logprobs-mode",
            "processed_logprobs",
        ]
        options += [f"--sampler={sampler.address}" for sampler in self.samplers]
        self.gateway = self.fleet.spawn("epaup-tx", "gateway", *options)
        self.address = self.gateway.wait_for(ANSWERING)[1]
        eventually(lambda: self.gateway.log.count("using the sampler") >= 2, 120)

    @contextlib.contextmanager
    def trainer(self, environment, script, name, *arguments, path=()):
        """Gives a function that sends it a line, if any, and returns its next report."""
        log = self.fleet.folder / f"{name}.log"
        command = [f"{INSTALLED}/{environment}/bin/python", HERE / "trainers" / script, self.base]
        command += [f"http://{self.address}/runs/{name}", *map(str, arguments)]
        env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "NO_PROXY": "127.0.0.1",
            "WANDB_MODE": "disabled",
        }
        env["PYTHONPATH"] = os.pathsep.join(path)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            log.open("w") as errors,
            subprocess.Popen(command, env=env, stderr=errors, **pipes) as process,
        ):

            def next_report(line=None):
                if line is not None:
                    print(line, file=process.stdin, flush=True)
                report = next((said for said in process.stdout if said.startswith("report:")), "")
                assert report, log.read_text()[-4000:]
                return json.loads(report.removeprefix("report:"))

            try:
                yield next_report
                process.communicate(timeout=120)
                assert process.returncode == 0, log.read_text()[-4000:]
            finally:
                process.kill()

    def versions(self, name):
        return self.fleet.json("epaup-tx", "versions", name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("trainers"), stack)


def error(model, rollout):
    prompt, completion = rollout["prompt"], rollout["completion"]
    expected = models.logprobs(model, prompt + completion)[len(prompt) - 1 : -1]
    given = torch.tensor(rollout["logprobs"])
    return float((expected[range(len(completion)), completion] - given).abs().max())


def save_as_prime_rl(model, folder):
    """Its keys lack PEFT's prefix, and its config has few fields."""
    tensors = peft.get_peft_model_state_dict(model)
    tensors = {key.removeprefix("base_model.model."): value for key, value in tensors.items()}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16}
    config |= {"base_model_name_or_path": model.config.name_or_path, "bias": "none"}
    config |= {"lora_dropout": 0.0, "target_modules": models.SEVEN, "modules_to_save": None}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "STABLE").touch()
    return folder


def check_steps(site, name, next_report, save):
    """Three steps under one name, and a last group of rollouts after the gateway has been killed."""
    model = models.wrap(site.base)
    for step in (1, 2, 3, None):
        if step:
            report = next_report(save(models.randomise(model, step), step))
        else:
            site.gateway.kill()
            site.start_gateway()
            report = next_report("")
        rollouts = report["rollouts"]
        assert len(rollouts) == GROUP and max(error(model, each) for each in rollouts) < RIGHT
        whole = [tuple(each["completion"]) for each in rollouts if len(each["completion"]) == 8]
        assert len(set(whole)) == len(whole) > GROUP / 2
    models.randomise(model, 2)
    assert max(error(model, each) for each in rollouts) > WRONG
    assert all(sampler.answered(name) for sampler in site.samplers)
    return report


def test_the_example_imports_nothing_of_ours():
    source = (HERE.parents[1] / "examples" / "trl_grpo.py").read_text()
    assert not re.search(r"(import|from) epaup", source)


@needs_engines
def test_trls_async_grpo_trains_on_rollouts_of_its_own_recent_weights(site, tmp_path):
    steps = 12
    with site.trainer("trl", "trl_async_grpo.py", "run-async", steps, tmp_path) as next_report:
        report = next_report()

    base = tf.AutoModelForCausalLM.from_pretrained(site.base)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "kept" / "trl-policy-v1", "1")
    for version in range(2, steps + 2):
        model.load_adapter(tmp_path / "kept" / f"trl-policy-v{version}", str(version))

    def error_by(version, rollout):
        model.set_adapter(str(version))
        return error(model, rollout)

    # A rollout bears the version at which its group began, and may be from a later one.
    rollouts = report["rollouts"]
    for rollout in rollouts:
        assert any(error_by(v, rollout) < RIGHT for v in range(rollout["version"], steps + 2))
    assert max(error_by(1, rollout) for rollout in rollouts) > WRONG
    assert all(sampler.answered("run-async") for sampler in site.samplers)
    loaded = [version["version"] for version in site.versions("run-async") if version["loaded"]]
    assert loaded == list(range(steps + 1, steps - 4, -1))  # Its max_staleness is 4.
    assert "/metrics" not in (site.fleet.folder / "run-async.log").read_text()


@needs_engines
@pytest.mark.parametrize("clients", ["rollouts", "all"])
def test_prime_rls_clients_sample_from_the_weights_that_were_loaded(site, tmp_path, clients):
    path = []
    if clients == "all":
        if not PRIME_RL:
            pytest.skip("prime-rl is in no registry: set EPAUP_TEST_PRIME_RL to a checkout")
        path = [f"{PRIME_RL}/src", f"{PRIME_RL}/packages/prime-rl-configs/src"]
    name = f"run-prime-{clients}"

    def save(model, step):
        return save_as_prime_rl(model, tmp_path / "broadcasts" / f"step_{step}")

    with site.trainer("rl", "prime_rl_client.py", name, GROUP, path=path) as next_report:
        report = check_steps(site, name, next_report, save)

    assert [version["labels"]["step"] for version in site.versions(name)] == ["3", "2", "1"]
    if path:
        page = site.samplers[0].vllm.client.get("/metrics").text
        capacity = int(re.search(r'kv_cache_size_tokens="(\d+)"', page)[1])
        assert report["capacities"] == [capacity, capacity]


@needs_engines
def test_skyrls_client_samples_from_the_weights_that_it_loaded(site, tmp_path):
    with site.trainer("rl", "skyrl_client.py", "run-sky", GROUP) as next_report:
        check_steps(site, "run-sky", next_report, lambda model, _: models.save(model, tmp_path))

    versions = site.versions("run-sky")
    assert [(each["labels"], each["loaded"]) for each in versions] == [
        ({"lora_name": "skyrl-lora"}, False)
    ] * 3


@needs_engines
def test_trls_grpo_samples_from_its_own_weights_while_a_sampler_dies_and_returns(site, tmp_path):
    steady, unlucky = site.samplers
    with site.trainer("trl", "trl_grpo.py", "run-grpo", STEPS, tmp_path) as next_report:
        reports = [next_report(), next_report("")]
        assert steady.answered("run-grpo") and unlucky.answered("run-grpo")
        unlucky.kill()
        reports += [next_report(""), next_report("")]
        unlucky.start()
        with http_client(unlucky.address) as front:
            eventually(lambda: front.get("/v1/models/run-grpo@4").is_success, 120)
        eventually(lambda: "using" in last_line_about(unlucky.address, site.gateway.log))
        reports += [next_report(""), next_report("")]
        assert "no weight-transfer engine" in next_report("")["whole_weights"]

    assert unlucky.answered("run-grpo")
    assert [(report["samples"], report["failures"]) for report in reports] == [(64, 0)] * STEPS
    assert all(report["error"] < RIGHT for report in reports)
    assert all(report["error_of_the_step_before"] > WRONG for report in reports[1:])
    assert site.versions("run-grpo")[0]["labels"]["step"] == str(STEPS)


def last_line_about(address, log):
    return [line for line in log.splitlines() if address in line][-1]
