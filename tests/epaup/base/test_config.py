"""Which differences between two configs make another function, judged by transformers' logits."""

import copy
import json

import pytest
import torch
import transformers as tf

from epaup.base.config import differences, effective_config, overridden
from tests.architectures import ARCHITECTURES, TEXT, TOKENS, saved_base

pytestmark = pytest.mark.filterwarnings("ignore")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
THETA = {"rope_theta": 1e4}


def between(trained, served):
    """The trainer's settings pass through JSON, as in a release."""
    sent = json.loads(json.dumps(effective_config(trained)))
    return differences(sent, effective_config(served))


def in_files(name):
    return json.loads((saved_base(name) / "config.json").read_text())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_as_a_trainer_loads_it_has_the_config_of_its_files(name):
    model = ARCHITECTURES[name].load(saved_base(name))
    assert effective_config(model.config.to_dict())
    assert not between(model.config.to_dict(), in_files(name))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("llama", {"rope_parameters": THETA | {"rope_type": "linear", "factor": 8.0}}),
        ("llama", {"rope_parameters": THETA | YARN}),
        ("llama", {"rms_norm_eps": 0.1}),
        ("llama", {"hidden_act": "relu"}),
        ("llama", {"hidden_act": "swish"}),
        ("llama", {"max_position_embeddings": 64}),
        ("llama", {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 9}),
        ("llama", {"initializer_range": 1.0, "eos_token_id": [2, 7], "num_labels": 5}),
        ("mistral", {"sliding_window": 2}),
        ("qwen3", {"max_window_layers": 1}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 1}),
        ("qwen3-moe", {"num_experts_per_tok": 1}),
        ("qwen3-moe", {"norm_topk_prob": True}),
        ("qwen3-moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
    ids=str,
)
def test_an_override_counts_just_if_it_changes_the_logits(name, change):
    plain = tf.AutoModelForCausalLM.from_pretrained(saved_base(name))
    changed = tf.AutoModelForCausalLM.from_pretrained(saved_base(name), **copy.deepcopy(change))
    computes_the_same = torch.equal(plain(TOKENS).logits, changed(TOKENS).logits)
    assert (not between(changed.config.to_dict(), in_files(name))) == computes_the_same


@pytest.mark.parametrize(
    "older",
    [
        {},
        {"rope_theta": 500_000, "rope_scaling": None},
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    ],
    ids=str,
)
def test_a_file_from_transformers_4_is_read_as_transformers_5_reads_it(older):
    file = TEXT | older | {"model_type": "llama", "max_position_embeddings": 512}
    loaded = tf.LlamaConfig.from_dict(copy.deepcopy(file)).to_dict()
    assert not between(loaded, file)
    loaded["rope_parameters"]["rope_theta"] *= 2
    assert between(loaded, file) == ["rope_parameters.rope_theta"]


def test_a_multimodal_models_text_half_is_compared_with_the_whole():
    half = tf.AutoModelForCausalLM.from_pretrained(saved_base("qwen3.5"))
    half.config.rms_norm_eps = 0.1
    assert between(half.config.to_dict(), in_files("qwen3.5")) == ["rms_norm_eps"]


@pytest.mark.parametrize("table", ["rope_parameters", "rope_scaling"])
def test_a_servers_overrides_replace_what_its_files_say(table):
    trained = tf.LlamaConfig(**TEXT, rope_parameters=THETA | YARN).to_dict()
    assert between(trained, in_files("llama"))
    assert not between(trained, overridden(in_files("llama"), {table: YARN}))
    other = overridden(in_files("llama"), {table: YARN | {"factor": 2.0}})
    assert between(trained, other) == ["rope_parameters.factor"]


def test_an_override_of_a_part_keeps_the_rest_of_that_part():
    served = overridden(in_files("llava"), {"text_config": {"rope_parameters": YARN}})
    settings = effective_config(served)
    assert settings["rope_parameters.rope_type"] == "yarn"
    assert settings["rope_parameters.rope_theta"] == 1e4 and settings["num_hidden_layers"] == 2
