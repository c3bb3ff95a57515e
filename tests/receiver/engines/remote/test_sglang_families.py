"""What SGLang is given for families that it reads in its own way, before its stand-in."""

import json

import numpy as np
import pytest

from epaup.base.view import BaseView
from epaup.errors import RefusedError
from epaup_rx.engines import sglang_families
from epaup_rx.engines.convert.low_rank import LowRank
from tests.receiver.engines import families, models
from tests.receiver.engines.calls import live, rewrite

LAYER = "model.layers.0"
QV = [f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.v_proj"]


@pytest.fixture
def kind():
    return "sglang"


def lay_out(architecture, names, **config):
    updates = {name: LowRank(np.ones((2, 8)), np.ones((8, 2)), 1.0) for name in names}
    return sglang_families.lay_out(architecture, BaseView(("base",), config), updates)


def test_llama4s_q_and_k_follow_its_weights(engine, server, tmp_path):
    base = models.save_model(tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["architectures"] = ["Llama4ForConditionalGeneration"]
    (base / "config.json").write_text(json.dumps(config))
    server.base = str(base)
    model, release = models.adapter(base, tmp_path)
    read = server.updates[live(engine, release).name]
    for name, expected in models.updates(model).items():
        is_turned = name.endswith(("q_proj", "k_proj"))
        as_saved = models.interleave(read[name], head=32) if is_turned else read[name]
        np.testing.assert_allclose(as_saved, expected, atol=1e-7)


def test_without_the_bases_files_sglang_says_what_it_runs(engine, server, base, make, tmp_path):
    server.base = str(tmp_path / "elsewhere" / base.name)
    server.architectures = ["Llama4ForConditionalGeneration"]
    with pytest.raises(RefusedError, match="the base's config is not here"):
        engine.load(make())
    assert not server.paths


def test_each_expert_gets_its_part_of_pefts_update(engine, server, tmp_path):
    server.base = str(families.save_mixture(tmp_path / "base", "mixtral"))
    targets = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj"]}
    model, release = models.adapter(server.base, tmp_path, **targets)
    read = server.updates[live(engine, release).name]
    for number, expected in enumerate(families.expert_updates(model)[0, "gate_up_proj"]):
        halves = [read[f"{LAYER}.mlp.experts.{number}.{half}_proj"] for half in ("gate", "up")]
        np.testing.assert_allclose(np.concatenate(halves), expected, atol=1e-7)


def test_numbered_experts_get_the_names_that_its_slots_have(engine, server, tmp_path):
    def to_expert(key, tensor):
        key = key.replace("self_attn.o_proj", "block_sparse_moe.experts.1.w1")
        return key, tensor[:24] if "lora_B" in key else tensor

    server.base = str(families.save_mixture(tmp_path / "base", "mixtral"))
    release = models.adapter(server.base, tmp_path, target_modules=["o_proj"])[1]
    read = server.updates[live(engine, rewrite(release, to_expert)).name]
    assert read[f"{LAYER}.block_sparse_moe.experts.1.gate_proj"].any()


@pytest.mark.parametrize(
    ("architecture", "names", "cause"),
    [
        ("GptOssForCausalLM", [f"{LAYER}.mlp.experts.gate_up_proj"], "layout of the experts"),
        ("Qwen3MoeForCausalLM", [f"{LAYER}.mlp.gate"], "router"),
        ("Qwen3MoeForCausalLM", [f"{LAYER}.mlp.experts.0.up_proj"], "needs a gate_proj"),
        ("DeepseekV2ForCausalLM", QV[:1], "needs a v_proj"),
        ("DeepseekV3ForCausalLM", [f"{LAYER}.self_attn.kv_b_proj"], "long cached prompt"),
        ("Mistral3ForConditionalGeneration", QV, "tower"),
        ("LongcatFlashForCausalLM", [f"{LAYER}.mlps.1.down_proj"], "share each slot"),
        ("Gemma4ForConditionalGeneration", QV, "widths"),
        ("NemotronHForCausalLM", ["backbone.layers.0.mixer.in_proj"], "only a part"),
        ("MuseSparkForConditionalGeneration", QV, "another order"),
    ],
)
def test_what_it_would_misread_is_refused_with_the_cause(architecture, names, cause):
    with pytest.raises(RefusedError, match=cause):
        lay_out(architecture, names)


@pytest.mark.parametrize(
    ("architecture", "config", "has_head"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, True),
        ("Gemma2ForCausalLM", {}, False),
        ("MiniCPMForCausalLM", {}, False),
        ("MiniCPMForCausalLM", {"tie_word_embeddings": False}, True),
        ("Qwen3VLForConditionalGeneration", {"text_config": {"tie_word_embeddings": True}}, True),
        ("LlavaForConditionalGeneration", {"text_config": {"tie_word_embeddings": True}}, False),
        ("LlavaForConditionalGeneration", {"text_config": {"vocab_size": 8}}, True),
    ],
)
def test_a_head_is_refused_only_where_it_has_no_module(architecture, config, has_head):
    if has_head:
        assert list(lay_out(architecture, ["lm_head"], **config)) == ["lm_head"]
    else:
        with pytest.raises(RefusedError, match="head, which is tied"):
            lay_out(architecture, ["lm_head"], **config)
