"""What a trainer changes in memory is carried into the release, or refused for that cause."""

import shutil
import sys
import types

import peft
import pytest
import torch
import transformers as tf
from peft.helpers import rescale_adapter_scale
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from epaup.base.fingerprint import FINGERPRINT_FILE, TrainedOn
from epaup.base.fit import fit
from epaup.base.view import describe_visible
from epaup.errors import BaseMismatchError, InputError
from epaup.lora import PREFIX
from epaup.system.progress import silent
from epaup_tx.read.reader import Reader, read_adapter
from tests.architectures import ARCHITECTURES, saved_base
from tests.forms import imitate_training, lora
from tests.loras import config_of, save
from tests.system.trainer_moves import layers
from tests.transmitter.method import tiny
from tests.transmitter.read.test_live import adapted, take, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def check_base(adapter, folder):
    identity = adapter.live_base
    trained_on = TrainedOn(identity.base.SerializeToString(), identity.files[FINGERPRINT_FILE])
    fit(describe_visible(str(folder)), None, trained_on)


def assert_served_as_it_is(adapter, model, folder, kind="llama"):
    """By stock PEFT, on the base's files."""
    check_base(adapter, tiny.saved(kind))
    assert_close(
        tiny.stock_logits(save(adapter, folder), kind), tiny.logits(model), atol=1e-4, rtol=0
    )


def without_files(load, source, tmp_path):
    """As a model from a `cache_dir` of its own is."""
    model = load(shutil.copytree(source, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    return model


MODELS = {
    "lora": adapted,
    "rslora": lambda: adapted(use_rslora=True, rank_pattern={"v_proj": 3}),
    "dora": lambda: adapted(use_dora=True),
    "pissa": lambda: adapted(init_lora_weights="pissa"),
    "experts": lambda: adapted("experts", target_parameters=EXPERTS),
    "e-paup": tiny.trained,
}


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_is_served_at_its_own_scale(name, tmp_path):
    model, reader = MODELS[name](), Reader()
    take(reader, model)
    layers(model)[0].scale_layer(0.3)
    layers(model)[-1].set_scale("default", -2)
    kind = "experts" if name == "experts" else "llama"
    assert_served_as_it_is(take(reader, model), model, tmp_path, kind)


def test_one_scale_for_all_layers_stays_one_alpha_and_is_that_of_the_snapshot():
    model, reader = adapted(r=4, lora_alpha=8), Reader()
    with rescale_adapter_scale(model, 1.5):
        taken = reader.snapshot(model, None, silent)
    assert config_of(take(reader, model))["lora_alpha"] == 8
    config = config_of(taken.finish(silent))
    assert (repr(config["lora_alpha"]), config["alpha_pattern"]) == ("12", {})


def test_scales_that_no_config_states_are_refused():
    model = adapted()
    with rescale_adapter_scale(model, 0), pytest.raises(InputError, match="scale is 0"):
        read_adapter(model)
    model = peft.get_peft_model(tiny.base(), peft.AdaLoraConfig(total_step=9))
    with rescale_adapter_scale(model, 2), pytest.raises(InputError, match="has the scale 16"):
        read_adapter(model)


def on_an_earlier_adapter(config, tmp_path):
    adapted(r=2).save_pretrained(tmp_path / "earlier")
    model = peft.get_peft_model(
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "earlier"), config
    )
    imitate_training(model, torch.float32)
    return model


def test_layers_are_served_though_the_config_lacks_them_or_has_more(tmp_path):
    model = on_an_earlier_adapter(lora(["o_proj"]), tmp_path)
    attention = model.model.model.layers[0].self_attn
    attention.o_proj = attention.o_proj.base_layer
    assert_served_as_it_is(read_adapter(model), model, tmp_path / "both")


@pytest.mark.parametrize(
    "config",
    [
        lora(["o_proj"], use_dora=True),
        peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_an_earlier_adapter_of_another_kind_is_named(config, tmp_path):
    with pytest.raises(InputError, match="another adapter called 'default'"):
        read_adapter(on_an_earlier_adapter(config, tmp_path))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_merged_adapter_asks_for_the_base_without_it(kind, dtype, tmp_path):
    model = adapted(kind, targets=["c_attn" if kind == "gpt2" else "up_proj"])
    unmerged = read_adapter(model)
    model.merge_adapter()
    assert take(Reader(), model, dtype).live_base == unmerged.live_base
    assert_served_as_it_is(read_adapter(model), model, tmp_path, kind)
    imitate_training(model, torch.float32)  # Which does not reach the merged weights.
    with pytest.raises(BaseMismatchError):
        check_base(read_adapter(model), tiny.saved(kind))


@pytest.mark.parametrize("init", [True, "pissa", "olora"])
def test_a_base_with_an_earlier_merge_is_told_from_the_original(init):
    model = peft.get_peft_model(adapted().merge_and_unload(), lora(init_lora_weights=init))
    imitate_training(model, torch.float32)
    for _ in range(2):
        with pytest.raises(BaseMismatchError, match="q_proj"):
            check_base(read_adapter(model), tiny.saved())
        model.merge_adapter()


@pytest.mark.parametrize("has_files", [True, False])
@pytest.mark.parametrize("rate", [1e-4, 2e-3])
def test_the_rounding_of_many_merges_passes_but_one_that_stays_does_not(rate, has_files, tmp_path):
    torch.manual_seed(0)
    folder, load = tiny.saved(dtype=torch.bfloat16), tf.AutoModelForCausalLM.from_pretrained
    base = load(folder) if has_files else without_files(load, folder, tmp_path)
    model, reader = peft.get_peft_model(base, lora("all-linear")), Reader()
    first, weight = take(reader, model).live_base, layers(model)[0].base_layer.weight
    before = weight.clone()
    for step in range(1, 301):
        for layer in layers(model):
            factor = layer.lora_B["default"].weight.data
            factor += rate * torch.randn_like(factor)
            layer.merge()
            layer.unmerge()
        if step % 50 == 0:
            assert take(reader, model).live_base == first
    assert not torch.equal(weight, before)
    if has_files:
        assert read_adapter(model).live_base == first
    for layer in layers(model):
        layer.base_layer.weight.data += layer.get_delta_weight("default")
    with pytest.raises(BaseMismatchError):
        check_base(take(reader, model), folder)


@pytest.mark.parametrize("name", ["llama", "llama-tied", "gpt2", "llama-reward", "bert-classifier"])
@pytest.mark.parametrize("tokens", [128, 132])
def test_the_vocabulary_ships_if_it_grew_though_no_files_say_so(name, tokens, tmp_path):
    architecture = ARCHITECTURES[name]
    base = without_files(architecture.load, saved_base(name), tmp_path)
    if tokens != 128:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(base, lora(architecture.targets, task_type=architecture.task))
    rows = {len(tensor) for tensor in tensors_of(read_adapter(model)).values()}
    assert (tokens in rows) == (tokens != 128)


def test_a_bias_that_grew_with_the_vocabulary_is_not_held_against_the_base():
    base = ARCHITECTURES["bart"].load(saved_base("bart"))
    base.resize_token_embeddings(132, mean_resizing=False)
    check_base(read_adapter(peft.get_peft_model(base, lora(task_type=None))), saved_base("bart"))


def test_a_token_that_was_written_ships_and_between_steps_costs_one(tmp_path):
    model, reader = adapted(), Reader()
    take(reader, model)
    model.get_input_embeddings().weight.data[tiny.IDS[0, 0]] = 0.5
    assert_served_as_it_is(read_adapter(model), model, tmp_path / "first")
    with pytest.raises(InputError, match=r"rows of the base's model\.embed_tokens\.weight"):
        take(reader, model)
    assert_served_as_it_is(take(reader, model), model, tmp_path / "next")


def test_a_token_that_is_written_between_steps_is_seen_without_files(tmp_path):
    base = without_files(tf.AutoModelForCausalLM.from_pretrained, tiny.saved(), tmp_path)
    model, reader = peft.get_peft_model(base, lora()), Reader()
    take(reader, model)
    base.lm_head.weight.data[127] = 0.5
    with pytest.raises(InputError, match=r"rows of the base's lm_head\.weight"):
        take(reader, model)
    assert_close(tensors_of(take(reader, model))[f"{PREFIX}lm_head.weight"], base.lm_head.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_decays_is_not_taken_for_drift_under_a_large_update(dtype):
    folder = tiny.saved(dtype=dtype)
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folder), lora())
    imitate_training(model, torch.float32)
    layers(model)[0].base_layer.weight.data *= 0.95
    with pytest.raises(BaseMismatchError, match="q_proj"):
        check_base(read_adapter(model), folder)


def drop_a_layer(base):
    del base.model.layers[1]


def add_a_bias(base):
    base.model.layers[1].mlp.down_proj.bias = torch.nn.Parameter(torch.ones(64), False)


EDITS = {
    "down_proj.bias is present, where .* absent": add_a_bias,
    "model.norm is Identity": lambda base: setattr(base.model, "norm", torch.nn.Identity()),
    "number of model.layers is 1": drop_a_layer,
    "act_fn is ReLU": lambda base: setattr(base.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "is_causal is False": lambda base: setattr(base.model.layers[1].self_attn, "is_causal", False),
    "variance_epsilon is 1e-06, where .* 0.1": lambda b: setattr(b.config, "rms_norm_eps", 0.1),
    "buffer model.rotary_emb.inv_freq": lambda base: base.model.rotary_emb.inv_freq.data.div_(2),
}


@pytest.mark.parametrize("cause", EDITS)
def test_modules_that_are_not_as_their_config_says_are_refused(cause):
    model, reader = adapted(), Reader()
    take(reader, model)
    EDITS[cause](model.get_base_model())
    for each in (reader, Reader()):
        with pytest.raises(InputError, match=cause):
            take(each, model)


def test_a_module_that_is_saved_whole_is_judged_by_its_copy():
    model = adapted(modules_to_save=["model.norm"])
    norm = model.model.model.norm
    norm.original_module.variance_epsilon = 0.1
    read_adapter(model)
    norm.modules_to_save["default"].variance_epsilon = 0.2
    with pytest.raises(InputError, match=r"model\.norm\.variance_epsilon is 0\.2"):
        read_adapter(model)


def test_rope_that_follows_the_inputs_length_or_was_rounded_passes():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    base = tiny.base(rope_parameters=rope, max_position_embeddings=4).bfloat16()
    model, reader = peft.get_peft_model(base, lora()), Reader()
    first = take(reader, model).live_base
    tiny.logits(model)
    assert not torch.equal(base.model.rotary_emb.inv_freq, base.model.rotary_emb.original_inv_freq)
    assert take(reader, model).live_base == first


@pytest.mark.parametrize(
    ("layout", "is_reordered"),
    [("no Unsloth", False), ("rank_major", False), ("grouped_by_expert", True), (None, True)],
)
def test_unsloths_own_code_says_how_its_live_experts_run(layout, is_reordered, monkeypatch):
    model = adapted("experts", target_parameters=EXPERTS)
    plain = tensors_of(read_adapter(model))
    module = type(model.get_base_model()).__module__
    model.active_peft_config.auto_mapping = {"parent_library": module, "unsloth_fixed": True}
    patches = types.SimpleNamespace()
    if layout:
        detail = {"parameters": {"gate_up_proj": {"lora_B_layout": layout}}}
        patches.fused_expert_lora_layout = lambda model, adapter: detail
    if layout != "no Unsloth":
        monkeypatch.setitem(sys.modules, "unsloth_zoo.temporary_patches.moe_utils", patches)
    found = tensors_of(read_adapter(model))
    assert any(not torch.equal(found[key], plain[key]) for key in plain) == is_reordered


class NoReading(TorchFunctionMode):
    """Fails at each call that would wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "item", "cpu", "__bool__", "__float__", "equal")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_no_value_though_the_model_has_changed(name):
    model, reader = MODELS[name](), Reader()
    take(reader, model)
    layers(model)[0].scale_layer(2)
    model.config.use_cache = False
    model.model.model.norm.weight.data += 1
    with NoReading():
        taken = reader.snapshot(model, None, silent)
    model.model.model.norm.weight.data -= 1
    with pytest.raises(BaseMismatchError, match=r"model\.norm\.weight differs"):
        check_base(taken.finish(silent), model.name_or_path)
