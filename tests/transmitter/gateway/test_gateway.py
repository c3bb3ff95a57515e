"""The gateway before real receivers and fronts, called as TRL, prime-rl and SkyRL call it."""

import contextlib
import itertools
import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from epaup.errors import InputError
from epaup.formats.safetensors import read_tensors
from epaup_tx import Admin, Publisher
from epaup_tx.gateway import sampler as sampler_module
from epaup_tx.gateway.app import Gateway
from epaup_tx.gateway.facts import EngineFlags
from epaup_tx.gateway.policy import _step_label
from tests.fleet import eventually
from tests.samplers import Sampler, http_client, save_adapter, save_base
from tests.synthetic import Training, square, weights_of

PROMPTS = [[number, 7] for number in range(20)]
NAMES = (f"policy{number}x" for number in itertools.count())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("gateway") / "base")


class Run:
    """Two samplers and a gateway, on a name of their own."""

    def __init__(self, fleet, base, folder, stack):
        self.name = next(NAMES)
        self.base, self.folder, self.stack = base, folder, stack
        self.publisher = stack.enter_context(Publisher(fleet.home))
        self.samplers = [
            stack.enter_context(Sampler(fleet.home, base, folder / store, follow=f"{self.name}*"))
            for store in "ab"
        ]
        self.gateway = stack.enter_context(contextlib.ExitStack())

    def start_gateway(self, timeout=60, name=None, **flags):
        """In place of the last one."""
        self.gateway.close()
        urls = [sampler.address for sampler in self.samplers]
        gateway = Gateway(
            name or self.name, urls, self.publisher, flags=EngineFlags(**flags), timeout=timeout
        )
        address = self.gateway.enter_context(gateway.serving("127.0.0.1:0"))
        self.http = self.stack.enter_context(http_client(address))
        eventually(lambda: len(self.used_by(str(self.base))) == 2)
        return self

    def load(self, number, route="/v1/load_lora_adapter", lora_name=None, rank=8):
        folder = save_adapter(self.base, self.folder / f"step_{number}", number, rank)
        body = {"lora_name": lora_name or f"trl-policy-v{number}", "lora_path": str(folder)}
        response = self.http.post(route, json=body)
        shutil.rmtree(folder)
        return response

    def sample(self, model, prompt=PROMPTS, **fields):
        return self.http.post("/v1/completions", json={"model": model, "prompt": prompt, **fields})

    def used_by(self, model):
        """The ports of the engines that answer a batch."""
        return {choice["port"] for choice in self.sample(model).json()["choices"]}

    def versions_answering(self, model):
        choices = self.sample(model).json()["choices"]
        return {int(choice["adapter"].split("@")[1].split("-")[0]) for choice in choices}

    def kept(self):
        return {version.version: version for version in self.publisher.versions(self.name)}

    def seeds(self, path):
        calls = [call for sampler in self.samplers for call in sampler.engine.calls]
        bodies = [body for called, body in calls if called == path and body.get("user") == "test"]
        return [body.get("sampling_params", body).get("seed") for body in bodies]

    def live_versions(self):
        return [sampler.receiver.live()[self.name].version for sampler in self.samplers]


@pytest.fixture
def run(shared_fleet, base, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler_module, "_POLL_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        yield Run(shared_fleet, base, tmp_path, stack)


def test_trls_calls_in_trls_order(run):
    http = run.start_gateway(max_lora_rank=16, max_loras=3, dtype="bfloat16").http

    def unload(number):
        return http.post("/v1/unload_lora_adapter", json={"lora_name": f"trl-policy-v{number}"})

    assert http.get("/health").status_code == 200
    assert http.get("/v1/models").json()["data"][0]["id"] == str(run.base)
    config = http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["lora_config"] == {"max_lora_rank": 16, "max_loras": 3}
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["model_config"]["return_sampling_mask"] is False  # Read if top_p or top_k is set.
    for number in (1, 2, 3):
        assert unload(number).status_code == 404
        assert http.post("/pause?mode=keep").status_code == 200
        assert run.load(number).status_code == 200
        assert run.live_versions() == [number, number]
        assert http.post("/resume").status_code == 200
        assert run.versions_answering(f"trl-policy-v{number}") == {number}
        if number > 1:
            assert run.versions_answering(f"trl-policy-v{number - 1}") == {number - 1}
            assert unload(number - 1).status_code == 200
            assert run.sample(f"trl-policy-v{number - 1}").status_code == 404

    release = run.samplers[0].receiver.live()[run.name]
    assert release.labels == {"lora_name": "trl-policy-v3", "step": "3"}
    saved = read_tensors(weights_of(save_adapter(run.base, run.folder / "again", 3)))
    for key, sent in read_tensors(weights_of(release.path)).items():
        assert sent.dtype.name == "bfloat16" and (sent == saved[key].astype(sent.dtype)).all()


def test_a_batch_is_shared_out_and_joined_as_one_server_would_answer(run):
    run.start_gateway().load(1)

    answer = run.sample("trl-policy-v1", n=3).json()

    assert answer["model"] == "trl-policy-v1"
    assert [choice["index"] for choice in answer["choices"]] == list(range(60))
    assert [choice["text"] for choice in answer["choices"]] == [
        str(p) for p in PROMPTS for _ in "abc"
    ]
    assert answer["usage"] == {"prompt_tokens": 300, "completion_tokens": 180}
    ports = [choice["port"] for choice in answer["choices"][::3]]
    assert len(set(ports)) == 2
    alone = [run.sample("trl-policy-v1", prompt, seed=9).json()["port"] for prompt in PROMPTS]
    assert alone == ports
    assert run.sample("trl-policy-v1", max_tokens=0).status_code == 400
    run.sample("trl-policy-v1", ["a", 3])
    assert any(
        body and body.get("prompt") == ["a", 3]
        for each in run.samplers
        for _, body in each.engine.calls
    )


def test_a_conversation_stays_on_one_sampler_and_streams(run):
    run.start_gateway().load(1)

    def port(*turns):
        messages = [{"role": "system", "content": "Be brief."}]
        messages += [{"role": "user", "content": turn} for turn in turns]
        body = {"model": "trl-policy-v1", "messages": messages, "stream": True, "max_tokens": 1}
        first, *_ = run.http.post("/v1/chat/completions", json=body).text.split("\n\n")
        event = json.loads(first.removeprefix("data: "))
        assert event["model"] == "trl-policy-v1"
        return event["port"]

    openings = [port(str(number)) for number in range(24)]
    assert len(set(openings)) == 2
    assert [port(str(number), "and then?") for number in range(24)] == openings


@pytest.mark.parametrize("route", ["/load_lora_adapter", "/skyrl/v1/load_lora_adapter"])
def test_a_trainer_may_load_each_step_under_one_name(run, route):
    run.start_gateway()
    for step, version in [(20, 1), (10, 2), (30, 3), (20, 4), (20, 4)]:
        assert run.load(step, route, lora_name="r16-a32").json()["version"] == version
        assert run.versions_answering("r16-a32") == {version}
    release = run.samplers[0].receiver.live()[run.name]
    assert release.labels == {"lora_name": "r16-a32", "step": "20"}
    assert [number for number, version in run.kept().items() if version.loaded] == [4]
    assert weights_of(release.path) == weights_of(save_adapter(run.base, run.folder / "x", 20))


def test_a_load_returns_only_once_every_sampler_runs_it(run):
    run.start_gateway().load(1, lora_name="policy")
    quick, slow = run.samplers
    slow.engine.may_load.clear()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(run.load, 2, lora_name="policy")
        quick.receiver.wait(run.name, 2)
        assert run.versions_answering("policy") == {1} and not loading.done()
        slow.engine.may_load.set()
        assert loading.result().status_code == 200
    assert run.versions_answering("policy") == {2}


def test_a_load_that_one_sampler_refuses_changes_nothing(run):
    run.start_gateway().load(1, lora_name="policy")
    run.samplers[0].engine.max_rank = 32

    for number in (2, 3):
        refused = run.load(number, lora_name="policy", rank=32)
        assert refused.status_code == 400 and "rank 32" in refused.text
        assert run.versions_answering("policy") == {1}
    eventually(lambda: run.live_versions() == [1, 1])
    version = run.load(4, lora_name="policy").json()["version"]
    assert run.versions_answering("policy") == {version}


def test_a_load_for_another_base_fails_with_the_reason(run, tmp_path):
    other = Training(square(2, 32), dtype="F32").save(tmp_path / "other", base="another/model")
    body = {"lora_name": "policy", "lora_path": str(other)}

    response = run.start_gateway().http.post("/v1/load_lora_adapter", json=body)

    assert response.status_code == 400 and "was trained on" in response.text


def test_a_dead_sampler_is_passed_over_and_used_again_once_it_has_caught_up(run):
    run.start_gateway().load(1)
    survivor, victim = run.samplers

    victim.stop()
    assert run.used_by("trl-policy-v1") == {survivor.engine.port}
    assert run.load(2).status_code == run.load(3).status_code == 200
    victim.start()

    eventually(lambda: len(run.used_by("trl-policy-v3")) == 2)
    assert run.versions_answering("trl-policy-v3") == {3}
    assert run.versions_answering("trl-policy-v2") == {2}


@pytest.mark.parametrize("status", [500, 503])
def test_a_request_that_an_engine_fails_goes_to_another(run, status):
    run.start_gateway().load(1)
    survivor, victim = run.samplers
    victim.engine.fails_with = status

    assert run.used_by("trl-policy-v1") == {survivor.engine.port}
    victim.engine.fails_with = None
    assert run.sample("trl-policy-v1", "fail").status_code == 500


def test_a_request_outlasts_the_death_of_every_sampler(run):
    run.start_gateway().load(1)
    for sampler in run.samplers:
        sampler.stop()
    eventually(lambda: run.http.get("/health").status_code == 503)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run.versions_answering, "trl-policy-v1")
        run.samplers[0].start()
        assert waiting.result() == {1}


def test_a_frozen_sampler_is_given_up(run, monkeypatch):
    run.start_gateway().load(1)
    survivor, victim = run.samplers
    monkeypatch.setattr(sampler_module, "_POLL_SECONDS", 1)
    monkeypatch.setattr(sampler_module, "_ASK_SECONDS", 1)
    monkeypatch.setattr(sampler_module, "_GIVE_UP_SECONDS", 0)
    victim.stop()
    with socket.create_server(("127.0.0.1", int(victim.address.split(":")[1]))):
        assert run.used_by("trl-policy-v1") == {survivor.engine.port}


def test_what_it_cannot_do_gets_a_clear_error(run):
    http = run.start_gateway().http
    nccl = {"init_info": {"master_address": "127.0.0.1", "master_port": 1}}
    for path in ("/init_weight_transfer_engine", "/update_weights", "/start_weight_update"):
        response = http.post(path, json=nccl)
        assert response.status_code == 400 and "only LoRA" in response.text
    for path in ("org/adapter", "", 3, str(run.base)):
        response = http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": path})
        assert response.status_code == 400, response.text
    assert run.sample("another-name").status_code == 404
    page = {"Origin": "https://page.example"}
    assert http.post("/v1/load_lora_adapter", json={}, headers=page).status_code == 403
    assert run.name not in [status.name for status in run.publisher.status()]


def test_the_command_needs_a_key_off_loopback_and_says_why_no_sampler_answers(shared_fleet):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        nobody = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ("gateway", "--name", "policy", "--sampler", nobody, "--listen")
    refused = shared_fleet.tx(*command, "0.0.0.0:0")
    assert refused.returncode == InputError.exit_code and "EPAUP_API_KEY" in refused.stderr

    daemon = shared_fleet.spawn(
        "epaup-tx", *command, "127.0.0.1:0", env={"EPAUP_API_KEY": "sesame"}
    )
    address = daemon.wait_for(r"answering on http://(\S+)")[1]
    with http_client(address) as stranger, http_client(address, "sesame") as trainer:
        assert stranger.post("/v1/load_lora_adapter", json={}).status_code == 401
        health = trainer.get("/health")
    assert health.status_code == 503 and nobody in health.text
    assert daemon.stop() == 0 and "Traceback" not in daemon.log


def test_a_route_that_the_engines_have_turned_off_is_refused_once_in_their_words(run):
    http = run.start_gateway().http
    path, refusal = "/inference/v1/generate", {"error": {"message": "use --enable-scale-out"}}
    for sampler in run.samplers:
        sampler.engine.faults[path] = (403, refusal)

    response = http.post(path, json={"model": str(run.base), "token_ids": [1]})

    assert (response.status_code, response.json()) == (403, refusal)
    assert sum(path == called for each in run.samplers for called, _ in each.engine.calls) == 1


def test_what_is_loaded_outlasts_collection_and_every_restart_until_it_is_unloaded(
    run, shared_fleet
):
    run.start_gateway().load(1, lora_name="reference")
    run.load(2, lora_name="best")
    run.publisher.pin(f"{run.name}@2")
    for number in range(3, 8):
        run.load(number, lora_name="actor")
    run.http.post("/v1/unload_lora_adapter", json={"lora_name": "best"}).raise_for_status()
    with Admin(shared_fleet.home) as admin:
        admin.gc(keep=2)
    assert {1, 2, 7} <= run.kept().keys() and 3 not in run.kept()

    for sampler in run.samplers:
        sampler.stop()
        sampler.start()
    run.start_gateway()

    listed = [card["id"] for card in run.http.get("/v1/models").json()["data"]]
    assert listed[1:] == ["reference", "actor"]
    assert run.versions_answering("reference") == {1}
    assert run.versions_answering("actor") == run.versions_answering(run.name) == {7}
    assert run.versions_answering(f"{run.name}@2") == {2}
    assert run.sample("best").status_code == run.sample(f"{run.name}@9").status_code == 404
    run.http.post("/v1/unload_lora_adapter", json={"lora_name": "reference"}).raise_for_status()
    assert [number for number, version in run.kept().items() if version.loaded] == [7]


def test_a_request_for_an_old_version_waits_for_a_transmitter_that_is_away(fleet, base, tmp_path):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        run = Run(fleet, base, tmp_path, stack).start_gateway()
        for number in (1, 2, 3):
            run.load(number)
        first = run.kept()[1].digest
        eventually(lambda: not any(tmp_path.glob(f"[ab]/adapters/{run.name}/{first}")))
        fleet.server.stop()

        waiting = pool.submit(run.sample, "trl-policy-v1", "a")
        eventually(
            lambda: re.search(rb'"rejected",track="none"} [1-9]', run.samplers[0].front.metrics())
        )
        fleet.serve()

        assert waiting.result().json()["adapter"].startswith(f"{run.name}@1-")


@pytest.mark.parametrize("its_versions", [1, 4])
def test_a_sampler_from_another_fleet_never_answers_for_ours(run, fleet, base, its_versions):
    with Publisher(fleet.home) as other:
        for seed in range(its_versions):
            other.publish(save_adapter(base, run.folder / f"other{seed}", 100 + seed), run.name)
    ours = run.samplers[0]
    stranger = run.stack.enter_context(Sampler(fleet.home, base, run.folder / "stale"))
    run.samplers[1] = stranger

    assert run.start_gateway().load(1).status_code == 200
    assert run.used_by("trl-policy-v1") == {ours.engine.port}

    ours.stop()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run.used_by, "trl-policy-v1")
        eventually(lambda: b'outcome="rejected"' in stranger.front.metrics())
        ours.start()
        assert waiting.result() == {ours.engine.port}


def test_every_prompt_has_a_seed_of_its_own_unless_the_trainer_gives_one(run):
    http = run.start_gateway().http
    model, completions, generate = str(run.base), "/v1/completions", "/inference/v1/generate"

    run.sample(model, [[1, 2]] * 8, user="test")
    run.sample(model, "one", user="test")
    assert len(set(run.seeds(completions)) - {None}) == 9
    run.sample(model, [[1], [2]], user="test", seed=0)
    run.sample(model, [[1], [1]], user="test", stream=True)
    assert [run.seeds(completions).count(seed) for seed in (0, None)] == [2, 1]

    for sampling in ({}, {"seed": None}, {"seed": 5}):
        body = {"model": model, "token_ids": [1], "sampling_params": sampling, "user": "test"}
        http.post(generate, json=body).raise_for_status()
    assert len(set(run.seeds(generate)) - {None, 5}) == 2 and 5 in run.seeds(generate)


def test_log_probabilities_name_their_tokens_as_prime_rl_reads_them(run):
    http, path = run.start_gateway().http, "/inference/v1/generate"
    choice = {"text": '{"token_id":1,"logprob"', "content": [{"token_id": 12, "logprob": -0.5}]}
    for sampler in run.samplers:
        sampler.engine.faults[path] = (200, choice)

    answer = http.post(path, json={"model": str(run.base), "token_ids": [1]}).json()

    entry = {"token": "token_id:12", "token_id": 12, "logprob": -0.5}
    assert answer == {"text": choice["text"], "content": [entry]}


def test_metrics_have_the_load_of_every_engine_that_is_up(run):
    http = run.start_gateway().http
    first, second = run.samplers
    first.engine.waiting, second.engine.waiting, second.engine.ranks = 3, 5, 2

    def waiting():
        page = http.get("/metrics").text
        assert "lora" not in page
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        return {s.labels["engine"]: s.value for s in samples if s.name.endswith("_waiting")}

    assert waiting() == {"0.0": 3, "1.0": 5, "1.1": 5}
    first.stop()
    assert waiting() == {"1.0": 5, "1.1": 5}


def test_runs_that_use_the_same_names_are_told_apart_by_their_urls(run):
    http = run.start_gateway(name=f"{run.name}-*").http
    names = [f"{run.name}-a", f"{run.name}-b"]
    for seed, name in enumerate(names):
        loaded = run.load(seed, f"/runs/{name}/v1/load_lora_adapter", "trl-policy-v1")
        assert loaded.json()["name"] == name

    for name in names:
        body = {"model": "trl-policy-v1", "prompt": "a"}
        assert (
            http.post(f"/runs/{name}/v1/completions", json=body)
            .json()["adapter"]
            .startswith(f"{name}@1-")
        )
    assert len(http.get(f"/runs/{run.name}-c/v1/models").json()["data"]) == 1
    for prefix in ("", "/runs/other", f"/runs/{run.name}-*"):
        refused = run.load(5, f"{prefix}/v1/load_lora_adapter")
        assert refused.status_code == 400 and f"/runs/{run.name}-NAME" in refused.text
    assert run.load(5, f"/runs/{run.name}-A/v1/load_lora_adapter").status_code == 400


def test_a_load_that_may_yet_succeed_fails_as_trainers_retry(run):
    run.start_gateway(timeout=0.3)
    for sampler in run.samplers:
        sampler.engine.may_load.clear()

    response = run.load(1)

    assert response.status_code == 500 and "no sampler ran" in response.text


@pytest.mark.parametrize(
    ("lora_name", "lora_path", "step"),
    [
        ("trl-policy-v12", "/checkpoint-500/.vllm_lora/trl-policy-v12", "12"),
        ("r16-a32", "/run/broadcasts/step_30", "30"),
        ("actor", "/run/global_step_40/actor/lora_adapter", "40"),
        ("actor", "/run/iter_0000120", "120"),
        ("support-v2", "/resumed-from-step-500/lora", None),
    ],
)
def test_a_step_is_the_trainers_own_or_absent(lora_name, lora_path, step):
    assert _step_label(lora_name, lora_path).get("step") == step
