import peft
import pytest
import torch
from torch.testing import assert_close

from epaup.errors import InputError
from epaup_tx.method import RCRA, Replay
from epaup_tx.method import replay as replay_module
from epaup_tx.method.sample import write_sample
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ONE_TEXT = tiny.SAMPLE[:1]


def plain_lora(kind="llama", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options)
    return peft.get_peft_model(tiny.base(kind), config)


def divergence(model, ids, kind="llama"):
    """By torch's own formula, from a base that has never had an adapter."""
    with torch.no_grad():
        base = tiny.base(kind)(input_ids=ids).logits.flatten(0, 1).log_softmax(1)
    adapted = model.eval()(input_ids=ids).logits.flatten(0, 1).log_softmax(1)
    return torch.nn.functional.kl_div(adapted, base, reduction="batchmean", log_target=True)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_term_is_the_divergence_from_the_base_of_an_adapter_that_is_already_trained(
    kind, monkeypatch
):
    monkeypatch.setattr(replay_module, "_LIKELIEST", tiny.VOCAB)
    model = tiny.trained(kind)
    replay = Replay(model.train(), 2, sample=tiny.SAMPLE[:2])
    found = [replay.term() for _ in range(3)]
    assert model.training
    expected = [2 * divergence(model, tiny.SAMPLE[[row]], kind) for row in (0, 1, 0)]
    assert expected[0] > 1e-3
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
    gradients = (torch.autograd.grad(term[0], trainable(model)) for term in (found, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-2)


def test_the_unlikely_tokens_count_as_one(monkeypatch):
    monkeypatch.setattr(replay_module, "_LIKELIEST", 5)
    model = tiny.stepped(plain_lora())
    base, adapted = (m(input_ids=ONE_TEXT).logits[0].softmax(1) for m in (tiny.base(), model))
    order = base.argsort(descending=True)
    base, adapted = (
        torch.cat([p[:, :5], p[:, 5:].sum(1, keepdim=True)], 1)
        for p in (base.gather(1, order), adapted.gather(1, order))
    )
    expected = (base * (base / adapted).log()).sum(1).mean()
    assert_close(Replay(model, 1, sample=ONE_TEXT).term(), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.5}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str
)
def test_it_starts_at_zero_and_holds_any_lora_near_its_base(options):
    def drift_after(weight):
        model = plain_lora(**options).train()
        loss = Replay(model, weight, texts=30)
        assert loss.term().abs() < 1e-4
        optimizer = torch.optim.Adam(trainable(model), 3e-3)
        losses = []
        for _ in range(30):
            outputs = model(input_ids=tiny.IDS[:1], labels=tiny.IDS[:1])
            loss(outputs, tiny.IDS[:1]).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(outputs.loss.item())
        assert losses[-1] < losses[0] - 0.3
        return divergence(model, tiny.SAMPLE)

    assert drift_after(10) < drift_after(0) / 2


def test_making_it_leaves_the_model_and_the_random_state_as_they_were():
    model = tiny.stepped(plain_lora())
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.requires_grad_(False)
    before = tiny.logits(model), list(map(id, trainable(model))), torch.get_rng_state()
    Replay(model, texts=2)
    assert torch.equal(tiny.logits(model), before[0])
    assert list(map(id, trainable(model))) == before[1]
    assert torch.equal(torch.get_rng_state(), before[2])


def test_in_a_trainer_accumulating_and_checkpointing_change_nothing(tmp_path):
    def after(weight=3, **options):
        model = plain_lora()
        loss = Replay(model, weight, sample=ONE_TEXT, task_loss=RCRA(model))
        plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
        tiny.trainer(model, tmp_path, loss, **plain, **options).train()
        return tiny.logits(model)

    whole = after(per_device_train_batch_size=8)
    in_parts = after(gradient_accumulation_steps=2, gradient_checkpointing=True)
    assert_close(in_parts, whole, atol=1e-4, rtol=0)
    assert (after(0, per_device_train_batch_size=8) - whole).abs().max() > 2e-3


def test_an_evaluation_is_of_the_task_alone():
    model = tiny.trained()
    loss = Replay(model, sample=ONE_TEXT)
    with torch.no_grad():
        outputs = model(input_ids=tiny.IDS, labels=tiny.IDS)
        assert_close(loss(outputs, tiny.IDS), outputs.loss)


def test_the_sample_follows_the_models_own_distribution():
    model = tiny.base(max_position_embeddings=2)
    model.get_output_embeddings().weight.data *= 5
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    sample = write_sample(model, 4000)
    expected = model(input_ids=sample[:1, :1]).logits[0, 0].detach()
    expected[model.generation_config.eos_token_id] = -torch.inf
    found = sample[:, 1].bincount(minlength=tiny.VOCAB) / len(sample)
    assert 0.1 < expected.softmax(0).max() < 0.8
    assert_close(found, expected.softmax(0), atol=0.025, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": float("nan")}, "weight cannot be nan"),
        ({"texts": 0}, "texts cannot be 0"),
        ({"sample": ["some text"]}, "token ids"),
        ({"sample": tiny.SAMPLE[0]}, "a row for each text"),
        ({"sample": tiny.SAMPLE + tiny.VOCAB}, "token ids under"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Replay(plain_lora(), **options)
