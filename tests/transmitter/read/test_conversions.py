import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from epaup.errors import InputError
from epaup.formats.safetensors import read_layout, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.read.reader import read_adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from tests.forms import LLAMA, form, imitate_training, lora
from tests.loras import config_of, save

pytestmark = pytest.mark.filterwarnings("ignore")


def trained(entry, config, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(entry.load_base(), config, **options)
    imitate_training(model, torch.float32)
    return model.eval()


def assert_same(entry, adapter, model, folder):
    expected = model(**entry.inputs).logits
    assert (expected - entry.load_base()(**entry.inputs).logits).abs().max() > 0.01
    torch.testing.assert_close(
        entry.stock_logits(save(adapter, folder)), expected, atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("method", ["pissa", "olora"])
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("lora-fp32", {"targets": "all-linear"}),
        ("lora-fp32", {"use_rslora": True, "rank_pattern": {"v_proj": 3}}),
        ("lora-fp32", {"use_dora": True, "alpha_pattern": {"q_proj": 5}}),
        ("fan-in-fan-out", {"targets": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_initialisation_that_rewrote_the_base_is_undone(method, base, options, tmp_path):
    entry = form(base)
    model = trained(entry, lora(init_lora_weights=method, **options))
    model.save_pretrained(tmp_path / "saved")
    adapter = read_adapter(tmp_path / "saved")
    assert config_of(adapter)["init_lora_weights"] is True
    assert_same(entry, adapter, model, tmp_path / "out")


def test_a_live_model_is_a_stable_snapshot(tmp_path):
    entry = form("lora-fp32")
    config = lora("all-linear", rank_pattern={"1.self_attn.v_proj": 2, ".*v_proj": 4})
    model = trained(entry, config, adapter_name="support")
    first = read_adapter(model)
    assert_same(entry, first, model, tmp_path)
    assert list(config_of(first)["rank_pattern"]) == ["1.self_attn.v_proj", ".*v_proj"]
    assert config_of(first)["target_modules"] == sorted(config_of(first)["target_modules"])
    imitate_training(model, torch.float32)
    second = read_adapter(torch.nn.DataParallel(model))
    assert first.files[WEIGHTS] == (tmp_path / WEIGHTS).read_bytes() != second.files[WEIGHTS]
    assert first.files[CONFIG] == second.files[CONFIG]
    assert read_layout(first.files[WEIGHTS]) == read_layout(second.files[WEIGHTS])


@pytest.mark.parametrize(
    "name",
    ["lora-bf16", "dora", "added-tokens", "embedding-lora", "trainable-tokens", "prompt-tuning"],
)
def test_a_live_model_of_any_form_keeps_its_logits(name, tmp_path):
    entry = form(name)
    model = peft.PeftModel.from_pretrained(entry.load_base(resize=True), str(entry.path))
    torch.testing.assert_close(
        entry.stock_logits(save(read_adapter(model), tmp_path)), entry.logits
    )


def test_a_grown_vocabulary_ships_with_a_live_model(tmp_path):
    base = form("lora-fp32").load_base()
    base.resize_token_embeddings(140, mean_resizing=False)
    tensors = read_layout(read_adapter(peft.get_peft_model(base, lora())).files[WEIGHTS]).tensors
    assert tensors["base_model.model.model.embed_tokens.weight"].shape == (140, 64)


def test_an_adapter_added_by_transformers_is_read(tmp_path):
    entry = form("lora-fp32")
    model = entry.load_base()
    model.add_adapter(lora(init_lora_weights=False))
    assert_same(entry, read_adapter(model), model, tmp_path)


def test_tensors_with_a_config_are_read(tmp_path):
    entry = form("lora-fp32")
    model = trained(entry, lora())
    config = model.peft_config["default"]
    raw = {key: value for key, value in model.state_dict().items() if "lora_" in key}
    arrays = {key: value.numpy() for key, value in peft.get_peft_model_state_dict(model).items()}
    assert read_adapter((raw, config)).files == read_adapter((arrays, config.to_dict())).files
    assert_same(entry, read_adapter((raw, config)), model, tmp_path)
    with pytest.raises(InputError, match="does not explain"):
        read_adapter((model.state_dict(), config))
    with pytest.raises(InputError, match="a LlamaForCausalLM is not an adapter"):
        read_adapter(entry.load_base())


def mlx_folder(folder, entry, tensors, **settings):
    config = {"model": str(entry.base), "num_layers": 1, "iters": 100, **settings}
    config["lora_parameters"] = {"rank": 4, "dropout": 0.0, "scale": 20.0}
    (folder / CONFIG).write_text(json.dumps(config))
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        (folder / name).write_bytes(write_tensors(tensors, {"format": "mlx"}))
    return folder


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_mlx_folder_computes_what_mlx_does(kind, tmp_path):
    entry, rng, tensors = form("lora-fp32"), np.random.default_rng(0), {}
    fused = entry.load_base().requires_grad_(False)
    for name in ("model.layers.1.self_attn.q_proj", "model.layers.1.mlp.down_proj"):
        weight = fused.get_submodule(name).weight.numpy()
        a, b = (rng.normal(0, 0.03, s).astype("f4") for s in ((weight.shape[1], 4), (4, 64)))
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        weight += 20 * b.T @ a.T
        if kind == "dora":
            tensors[f"{name}.m"] = rng.uniform(0.1, 0.3, 64).astype("f4")
            weight *= (tensors[f"{name}.m"] / np.linalg.norm(weight, axis=1))[:, None]
    adapter = read_adapter(mlx_folder(tmp_path, entry, tensors, fine_tune_type=kind))
    assert adapter.left_behind == ("0000100_adapters.safetensors",)
    assert_same(entry, adapter, fused, tmp_path / "out")


def test_mlx_layers_that_peft_lacks_are_refused(tmp_path):
    experts = {"model.layers.1.mlp.switch_mlp.up_proj.lora_a": np.zeros((2, 4, 64), "f4")}
    with pytest.raises(InputError, match="no exact counterpart"):
        read_adapter(mlx_folder(tmp_path, form("lora-fp32"), experts))


def rotated_scores(q, k, interleaved):
    """Each head's score for a query three places after a key, under either layout of RoPE."""
    q, k = q.view(4, 16), k.view(2, 16).repeat_interleave(2, 0)
    q, k = (
        torch.complex(*(x.view(4, 8, 2).unbind(2) if interleaved else x.chunk(2, 1)))
        for x in (q, k)
    )
    return (q * torch.exp(3j * 0.5 ** torch.arange(8)) * k.conj()).real.sum(1)


@pytest.mark.parametrize(("family", "interleaved"), [("llama", True), ("qwen2", False)])
def test_torchtunes_keys_keep_their_attention_scores(family, interleaved, tmp_path):
    base = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **LLAMA | {"num_hidden_layers": 1})
    )
    base.save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    shapes = {"attn.q_proj": (64, 64), "attn.k_proj": (32, 64), "mlp.w2": (64, 96)}
    tensors, updates = {}, {}
    for name, (outputs, inputs) in shapes.items():
        a, b = torch.randn(4, inputs), torch.randn(outputs, 4)
        tensors |= {f"layers.0.{name}.lora_a.weight": a, f"layers.0.{name}.lora_b.weight": b}
        updates[name] = 6 / 4 * b @ a
    (folder := tmp_path / "epoch_0").mkdir()
    torch.save(tensors, folder / "adapter_model.pt")
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "k_proj", "w2"]}
    (folder / CONFIG).write_text(json.dumps(config | {"peft_type": "LORA"}))
    with pytest.raises(InputError, match="give --base"):
        read_adapter(folder)
    converted = save(read_adapter(folder, str(tmp_path / "base")), tmp_path / "out")
    layer = peft.PeftModel.from_pretrained(base, str(converted)).model.model.layers[0]
    q, k, down = (
        module.get_delta_weight("default").detach()
        for module in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.mlp.down_proj)
    )
    x = torch.randn(64) / 20
    expected = rotated_scores(updates["attn.q_proj"] @ x, updates["attn.k_proj"] @ x, interleaved)
    torch.testing.assert_close(rotated_scores(q @ x, k @ x, False), expected)
    torch.testing.assert_close(down, updates["mlp.w2"])


@pytest.mark.parametrize(
    "name",
    [
        "lora_unet_mid_block_attentions_0_proj_in.lora_down.weight",
        "unet.mid_block.attentions.0.proj_in.lora.down.weight",
        "transformer.single_transformer_blocks.0.attn.to_q.lora_A.weight",
    ],
)
def test_an_image_lora_ships_unchanged(name, tmp_path):
    file = tmp_path / "watercolour.safetensors"
    file.write_bytes(write_tensors({name: np.ones((4, 8), "f2")}))
    for source in (file, tmp_path):
        adapter = read_adapter(source)
        assert (adapter.files, adapter.label) == ({file.name: file}, "watercolour")
    with pytest.raises(InputError, match="not a PEFT adapter"):
        reduce_adapter(adapter, Budget(max_error=0.1))


def test_weights_with_no_config_are_not_guessed_at(tmp_path):
    shutil.copy(form("lora-fp32").path / WEIGHTS, tmp_path / "mine.safetensors")
    with pytest.raises(InputError, match=r"adapter_config\.json is missing"):
        read_adapter(tmp_path / "mine.safetensors")
