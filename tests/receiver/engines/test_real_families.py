"""Each family's adapters, from a publisher into real vLLM, against stock PEFT's log-probabilities.

`make test-engines` runs the families that are NOTABLE. EPAUP_TEST_FAMILIES=all runs the rest too.
"""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from epaup.errors import RefusedError
from epaup_rx import Receiver
from epaup_rx.engines.checks.structure import kind_of
from tests.receiver.engines import families, models
from tests.receiver.engines.real import KEY, RealVllm, VllmForks, needs_engines

pytestmark = [needs_engines, pytest.mark.timeout(600)]

PROMPT = [3, 5, 7, 9, 40, 11, 90, 17, 22, 61, 8, 33]
EXPERTS = r"\.experts\."
MIXED = "--enable-mixed-moe-lora-format"
# By the word with which `status` names each, the environment that leads to it.
ROUTES = {"plugin": {}, "loader": {"VLLM_PLUGINS": "experts_on_cpu"}}

NOTABLE = """
    deepseek_v3 gemma3 gemma4_text gemma4-moe glm4 glmasr gpt_oss granitemoe granitemoehybrid hy_v3
    laguna lfm2_moe llama llama4 mellum mixtral phi3 qwen3_5_moe qwen3_5_moe_text qwen3_moe
    qwen3_vl_moe vaultgemma
"""
EVERY_FAMILY = sorted(families.FAMILIES | families.MULTIMODAL)
CHOSEN = EVERY_FAMILY if os.environ.get("EPAUP_TEST_FAMILIES") == "all" else NOTABLE.split()

# Modules that vLLM 0.32 ignores or misapplies, as it does most heads, embeddings and routers.
UNSERVED = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), "kv_b_proj"),
    **dict.fromkeys(("granitemoe_swa", "granitemoeshared"), "input_linear"),
    **dict.fromkeys(("llama4", "llama4_text-moe"), EXPERTS),
    **dict.fromkeys(("qwen2_moe", "qwen3_5_moe", "qwen3_5_moe_text"), "shared_expert_gate"),
    "afmoe": "router",
    "gpt_bigcode": "c_attn",
    "qwen3_next": "shared_expert_gate",
}
# Of the heads, embeddings and routers, some that must not be refused.
SERVED = {"llama": ".", "mixtral": ".", "granitemoe": ".", "glmasr": ".", "vaultgemma": "embed"}
NEED_MIXED = ("flex_olmo", "granitemoehybrid", "hunyuan_v1_moe", "mellum")
# The CPU's kernel for their linear attention takes nothing wider.
BFLOAT16 = ("minicpmv4_6", "qwen3_5", "qwen3_next")


class Served(NamedTuple):
    route: str
    effect: float
    """How far the adapter moves the log-probabilities, in tolerances."""


@dataclass
class Family:
    """One family's tiny model in vLLM, with a receiver beside it."""

    server: RealVllm
    publish: Callable
    tolerance: float
    versions: int = 0

    def compare_with_peft(self, only=".", without="^$"):
        """Publish an adapter on these modules. Raises RefusedError if the receiver does."""
        self.versions += 1
        base = self.server.model
        model, release = families.family_adapter(base, base.parent, self.versions, only, without)
        (receiver,) = self.publish(release.path).receivers
        answer = self._answer(receiver.engine_name)
        assert gap(answer, model) < self.tolerance, only
        route = re.match("vllm, by (the|its own) (plugin|loader)", receiver.detail)[2]
        with model.disable_adapter():
            return Served(route, gap(answer, model) / self.tolerance)

    def assert_served(self, route, only=".", without="^$"):
        served = self.compare_with_peft(only, without)
        assert served.route == route
        assert served.effect > 3

    def _answer(self, model):
        """Of several tokens, since vLLM has other code for each one after the first."""
        request = {"model": model, "prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
        request |= {"logprobs": 5, "temperature": 0, "return_tokens_as_token_ids": True}
        response = self.server.client.post("/v1/completions", json=request).raise_for_status()
        return response.json()["choices"][0]["logprobs"]


def gap(answer, model):
    """The largest distance from any of the answer's log-probabilities to the model's."""

    def number(token):
        return int(token.removeprefix("token_id:"))

    tokens = PROMPT + [number(token) for token in answer["tokens"][:-1]]
    rows = models.logprobs(model, tokens)[len(PROMPT) - 1 :]
    return max(
        abs(served - row[number(token)].item())
        for row, top in zip(rows, answer["top_logprobs"], strict=True)
        for token, served in top.items()
    )


@pytest.fixture(scope="module", params=ROUTES)
def route(request):
    return request.param


@pytest.fixture(scope="module")
def forks(route, tmp_path_factory):
    with VllmForks(tmp_path_factory.mktemp("forks") / "log", **ROUTES[route]) as forks:
        yield forks


@pytest.fixture
def serve(forks, shared_fleet, shared_publisher, tmp_path):
    adapter = tmp_path.name.lower().replace("_", "-")

    def publish(folder):
        return shared_publisher.publish(folder, adapter, wait=True, timeout=120)

    def serve(name, *flags):
        # The CPU's own rotary embedding is wrong for some families, even with no adapter.
        flags += (
            '-cc.custom_ops=["none"]',
            "--max-num-batched-tokens",
            "64",
            "--max-model-len",
            "64",
        )
        if name in families.MULTIMODAL:
            flags += ("--language-model-only",)
        if name.startswith(BFLOAT16):
            flags += ("--dtype", "bfloat16")
        base = families.save_family(tmp_path / "base", name)
        server = stack.enter_context(RealVllm(base, tmp_path / "log", *flags, launch=forks.launch))
        options = {"engine_api_key": KEY, "store": tmp_path / "store", "home": shared_fleet.home}
        stack.enter_context(Receiver(engine=f"vllm={server.url}", follow=adapter, **options))
        return Family(server, publish, tolerance=0.15 if name.startswith(BFLOAT16) else 3e-3)

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.mark.parametrize("name", CHOSEN)
def test_each_module_answers_as_in_peft_or_is_refused(serve, route, name):
    doubtful = "|".join(filter(None, [families.BESIDE_LAYERS, UNSERVED.get(name)]))
    if name in NEED_MIXED:
        family = serve(name, MIXED)
        family.assert_served("loader", EXPERTS)
        family.assert_served(route, without=f"{doubtful}|{EXPERTS}")
    else:
        family = serve(name)
        family.assert_served(route, without=doubtful)

    modules = families.adaptable(families.load_family(family.server.model))
    for kind in dict.fromkeys(kind_of(each) for each in modules if re.search(doubtful, each)):
        try:
            family.compare_with_peft("^" + kind.replace("*", r"\d+") + r"\b")
        except RefusedError:
            assert not re.search(SERVED.get(name, "^$"), kind)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text-moe", "mixtral", "qwen3_5_moe_text"])
def test_experts_are_right_with_the_flag_for_both_their_layouts(serve, route, name):
    """gpt-oss's gate and up take turns, and the plugin leaves it to vLLM to part them."""
    serve(name, MIXED).assert_served("loader" if name == "gpt_oss" else route, EXPERTS)


@pytest.mark.parametrize("name", ["glm4", "gpt_oss", "llama4_text", "gemma4_text-moe"])
def test_corrections_hold_with_tensor_parallelism(serve, route, name):
    serve(name, "--tensor-parallel-size", "2").assert_served(route, without=families.BESIDE_LAYERS)


def test_experts_that_load_only_fused_are_refused_without_their_flag(serve):
    with pytest.raises(RefusedError, match=MIXED):
        serve("mellum").compare_with_peft(EXPERTS)


def test_the_second_of_qwen3_5s_stacked_projections_is_served_alone(serve, route):
    serve("qwen3_5_text").assert_served(route, "in_proj_z")
