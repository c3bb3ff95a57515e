import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from epaup.errors import InputError
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.extract import extract
from epaup_tx.linalg.svd import leading_factors, squared_residual
from epaup_tx.pack.packer import full_size
from epaup_tx.read.reader import read_adapter
from epaup_tx.reduce.budget import Budget
from tests.forms import form, imitate_training, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("shape", [(300, 200), (200, 700), (5, 90)])
@pytest.mark.parametrize("power", [0, 0.3, 1, 3])
@pytest.mark.parametrize("size", [1, 1e-15])
def test_randomised_svd_is_within_one_percent_of_the_best(shape, power, size):
    u, _, vh = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    values = size * np.arange(1.0, len(vh) + 1) ** -power
    matrix = ((u * values) @ vh).astype("f4")
    a, b = leading_factors(matrix, 16)
    found = np.linalg.norm(matrix - b.T.astype("f8") @ a)
    assert found <= 1.01 * np.linalg.norm(values[16:]) + 1e-6 * size
    assert squared_residual(matrix, a, b) ** 0.5 == pytest.approx(found, rel=1e-2, abs=1e-6 * size)


def measured_error(entry, tuned, folder):
    """Of all matrices, with the updates as stock PEFT finds them."""
    base, tuned = entry.load_base(), type(entry.load_base()).from_pretrained(tuned)
    adapted = peft.PeftModel.from_pretrained(entry.load_base(), str(folder)).model
    lost = whole = 0
    for name, layer in adapted.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            change = tuned.get_submodule(name).weight - base.get_submodule(name).weight
            lost += (change - layer.get_delta_weight("default")).double().square().sum().item()
            whole += change.double().square().sum().item()
    return (lost / whole) ** 0.5


@pytest.mark.parametrize("base", ["lora-fp32", "trainable-tokens", "fan-in-fan-out", "seq2seq"])
def test_at_full_rank_the_adapter_answers_as_the_tuned_model_does(base, tmp_path):
    entry = form(base)
    tuned = entry.load_base()
    torch.manual_seed(0)
    imitate_training(tuned, torch.float32)
    tuned.save_pretrained(tmp_path / "tuned", max_shard_size="60kB")
    made = extract(entry.base, tmp_path / "tuned", tmp_path / "out")
    assert made.error < 1e-4
    assert any("norm" in name or "ln_" in name for name in made.carried)
    assert read_adapter(made.folder).changes == ()
    expected = tuned(**entry.inputs).logits
    torch.testing.assert_close(entry.stock_logits(made.folder), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "budget",
    # 12 kB for the adapter, and 1.5 kB for the base's fingerprint.
    [Budget(rank=4), Budget(max_error=0.02), Budget(max_error=0.2), Budget(max_size="13.5kB")],
    ids=str,
)
def test_budgets_hold_against_the_whole_change(budget, tmp_path):
    entry = form("full-finetune")
    made = extract(entry.base, entry.path, tmp_path / "out", budget)
    error = measured_error(entry, entry.path, made.folder)
    assert made.error == pytest.approx(error, rel=1e-3)
    assert error <= (budget.max_error or 0.2)
    assert made.rank <= (budget.rank or 64)
    assert full_size(read_adapter(made.folder)) <= (budget.max_bytes or np.inf)


def test_what_is_not_low_rank_can_be_left_out_and_counts_as_error(tmp_path):
    entry = form("full-finetune")
    made = extract(entry.base, entry.path, tmp_path / "out", carry=False)
    assert "model.norm.weight" in made.left_out
    assert made.error > 1e-3
    assert all("lora_" in key for key in load_file(made.folder / WEIGHTS))


def test_only_what_changed_ships_with_a_grown_vocabulary(tmp_path):
    entry = form("added-tokens")
    tuned = peft.PeftModel.from_pretrained(entry.load_base(resize=True), str(entry.path))
    tuned.merge_and_unload().save_pretrained(tmp_path / "tuned")
    save_tokenizer(tmp_path / "tuned")
    made = extract(entry.base, tmp_path / "tuned", tmp_path / "out", Budget(rank=8))
    config = json.loads((made.folder / CONFIG).read_text())
    assert {name.rpartition(".")[2] for name in config["target_modules"]} == {"q_proj", "v_proj"}
    assert config["modules_to_save"] == ["lm_head", "model.embed_tokens"]
    assert (made.folder / "tokenizer.json").exists()
    torch.testing.assert_close(entry.stock_logits(made.folder), entry.logits, atol=1e-4, rtol=0)


def test_changed_experts_are_reported(tmp_path):
    entry = form("moe-experts")
    tuned = peft.PeftModel.from_pretrained(entry.load_base(), str(entry.path))
    tuned.merge_and_unload().save_pretrained(tmp_path / "tuned")
    made = extract(entry.base, tmp_path / "tuned", tmp_path / "out")
    assert made.left_out
    assert all("experts" in name for name in made.left_out)
    assert made.error > 0.1


def test_bad_input_leaves_nothing_behind(tmp_path):
    entry, out = form("full-finetune"), tmp_path / "out"
    broken = entry.load_base()
    broken.lm_head.weight.data[3, 3] = torch.nan
    broken.save_pretrained(tmp_path / "broken")
    for base, tuned, budget, message in [
        (entry.base, entry.base, Budget(), "no linear layer or embedding differs"),
        (form("fan-in-fan-out").base, entry.path, Budget(), "of one architecture"),
        (entry.base, tmp_path / "missing", Budget(), "tuned model .* does not exist"),
        (entry.base, tmp_path / "broken", Budget(), "lm_head.weight holds NaN"),
        (entry.base, entry.path, Budget(rank=1, max_error=0.01), "over --max-error"),
    ]:
        with pytest.raises(InputError, match=message):
            extract(base, tuned, out, budget)
    with pytest.raises(InputError, match="exists already"):
        extract(entry.base, entry.path, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]
