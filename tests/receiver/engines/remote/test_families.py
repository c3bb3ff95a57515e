"""Mixtures of experts, multimodal models and GPT-2, before each server's stand-in."""

import shutil

import numpy as np
import pytest
import transformers as tf

from epaup.errors import RefusedError
from tests.receiver.engines import families, models
from tests.receiver.engines.calls import live, rewrite

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return families.save_llava(tmp_path_factory.mktemp("base") / "llava")


def mixture(server, folder, model_type, **options):
    base = families.save_mixture(folder / "base", model_type)
    server.base = str(base)
    return models.adapter(base, folder, **{"target_modules": ["q_proj"]} | options)


@pytest.mark.parametrize(
    ("model_type", "options", "names"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, "mlp gate_proj up_proj down_proj"),
        ("qwen3_moe", {"target_parameters": [DOWN]}, "mlp gate_proj up_proj down_proj"),
        ("mixtral", {"target_parameters": [DOWN, GATE_UP]}, "block_sparse_moe w1 w3 w2"),
    ],
)
def test_each_expert_gets_its_part_of_pefts_update(
    engine, server, tmp_path, model_type, options, names
):
    model, release = mixture(server, tmp_path, model_type, **options)
    read, expected = server.updates[live(engine, release).name], families.expert_updates(model)
    block, *projections = names.split()
    for layer in (0, 1):
        gate, up, down = (
            np.stack([read[f"model.layers.{layer}.{block}.experts.{n}.{leaf}"] for n in range(3)])
            for leaf in projections
        )
        gate_up = np.concatenate([gate, up], axis=1)
        np.testing.assert_allclose(gate_up, expected.get((layer, "gate_up_proj"), 0), atol=1e-7)
        np.testing.assert_allclose(down, expected[layer, "down_proj"], atol=1e-7)


def test_the_routers_update_is_a_plain_loras(engine, server, tmp_path):
    model, release = mixture(server, tmp_path, "qwen3_moe", target_modules="all-linear")
    read, router = server.updates[live(engine, release).name], "model.layers.1.mlp.gate"
    np.testing.assert_allclose(read[router], models.updates(model)[router], atol=1e-7)


def test_shared_experts_are_plain_layers(engine, server, tmp_path):
    down = "model.layers.1.mlp.shared_experts.down_proj"
    model, release = mixture(server, tmp_path, "glm4_moe", target_modules=[down])
    read = server.updates[live(engine, release).name]
    np.testing.assert_allclose(read[down], models.updates(model)[down], atol=1e-7)


def test_experts_that_vllm_keeps_fused_are_declared_so(engine, server, tmp_path):
    release = mixture(server, tmp_path, "gpt_oss", target_parameters=[GATE_UP])[1]
    read = server.updates[live(engine, release).name]
    assert read["model.layers.0.mlp.experts.base_layer"].any()
    assert not read["model.layers.0.mlp.experts"].any()
    loads = [body for path, body in server.calls if path == engine.load_route]
    assert all(body["is_3d_lora_weight"] for body in loads)


@pytest.mark.parametrize("name", ["llama4_text", "gemma4_text-moe"])
def test_a_rearranged_family_is_refused_without_its_config(engine, server, tmp_path, name):
    base = families.save_family(tmp_path / "base", name)
    release = families.family_adapter(base, tmp_path, only="k_proj")[1]
    server.base = str(base)
    shutil.rmtree(base)
    with pytest.raises(RefusedError, match="whose config is unknown here"):
        engine.load(release)


def test_what_depends_on_a_version_that_vllm_does_not_tell_is_refused(engine, server, tmp_path):
    base = families.save_family(tmp_path / "base", "gemma3_text")
    server.base, server.faults["/version"] = str(base), (404, "Not Found")
    assert live(engine, models.adapter(base, tmp_path, target_modules=["q_proj"])[1])
    with pytest.raises(RefusedError, match="/version"):
        engine.load(models.adapter(base, tmp_path, 2, target_modules=["embed_tokens"])[1])


def test_llama_4_is_not_reordered_for_code_that_is_not_vllms_own(engine, server, tmp_path):
    base = families.save_family(tmp_path / "base", "llama4_text")
    server.base = str(base)
    server.server_info = {"vllm_config": {"model_config": {"model_impl": "transformers"}}}
    with pytest.raises(RefusedError, match="--model-impl"):
        engine.load(families.family_adapter(base, tmp_path, only="k_proj")[1])


def test_ignored_experts_are_refused(engine, server, tmp_path):
    server.ignored_modules = [".experts."]
    with pytest.raises(RefusedError, match="add experts to --lora-target-modules"):
        live(engine, mixture(server, tmp_path, "qwen3_moe", target_modules="all-linear")[1])


def test_experts_of_another_width_are_refused(engine, server, tmp_path):
    release = mixture(server, tmp_path, "qwen3_moe", target_parameters=[GATE_UP])[1]
    rewrite(release, lambda key, t: (key, t[:, :16] if "experts.lora_A" in key else t))
    with pytest.raises(RefusedError, match="3 experts of width 16, but"):
        engine.load(release)


def test_a_layer_that_the_base_lacks_is_refused(engine, server, tmp_path):
    release = mixture(server, tmp_path, "qwen3_moe")[1]
    with pytest.raises(RefusedError, match=r"layers\.2\.self_attn\.q_proj, which .* lacks"):
        engine.load(rewrite(release, lambda key, t: (key.replace("layers.1", "layers.2"), t)))


def test_experts_saved_one_by_one_are_completed_with_zeros(engine, server, tmp_path):
    def to_expert(key, tensor):
        key = key.replace("self_attn.q_proj", "mlp.experts.1.up_proj")
        return key, tensor[:20] if "lora_B" in key else tensor

    release = rewrite(mixture(server, tmp_path, "qwen3_moe")[1], to_expert)
    read = server.updates[live(engine, release).name]
    assert read["model.layers.0.mlp.experts.1.up_proj"].any()
    assert read["model.layers.0.mlp.experts.1.down_proj"].tolist() == [[0] * 20] * 32


@pytest.mark.parametrize(
    ("kind", "targets"), [("vllm", ["q_proj", "v_proj"]), ("sglang", ["o_proj", "fc1"])]
)
def test_a_tower_that_was_never_trained_is_left_out(engine, server, llava, tmp_path, targets):
    server.base = str(llava)
    model, release = families.llava_adapter(llava, tmp_path, trains_tower=False, targets=targets)
    read = server.updates[live(engine, release).name]
    expected = {name: update for name, update in models.updates(model).items() if update.any()}
    assert read.keys() == expected.keys()
    for name, update in read.items():
        np.testing.assert_allclose(update, expected[name], atol=1e-7)


@pytest.mark.parametrize("kind", ["sglang"])
def test_a_trained_tower_never_reaches_sglang(engine, server, llava, tmp_path):
    server.base = str(llava)
    with pytest.raises(RefusedError, match=r"vision_tower.*outside the language model"):
        engine.load(families.llava_adapter(llava, tmp_path)[1])
    assert not any(body for _, body in server.calls)


def test_a_trained_tower_is_proven_with_an_image(engine, server, llava, tmp_path):
    server.base, server.ignored_modules = str(llava), ["vision_tower"]
    release = families.llava_adapter(llava, tmp_path)[1]
    with pytest.raises(RefusedError, match="--enable-tower-connector-lora"):
        live(engine, release)
    server.ignored_modules = []
    read = server.updates[live(engine, release).name]
    assert "model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj" in read


def test_gpt2s_transposed_layers_fit_whatever_the_config_says(engine, server, tmp_path):
    config = tf.GPT2Config(vocab_size=128, n_embd=32, n_layer=1, n_head=2)
    tf.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    server.base = str(tmp_path / "gpt2")
    release = models.adapter(server.base, tmp_path, target_modules=["c_attn", "lm_head"])[1]
    assert live(engine, release)
    rewrite(release, lambda key, t: (key, t[:64] if "c_attn.lora_B" in key else t))
    with pytest.raises(RefusedError, match=r"c_attn is \(64, 32\), but \(96, 32\)"):
        engine.load(release)


def test_a_server_that_only_embeds_is_probed_by_its_vectors(engine, server, base, tmp_path):
    server.pools, server.ignored_modules = True, ["up_proj"]
    model, release = families.embedding_adapter(base, tmp_path)
    with pytest.raises(RefusedError, match="up_proj it answers"):
        live(engine, release)
    server.ignored_modules = []
    read = server.updates[live(engine, release).name]
    assert read.keys() == {f"model.{name}" for name in models.updates(model)}
    (release.path / "modules.json").write_text("[]")
    with pytest.raises(RefusedError, match="sentence-transformers modules"):
        engine.load(release)
