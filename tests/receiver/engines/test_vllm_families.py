"""What depends on vLLM's version, or on a family that its CPU build cannot run.

test_real_families.py compares the rest with PEFT in a real vLLM.
"""

import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama
from transformers.models.llama4 import modeling_llama4

from epaup.errors import RefusedError
from epaup_rx.engines import vllm_families
from epaup_rx.engines.convert.low_rank import LowRank

LAYER = "model.layers.1"
LLAMA4 = {"model_type": "llama4", "text_config": {"model_type": "llama4_text", "head_dim": 8}}
K2 = {"model_type": "k2_horizon", "head_dim": 8}


def update(seed=0):
    random = np.random.default_rng(seed)
    return LowRank(random.standard_normal((2, 6)), random.standard_normal((16, 2)), 2.0)


def is_left_alone(config, version, name):
    updates = {name: update()}
    corrected = vllm_families.correct(config, version, updates)
    return corrected.keys() == updates.keys() and corrected[name] is updates[name]


def test_llama4s_scores_are_the_same_when_halves_turn_in_place_of_pairs():
    """vLLM turns them as Llama does, and transformers turns Llama 4's in pairs."""
    saved = {f"{LAYER}.self_attn.{leaf}_proj": update(seed) for seed, leaf in enumerate("qk")}
    served = vllm_families.correct(LLAMA4, (0, 32), saved)
    inputs = np.random.default_rng(2).standard_normal((1, 5, 6))
    angles = torch.arange(5.0)[None, :, None] * torch.tensor([1.0, 0.5, 0.2, 0.1])

    def heads(updates):
        factors = [each.in_order() for each in updates.values()]
        return [torch.tensor(inputs @ each.a.T @ each.b.T).view(1, 5, 2, 8) for each in factors]

    def scores(queries, keys):
        return torch.einsum("bqhd,bkhd->bhqk", queries, keys)

    turns, both = torch.polar(torch.ones_like(angles), angles), angles.repeat(1, 1, 2)
    in_pairs = modeling_llama4.apply_rotary_emb(*heads(saved), turns)
    in_halves = modeling_llama.apply_rotary_pos_emb(*heads(served), both.cos(), both.sin(), 2)
    torch.testing.assert_close(scores(*in_halves), scores(*in_pairs), rtol=0, atol=1e-3)


def test_llama4s_tower_is_not_reordered():
    assert is_left_alone(LLAMA4, (0, 32), "vision_model.model.layers.0.self_attn.q_proj")


@pytest.mark.parametrize(
    ("config", "module"),
    [
        ({"model_type": "deepseek_v3"}, "self_attn.kv_b_proj"),
        (LLAMA4, "feed_forward.experts.down_proj"),
        (K2 | {"rope_head_dim": 4}, "self_attn.k_proj"),
        ({"text_config": {"model_type": "muse_spark_text"}}, "self_attn.q_proj"),
    ],
)
def test_a_module_that_vllm_would_misapply_is_refused(config, module):
    with pytest.raises(RefusedError, match=f"misapply the LoRA on {LAYER}.{module}"):
        vllm_families.correct(config, (0, 36), {f"{LAYER}.{module}": update()})
    assert is_left_alone(config, (0, 36), f"{LAYER}.self_attn.o_proj")


def test_k2_horizon_is_served_if_its_whole_heads_turn():
    assert is_left_alone(K2 | {"rope_head_dim": 8}, (0, 32), f"{LAYER}.self_attn.k_proj")


@pytest.mark.parametrize(
    ("model_type", "module", "mended_in"),
    [
        ("vaultgemma", "model.embed_tokens", (0, 34)),
        ("qwen3_5_text", f"{LAYER}.linear_attn.in_proj_z", (0, 34)),
    ],
)
def test_what_vllm_has_mended_is_left_alone(model_type, module, mended_in):
    assert is_left_alone({"model_type": model_type}, mended_in, module)


@pytest.mark.parametrize(
    ("model_type", "before", "after"),
    [("gemma4_text", False, True), ("mellum", True, False), ("qwen3_5_moe_text", False, False)],
)
def test_the_experts_layout_follows_the_version(model_type, before, after):
    config = {"model_type": model_type}
    assert vllm_families.reads_fused_experts(config, (0, 33)) is before
    assert vllm_families.reads_fused_experts(config, (0, 35)) is after


def test_a_build_with_no_release_number_is_taken_to_be_new():
    assert vllm_families.read_version("0.33.1rc2.dev5+g1f2e3d") == (0, 33)
    for text in ("0.1.dev1+g1f2e3d", "dev", ""):
        assert vllm_families.read_version(text) == vllm_families.NEWEST
