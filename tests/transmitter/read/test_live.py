"""Snapshots of a live model: what ships, and what is worked out only once."""

import gc
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from epaup.errors import InputError
from epaup.lora import PREFIX, WEIGHTS
from epaup.system.progress import silent
from epaup_tx.read.live import plans, selection
from epaup_tx.read.reader import Reader, read_adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from tests.architectures import ARCHITECTURES, saved_base
from tests.forms import FORMS, IDS, form, imitate_training, lora
from tests.loras import config_of, save
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore")


def adapted(kind="llama", unfrozen=(), **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.base(kind), lora(**options))
    for name, weight in model.named_parameters():
        if any(part in name for part in unfrozen):
            weight.requires_grad_(True)
    imitate_training(model, torch.float32)
    return model


def tensors_of(adapter):
    return load(bytes(adapter.files[WEIGHTS]))


def take(reader, model, dtype=None):
    return reader.snapshot(model, None, silent, dtype=dtype).finish(silent)


def address(adapter):
    return np.frombuffer(adapter.files[WEIGHTS], np.uint8).ctypes.data


@pytest.fixture
def plans_made(monkeypatch):
    made = []
    select = plans.select
    monkeypatch.setattr(plans, "select", lambda *given: made.append(1) or select(*given))
    return made


@pytest.mark.parametrize(
    "name", ["dora", "bias-all", "classifier-head", "moe-experts", "ia3", "vera", "prompt-tuning"]
)
def test_each_step_holds_what_peft_would_save(name):
    entry, reader = form(name), Reader()
    model = peft.get_peft_model(entry.load_base(), FORMS[name].config)
    for _ in range(2):
        imitate_training(model, torch.float32)
        expected = peft.get_peft_model_state_dict(model)
        torch.testing.assert_close(tensors_of(take(reader, model)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
@pytest.mark.parametrize("kind", ["peft", "e-paup"])
def test_layers_that_are_wrapped_one_by_one_give_the_same_files(wrap, kind):
    model = adapted(unfrozen=["1.input_layernorm"]) if kind == "peft" else tiny.trained()
    expected = read_adapter(model)
    layers = model.model.model.layers
    layers[1] = wrap(layers[1])
    found = read_adapter(torch.compile(model))
    assert (found.files, found.live_base.files) == (expected.files, expected.live_base.files)


def test_a_trained_tensor_that_peft_passes_over_is_refused(monkeypatch):
    def all_but_the_last(*given, **options):
        return dict(list(peft.get_peft_model_state_dict(*given, **options).items())[:-2])

    monkeypatch.setattr(selection, "get_peft_model_state_dict", all_but_the_last)
    with pytest.raises(InputError, match=r"does not save .*1\.self_attn\.v_proj\.lora_A"):
        read_adapter(adapted())


def test_a_buffer_is_reused_only_when_nothing_refers_to_it(plans_made):
    model, reader = adapted(), Reader()
    first = take(reader, model)
    first_address, first_bytes = address(first), bytes(first.files[WEIGHTS])
    part = np.frombuffer(first.files[WEIGHTS], np.uint8)[8:]
    del first
    imitate_training(model, torch.float32)
    second = take(reader, model)
    assert address(second) != first_address
    assert part.tobytes() == first_bytes[8:] != second.files[WEIGHTS][8:]
    del part
    with torch.inference_mode():
        assert address(take(reader, model)) == first_address
    assert len(plans_made) == 1


def test_a_plan_does_not_keep_its_model_alive():
    model, reader = adapted(), Reader()
    take(reader, model)
    weight = weakref.ref(model.model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def rescale(model):
    model.peft_config["default"].lora_alpha = 32
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] = 4


def unfreeze(model):
    model.model.model.norm.weight.requires_grad_(True)


def switch(model):
    model.add_adapter("mlp", lora(["up_proj"]))
    model.set_adapter("mlp")


def replace(model):
    model.delete_adapter("default")
    model.add_adapter("default", lora(["k_proj"], r=2))
    model.set_adapter("default")


@pytest.mark.parametrize("change", [rescale, unfreeze, switch, replace])
def test_a_change_of_structure_is_noticed(change, tmp_path):
    model, reader = adapted(), Reader()
    take(reader, model)
    change(model)
    imitate_training(model, torch.float32)
    served = tiny.stock_logits(save(take(reader, model), tmp_path))
    torch.testing.assert_close(served, tiny.logits(model))


def merge_in_place(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.base_layer.weight.data += layer.get_delta_weight("default")


def overwrite(model):
    with torch.no_grad():
        model.model.model.layers[1].mlp.up_proj.weight.mul_(2)


@pytest.mark.parametrize("change", [merge_in_place, overwrite])
def test_a_base_that_changes_between_steps_is_identified_again(change):
    model, reader = adapted(), Reader()
    before = take(reader, model).live_base
    change(model)
    assert take(reader, model).live_base.files != before.files


@pytest.mark.parametrize(
    ("kind", "unfrozen", "listed"),
    [
        ("llama", ["model.norm", "1.input_layernorm"], 2),
        ("llama", ["lm_head"], 1),
        ("llama", ["embed_tokens"], 0),
        ("llama-tied", ["embed_tokens", "norm"], 5),
        ("head-bias", ["lm_head.bias", "0.mlp"], 3),
        ("experts", ["mlp.gate."], 2),
    ],
)
def test_weights_that_were_unfrozen_ship(kind, unfrozen, listed, tmp_path):
    model = adapted(kind, unfrozen)
    adapter = read_adapter(model)
    assert len(config_of(adapter)["modules_to_save"] or ()) == listed
    served = tiny.stock_logits(save(adapter, tmp_path), kind)
    torch.testing.assert_close(served, tiny.logits(model))
    assert model.peft_config["default"].modules_to_save is None


def test_what_was_trained_and_cannot_ship_is_refused_by_name():
    with pytest.raises(InputError, match=r"hold model\.layers\.1\.self_attn\.q_proj\.weight,"):
        read_adapter(adapted(unfrozen=["1.self_attn.q_proj"]))
    model = tiny.attached()
    model.model.model.norm.weight.requires_grad_(True)
    with pytest.raises(InputError, match=r"hold model\.norm\.weight,"):
        read_adapter(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"targets": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [130, 131]},
    ],
)
def test_a_grown_vocabulary_ships(options, tmp_path):
    def grown():
        base = tiny.base()
        base.resize_token_embeddings(132, mean_resizing=False)
        return base

    model = peft.get_peft_model(grown(), lora(**options)).eval()
    imitate_training(model, torch.float32)
    served = peft.PeftModel.from_pretrained(grown(), save(read_adapter(model), tmp_path))
    ids = torch.tensor([[3, 128, 131]])
    torch.testing.assert_close(served(ids).logits, model(ids).logits)


def test_a_layer_that_the_bases_files_lack_ships(tmp_path):
    sizes = dict.fromkeys(("hidden_size", "pooler_hidden_size", "intermediate_size"), 32)
    config = tf.DebertaV2Config(**IDS, **sizes, num_attention_heads=2, num_hidden_layers=1)
    tf.DebertaV2ForMaskedLM(config).save_pretrained(tmp_path / "base")

    def base():
        return tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")

    model = peft.get_peft_model(base(), lora(["query_proj"], task_type="SEQ_CLS"))
    imitate_training(model, torch.float32)
    adapter = read_adapter(model)
    assert "pooler.dense" in config_of(adapter)["modules_to_save"]
    served = peft.PeftModel.from_pretrained(base(), save(adapter, tmp_path / "out"))
    torch.testing.assert_close(tiny.logits(served), tiny.logits(model))


def test_the_trained_bias_of_a_patch_embedding_brings_nothing_else():
    model = peft.get_peft_model(
        ARCHITECTURES["vit"].load(saved_base("vit")),
        lora(ARCHITECTURES["vit"].targets, task_type=None, bias="all"),
    )
    assert tensors_of(read_adapter(model)).keys() == peft.get_peft_model_state_dict(model).keys()


def test_a_batch_norm_ships_once_training_has_moved_it(tmp_path):
    def base():
        torch.manual_seed(0)
        layers = {"dense": torch.nn.Linear(8, 8), "norm": torch.nn.BatchNorm1d(8)}
        network = torch.nn.Sequential()
        for name, layer in layers.items():
            network.add_module(name, layer)
        return network

    model, reader = peft.get_peft_model(base(), lora(["dense"], task_type=None)), Reader()
    assert len(tensors_of(take(reader, model))) == 2
    inputs = torch.randn(16, 8) + 3
    model.train()(inputs)
    served = peft.PeftModel.from_pretrained(base(), save(take(reader, model), tmp_path))
    torch.testing.assert_close(served.eval()(inputs), model.eval()(inputs))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["rank-alpha-pattern", "moe-experts", "classifier-head", "dora"])
def test_a_cast_in_the_snapshot_equals_one_after_it(name, dtype):
    entry = form(name)
    model = peft.PeftModel.from_pretrained(entry.load_base(), str(entry.path))
    snapshot = Reader().snapshot(model, None, silent, dtype=dtype)
    assert snapshot.is_cast
    cast, later = snapshot.finish(silent), reduce_adapter(read_adapter(model), Budget(dtype=dtype))
    assert (cast.files, cast.changes) == (later.files, later.changes)
    assert cast.error == pytest.approx(later.error, rel=0.3)


def test_the_error_of_a_cast_is_estimated_from_a_part_of_a_large_adapter():
    torch.manual_seed(0)
    base = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(20)))
    targets = [str(place) for place in range(20)]
    model = peft.get_peft_model(base, lora(targets, task_type=None, init_lora_weights=False))
    cast = take(Reader(), model, "bfloat16")
    exact, rounded = tensors_of(read_adapter(model)), tensors_of(cast)

    def updates(tensors):
        pairs = [[tensors[f"{PREFIX}{t}.lora_{s}.weight"].double() for s in "BA"] for t in targets]
        return torch.stack([b @ a for b, a in pairs])

    error = (updates(rounded) - updates(exact)).norm() / updates(exact).norm()
    assert cast.error == pytest.approx(error.item(), rel=0.1)


def test_pissa_is_converted_before_it_is_cast():
    model = adapted(init_lora_weights="pissa")
    assert not Reader().snapshot(model, None, silent, dtype="bfloat16").is_cast


def test_values_that_overflow_a_cast_are_refused():
    model = adapted()
    model.model.model.layers[1].self_attn.v_proj.lora_B["default"].weight.data[-1, -1] = 1e6
    with pytest.raises(InputError, match=r"1\.self_attn\.v_proj\.lora_B\.weight do not fit"):
        take(Reader(), model, "float16")
