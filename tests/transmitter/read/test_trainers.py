"""Exports of other trainers, laid out as their own source writes them."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from epaup.errors import InputError
from epaup.lora import CONFIG, PREFIX, WEIGHTS
from epaup_tx.read.reader import read_adapter
from tests.forms import LLAMA, form, imitate_training, lora
from tests.loras import config_of, save

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = {"input_ids": torch.tensor([[3, 5, 7, 9, 40]]), "use_cache": False}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def saved_base(kind, folder, **config):
    torch.manual_seed(0)
    kind(kind.config_class(**config)).save_pretrained(folder)
    return lambda: kind.from_pretrained(folder).eval().requires_grad_(False)


def write(folder, config, tensors, name=WEIGHTS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config))
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / name)
    return folder


@torch.no_grad()
def assert_peft_answers_as(trained, base, adapter, out, inputs=TEXT):
    expected = trained.eval()(**inputs).logits
    assert (expected - base()(**inputs).logits).abs().max() > 0.01
    loaded = peft.PeftModel.from_pretrained(base(), str(save(adapter, out)))
    torch.testing.assert_close(loaded.eval()(**inputs).logits, expected, atol=2e-5, rtol=0)


class TinkerExport:
    """Random factors under Tinker's names, each also added to the weight that it stands for."""

    def __init__(self):
        self.tensors = {}

    def adapt(self, name, weight, shared=""):
        *experts, outputs, inputs = weight.shape
        a = 0.1 * torch.randn(*([1] if shared == "A" else experts), 4, inputs)
        b = 0.1 * torch.randn(*([1] if shared == "B" else experts), outputs, 4)
        weight += 2 * b @ a
        self.tensors |= {f"{PREFIX}{name}.lora_A.weight": a, f"{PREFIX}{name}.lora_B.weight": b}

    def write(self, folder):
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
        config |= {"target_modules": "all-linear", "base_model_name_or_path": None}
        return write(folder, config, self.tensors)


def test_tinkers_head_and_stacked_experts_are_converted(tmp_path):
    entry, export = form("moe-experts"), TinkerExport()
    merged = entry.load_base().requires_grad_(False)
    export.adapt("model.unembed_tokens", merged.lm_head.weight)
    for number, layer in enumerate(merged.model.layers):
        name, experts = f"model.layers.{number}", layer.mlp.experts
        gate, up = experts.gate_up_proj.chunk(2, dim=1)
        export.adapt(f"{name}.self_attn.q_proj", layer.self_attn.q_proj.weight)
        export.adapt(f"{name}.mlp.experts.w1", gate, shared="A")
        export.adapt(f"{name}.mlp.experts.w3", up, shared="A")
        export.adapt(f"{name}.mlp.experts.w2", experts.down_proj, shared="B")
    folder = export.write(tmp_path / "tinker")
    with pytest.raises(InputError, match=r"Tinker's layers(?s:.*)give --base"):
        read_adapter(folder)
    with pytest.raises(InputError, match="Tinker's experts cannot be converted for a 'llama'"):
        read_adapter(folder, str(form("lora-fp32").base))
    adapter = read_adapter(folder, str(entry.base))
    assert_peft_answers_as(merged, entry.load_base, adapter, tmp_path / "out")


def test_tinkers_three_projections_become_qwens_one(tmp_path):
    text = LLAMA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    kind = tf.Qwen3_5ForConditionalGeneration
    base = saved_base(kind, tmp_path / "base", text_config=text, vision_config=vision)
    merged, export = base(), TinkerExport()
    first, second = merged.model.language_model.layers
    parts = first.linear_attn.in_proj_qkv.weight.split([16, 16, 32])
    for letter, part in zip("qkv", parts, strict=True):
        export.adapt(f"model.layers.0.linear_attn.in_proj_{letter}", part)
    export.adapt("model.layers.1.mlp.down_proj", second.mlp.down_proj.weight)
    adapter = read_adapter(export.write(tmp_path / "tinker"), str(tmp_path / "base"))
    assert_peft_answers_as(merged, base, adapter, tmp_path / "out")


LIBRARY = "transformers.models.qwen3_moe.modeling_qwen3_moe"
UNSLOTH = {"parent_library": LIBRARY, "unsloth_fixed": True}
DETAIL = {"parameters": {"gate_up_proj": {"lora_B_layout": "grouped_by_expert"}}}


@pytest.mark.parametrize(
    ("marks", "stored_as"),
    [
        ({"auto_mapping": UNSLOTH}, "by expert"),
        ({"auto_mapping": UNSLOTH | {"unsloth_fused_expert_lora": DETAIL}}, "by expert, in 3-D"),
        ({"lora_B_layout": "grouped_by_expert"}, "by expert"),
        ({"auto_mapping": UNSLOTH, "lora_B_layout": "rank_major"}, "by rank"),
    ],
)
def test_unsloths_experts_are_put_in_pefts_order(marks, stored_as, tmp_path):
    entry = form("moe-experts")
    config = json.loads((entry.path / CONFIG).read_text())
    tensors = load_file(entry.path / WEIGHTS)
    for key, b in tensors.items():
        if ".experts." in key and "lora_B" in key and stored_as != "by rank":
            by_expert = torch.stack([b[:, expert::4] for expert in range(4)], dim=1)
            tensors[key] = by_expert if "3-D" in stored_as else by_expert.flatten(1)
    adapter = read_adapter(write(tmp_path / "unsloth", config | marks, tensors))
    out = save(adapter, tmp_path / "out")
    torch.testing.assert_close(entry.stock_logits(out), entry.logits)
    assert read_adapter(out).changes == ()


@pytest.fixture
def llava(tmp_path):
    text, vision = LLAMA | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}
    config = {"text_config": text, "vision_config": vision, "image_token_index": 99}
    return saved_base(tf.LlavaForConditionalGeneration, tmp_path / "base", **config)


def test_ms_swifts_vision_weights_ship_inside_the_adapter(llava, tmp_path):
    model = peft.get_peft_model(llava(), lora(r".*language_model.*\.q_proj"))
    model.save_pretrained(tmp_path / "swift")
    towers = ("vision_tower", "multi_modal_projector")
    vision = {k: v for k, v in model.named_parameters() if any(tower in k for tower in towers)}
    for weight in vision.values():
        weight.data += 0.1 * torch.randn_like(weight)
    save_file({k: v.data for k, v in vision.items()}, tmp_path / "swift" / "vit.safetensors")
    adapter = read_adapter(tmp_path / "swift")
    assert "vit.safetensors" not in adapter.left_behind
    picture = {"input_ids": torch.tensor([[3, 99, 99, 99, 99, 5]])}
    picture["pixel_values"] = torch.randn(1, 3, 8, 8)
    assert_peft_answers_as(model, llava, adapter, tmp_path / "out", picture)


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({"lora_parameters": {"rank": 4, "scale": 3.0}}, ("lora_a", "lora_b")),
        ({"rank": 4, "alpha": 12, "scale": 3.0}, ("A", "B")),
    ],
)
def test_a_multimodal_mlx_adapter_is_nested_as_transformers_nests(settings, parts, llava, tmp_path):
    merged, a, b = llava(), 0.1 * torch.randn(64, 4), 0.1 * torch.randn(4, 32)
    merged.model.language_model.layers[1].self_attn.v_proj.weight += 3 * (a @ b).T
    layer = "language_model.model.layers.1.self_attn.v_proj"
    tensors = {f"{layer}.{parts[0]}": a, f"{layer}.{parts[1]}": b}
    folder = write(tmp_path / "mlx", settings, tensors, "adapters.safetensors")
    adapter = read_adapter(folder, str(tmp_path / "base"))
    assert_peft_answers_as(merged, llava, adapter, tmp_path / "out")


def test_an_mlx_vlm_adapter_of_unknown_scale_is_not_guessed_at(tmp_path):
    tensors = {"language_model.model.layers.0.mlp.up_proj.A": torch.ones(8, 4)}
    folder = write(tmp_path, {"rank": 4, "alpha": 16}, tensors, "adapters.safetensors")
    with pytest.raises(InputError, match="MLX-VLM scaled adapters of this form by alpha"):
        read_adapter(folder)


def test_verls_merger_gives_the_adapter_inside_its_copy_of_the_base(llava, tmp_path):
    model = peft.get_peft_model(llava(), lora(exclude_modules=".*vision_tower.*"))
    imitate_training(model, torch.float32)
    # It lists the last names of the layers that it finds, and so the vision tower's too.
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}
    merged = shutil.copytree(tmp_path / "base", tmp_path / "merged")
    write(merged / "lora_adapter", config, peft.get_peft_model_state_dict(model))
    adapter = read_adapter(merged, str(tmp_path / "base"))
    assert_peft_answers_as(model, llava, adapter, tmp_path / "out")


@pytest.mark.parametrize("inner", ["pissa_converted", "converted/default"])
def test_a_trainers_own_conversion_of_pissa_is_taken_unless_it_is_stale(inner, tmp_path):
    entry, run = form("lora-fp32"), tmp_path / "run"
    model = peft.get_peft_model(entry.load_base(), lora(init_lora_weights="pissa_niter_2"))
    config = model.peft_config["default"]
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "pissa_init")
    config.init_lora_weights = "pissa_niter_2"
    imitate_training(model, torch.float32)
    model.save_pretrained(run)
    initial = str(tmp_path / "pissa_init")
    model.save_pretrained(run / inner, path_initial_model_for_weight_conversion=initial)
    adapter = read_adapter(run)
    assert (adapter.label, config_of(adapter)["r"]) == ("run", 16)
    assert_peft_answers_as(model, entry.load_base, adapter, tmp_path / "out")
    save_file({k: 2 * v for k, v in load_file(run / WEIGHTS).items()}, run / WEIGHTS)
    with pytest.raises(InputError, match="cannot be repeated exactly"):
        read_adapter(run)


def test_unsloths_randomised_pissa_is_not_taken_for_the_exact_one(tmp_path):
    model = peft.get_peft_model(form("lora-fp32").load_base(), lora(init_lora_weights="pissa"))
    model.save_pretrained(tmp_path)
    (tmp_path / "unsloth_lora_init.json").write_text('{"pissa": "unsloth_randomized_svd"}')
    with pytest.raises(InputError, match="Unsloth's randomised PiSSA"):
        read_adapter(tmp_path)


def test_early_pefts_lora_on_q_and_v_of_a_fused_layer_is_converted(tmp_path):
    entry, tensors = form("fan-in-fan-out"), {}
    merged = entry.load_base().requires_grad_(False)
    for number, block in enumerate(merged.transformer.h):
        a, b = 0.1 * torch.randn(8, 64), 0.1 * torch.randn(128, 4, 1)
        q, v = torch.nn.functional.conv1d(a, b, groups=2).chunk(2)
        block.attn.c_attn.weight += 2 * torch.cat([q, 0 * q, v]).T
        layer = f"{PREFIX}transformer.h.{number}.attn.c_attn"
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["c_attn"]}
    config |= {"enable_lora": [True, False, True], "fan_in_fan_out": True}
    adapter = read_adapter(write(tmp_path / "early", config, tensors))
    assert_peft_answers_as(merged, entry.load_base, adapter, tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["embed_tokens", "q_proj"]},
        {"targets": ["lm_head"]},
        {"targets": ".*(embed_tokens|q_proj)"},
        {"modules_to_save": ["lm_head"]},
    ],
)
def test_a_head_that_is_tied_to_the_embedding_needs_no_target(options, tmp_path):
    base = saved_base(tf.LlamaForCausalLM, tmp_path / "base", **LLAMA, tie_word_embeddings=True)
    model = peft.get_peft_model(base(), lora(ensure_weight_tying=True, **options))
    imitate_training(model, torch.float32)
    model.save_pretrained(tmp_path / "tied")
    assert_peft_answers_as(model, base, read_adapter(tmp_path / "tied"), tmp_path / "out")


@pytest.mark.parametrize("kind", [tf.Qwen2ForCausalLM, tf.Qwen3ForCausalLM, tf.LlamaForCausalLM])
def test_torchtunes_copy_for_peft_is_taken_only_for_a_family_that_it_suits(kind, tmp_path):
    base = saved_base(kind, tmp_path / "base", **LLAMA | {"initializer_range": 0.2}, head_dim=16)
    model = peft.get_peft_model(base(), lora(["q_proj"]))
    imitate_training(model, torch.float32)
    own = copy = peft.get_peft_model_state_dict(model)
    # torchtune holds a Llama's rows in pairs, and parts the pairs of any family in the copy.
    parted = torch.arange(64).view(4, 8, 2).mT.flatten()
    if kind is tf.LlamaForCausalLM:
        own = {key: t[parted.argsort()] if "lora_B" in key else t for key, t in own.items()}
    else:
        copy = {key: t[parted] if "lora_B" in key else t for key, t in own.items()}
    own = {
        key.removeprefix(f"{PREFIX}model.").replace("self_", "").lower(): t
        for key, t in own.items()
    }
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}
    folder = write(tmp_path / "epoch_0", config, copy)
    torch.save(own, folder / "adapter_model.pt")
    shutil.copy(tmp_path / "base" / "config.json", folder)

    for source in (folder, folder / WEIGHTS):
        adapter = read_adapter(source, str(tmp_path / "base"))
        assert_peft_answers_as(model, base, adapter, tmp_path / "out")
        assert (adapter.files[WEIGHTS] == folder / WEIGHTS) == (kind is tf.LlamaForCausalLM)
