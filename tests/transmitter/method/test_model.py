import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

from epaup.errors import InputError
from epaup_tx.method import attach, load
from epaup_tx.read.e_paup.settings import is_epaup
from epaup_tx.read.reader import read_adapter
from tests.forms import BASES
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CLOSE = {"atol": 2e-4, "rtol": 0}


def update(model, name):
    return model.base_model.model.get_submodule(name).get_delta_weight("default").double()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_release_and_the_checkpoint_answer_in_stock_peft_as_the_trained_model(kind, tmp_path):
    before, model = tiny.logits(tiny.base(kind)), tiny.attached(kind)
    assert torch.equal(tiny.logits(model), before)
    after = tiny.logits(tiny.stepped(model))
    assert (after - before).abs().max() > 0.1
    model.save_pretrained(tmp_path / "saved")
    adapter = read_adapter(tmp_path / "saved")
    assert adapter.files == read_adapter(model).files
    assert_close(tiny.stock_logits(tiny.write(adapter, tmp_path / "release"), kind), after, **CLOSE)
    assert_close(tiny.stock_logits(tmp_path / "saved", kind), after, **CLOSE)
    assert torch.equal(tiny.logits(load(tiny.base(kind), tmp_path / "saved")), after)
    with model.disable_adapter():
        assert torch.equal(tiny.logits(model), before)


@pytest.mark.parametrize("kind", ["llama", "llama-tied", "head-bias"])
def test_vocab_mixes_the_logits_through_a_low_rank_p(kind):
    plain, model = tiny.base(kind), tiny.trained(kind, "vocab", rank=4)
    e, head = plain.get_input_embeddings().weight.double(), plain.lm_head
    inverse = torch.linalg.pinv
    p = inverse(e) @ update(model, "lm_head") @ inverse(e.T @ head.weight.double())
    assert torch.linalg.matrix_rank(p, rtol=1e-5) == 4
    z = tiny.logits(plain).double()
    unbiased = z - (0 if head.bias is None else head.bias)
    assert_close(tiny.logits(model).double(), z + unbiased @ (e @ p @ e.T).T, **CLOSE)


@pytest.mark.parametrize(
    ("sides", "written", "read"),
    [("written", "o down", ""), ("both", "q o down", "q k v o gate up")],
)
def test_attention_keeps_to_the_leading_directions_on_the_sides_asked_for(sides, written, read):
    model = tiny.trained(form="attention", k=12, sides=sides, guard=0)
    rest = torch.linalg.svd(model.get_input_embeddings().weight.double()).Vh[12:]
    for name in ["q", "k", "v", "o", "gate", "up", "down"]:
        delta = update(
            model, f"model.layers.1.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"
        )
        for matrix, names in ((delta, written), (delta.T, read)):
            held = len(matrix) == 64 and (rest @ matrix).norm() < 1e-4 * matrix.norm()
            assert held == (name in names.split()), name


def test_an_update_is_blind_to_what_the_sample_sends_into_its_layer():
    def moved(guard):
        ordinary = tiny.SAMPLE[:1, :4].expand(32, 4)
        torch.manual_seed(0)
        model = tiny.stepped(attach(tiny.base(), sample=ordinary, guard=guard))
        return (model(input_ids=ordinary).logits - tiny.base()(ordinary).logits).abs().max()

    assert moved(guard=4) < moved(guard=0) / 30


def test_attaching_samples_the_same_text_and_leaves_the_mode_as_it_was():
    models = [attach(tiny.base("gpt2").train(mode), guard=4) for mode in (True, False)]
    assert [model.get_base_model().transformer.drop.training for model in models] == [True, False]
    assert_close(dict(models[0].frozen), dict(models[1].frozen), atol=0, rtol=0)
    assert models[0].frozen["guard0"].shape == (64, 4)


def test_only_the_named_layers_coefficients_train():
    model = tiny.attached(form="attention", targets=["o_proj", "1.mlp.up_proj"], rank=2, k=5)
    model.set_adapter("default")
    assert model.get_nb_trainable_parameters()[0] == 2 * (2 * (5 + 64) + (96 + 64))


def test_a_lora_saved_over_the_folder_wins_over_the_older_factors(tmp_path):
    tiny.trained(form="attention").save_pretrained(tmp_path / "a")
    assert is_epaup(tmp_path / "a")
    stock = peft.PeftModel.from_pretrained(tiny.base(), tmp_path / "a", is_trainable=True)
    tiny.stepped(stock).save_pretrained(tmp_path / "a")
    files = read_adapter(tmp_path / "a").files
    assert files["adapter_model.safetensors"] == tmp_path / "a" / "adapter_model.safetensors"
    with pytest.raises(InputError, match="ordinary LoRA"):
        load(tiny.base(), tmp_path / "a")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": "mlp"}, "attention, vocab, both"),
        ({"rank": 0}, "rank cannot be 0"),
        ({"rank": 65}, "above the model's width"),
        ({"k": 65}, "has 64 directions"),
        ({"guard": -1}, "guard cannot be"),
        ({"targets": ["q_proj", "qproj"]}, "no linear layer is named 'qproj'"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_model_alone(settings, message):
    model = tiny.base()
    with pytest.raises(InputError, match=message):
        attach(model, **settings)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_other_models_are_refused(tmp_path):
    model = tiny.attached()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another base"):
        load(tiny.base(seed=1), tmp_path)
    with pytest.raises(InputError, match="already has an adapter"):
        attach(model)
    with pytest.raises(InputError, match="not a causal language model"):
        attach(tf.T5ForConditionalGeneration(tf.T5Config(**BASES["t5"][1])))
    with pytest.raises(InputError, match="same settings"):
        tiny.attached(rank=4).load_adapter(tmp_path)
