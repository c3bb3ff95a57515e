import pytest

from epaup import lora
from epaup.formats.safetensors import read_layout
from epaup.lora.compatibility import verdicts
from tests.forms import make_form

SERVES, CONVERTS, REFUSES = "serves", "converts", "refuses"
ONLY_PYTORCH = (SERVES, REFUSES, REFUSES, REFUSES)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    out = tmp_path_factory.mktemp("forms")

    def judge(form, **changes):
        folder = make_form(form, out).path
        config = lora.read_config(folder / "adapter_config.json") | changes
        return verdicts(config, read_layout(folder / "adapter_model.safetensors").tensors)

    return judge


@pytest.mark.parametrize(
    ("form", "outcomes", "reason"),
    [
        ("lora-bf16", (SERVES, SERVES, SERVES, CONVERTS), "as it is"),
        ("all-linear", (SERVES, SERVES, SERVES, CONVERTS), "as it is"),
        ("rslora", (SERVES, SERVES, CONVERTS, CONVERTS), "rsLoRA"),
        ("regex-targets", (SERVES, SERVES, CONVERTS, CONVERTS), "as a list; zero factors"),
        ("rank-alpha-pattern", (SERVES, CONVERTS, CONVERTS, CONVERTS), "one rank and scale"),
        ("embedding-lora", (SERVES, SERVES, CONVERTS, CONVERTS), "no copy"),
        ("dora", ONLY_PYTORCH, "DoRA"),
        ("lora-bias", ONLY_PYTORCH, "has a bias"),
        ("bias-all", ONLY_PYTORCH, "whole weights"),
        ("added-tokens", ONLY_PYTORCH, "whole weights"),
        ("trainable-tokens", ONLY_PYTORCH, "rows of the embedding"),
        ("classifier-head", ONLY_PYTORCH, "SEQ_CLS"),
        ("moe-experts", (SERVES, CONVERTS, CONVERTS, REFUSES), "experts in the engine's layout"),
        ("ia3", ONLY_PYTORCH, "IA3, not LoRA"),
        ("pissa", (REFUSES,) * 4, "rewrites the base"),
    ],
)
def test_each_engine_has_a_verdict_with_its_reason(judge, form, outcomes, reason):
    found = judge(form)
    assert list(found) == ["pytorch", "vllm", "sglang", "llama.cpp"]
    assert tuple(verdict.outcome for verdict in found.values()) == outcomes
    assert reason in str(found["sglang"])


@pytest.mark.parametrize("leftover", [{"bias": "all"}, {"modules_to_save": ["lm_head"]}])
def test_an_option_that_no_weight_uses_is_dropped_and_not_refused(judge, leftover):
    assert judge("lora-bf16", **leftover)["vllm"].outcome == CONVERTS


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "XLORA"},
        {"arrow_config": {"top_k": 1}},
        {"megatron_config": {"a": 1}},
        {"layer_replication": "all"},
    ],
)
def test_what_the_pytorch_engine_refuses_is_its_verdict_too(judge, change):
    assert judge("lora-bf16", **change)["pytorch"].outcome == REFUSES
