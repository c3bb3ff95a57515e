import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as tf
from torch.testing import assert_close

from epaup.codec import expand
from epaup.errors import InputError
from epaup.formats.safetensors import read_layout, read_tensors
from epaup.lora import WEIGHTS
from epaup.system.home import find_home
from epaup_tx import Budget, Publisher
from epaup_tx.linalg import basis
from epaup_tx.method import attach
from epaup_tx.read.e_paup.settings import FACTORS
from epaup_tx.read.embedding import loaded_embedding, stored_embedding
from epaup_tx.read.reader import read_adapter
from tests.fleet import Fleet
from tests.forms import make_form
from tests.loras import dense, distance
from tests.transmitter.method import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
HEAD = "base_model.model.lm_head.lora_{}.weight"


@pytest.fixture
def folder(tmp_path):
    tiny.trained("llama-tied").save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_vocab_release_on_a_tied_head_holds_only_its_two_factors():
    adapter = read_adapter(tiny.trained("llama-tied", "vocab"))
    shapes = {key: array.shape for key, array in read_tensors(adapter.files[WEIGHTS]).items()}
    assert shapes == {HEAD.format("A"): (8, 64), HEAD.format("B"): (128, 8)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_base_loaded_in_either_dtype_expands_to_the_released_bytes(dtype, tmp_path):
    load, base = tf.AutoModelForCausalLM.from_pretrained, tiny.saved(dtype=torch.bfloat16)
    tiny.stepped(attach(load(base), "vocab", guard=0)).save_pretrained(tmp_path / "a")
    adapter = read_adapter(tmp_path / "a")
    expansion, released = adapter.expansions[HEAD.format("B")], read_tensors(adapter.files[WEIGHTS])
    embedding = loaded_embedding(load(base, dtype=dtype).get_input_embeddings().weight)
    assert embedding.digest == expansion.embedding
    found = expand.decode(expand.encode(expansion), 128 * 8 * 4, embedding)
    assert found.tobytes() == released[HEAD.format("B")].tobytes()


def test_under_a_small_budget_a_step_sends_a_fraction_of_its_exact_bytes():
    model, budget = tiny.trained(form="attention"), Budget(max_error=0.002)
    with Publisher() as publisher:
        first, whole = publisher.publish(model, "a", budget=budget), publisher.publish(model, "b")
        assert first.recipes["full"] < whole.recipes["full"] / 2
        for _ in range(3):
            tiny.stepped(model, steps=1, rate=1e-5)
            step, whole = (
                publisher.publish(model, "a", budget=budget),
                publisher.publish(model, "b"),
            )
            assert step.recipes["delta"] < whole.recipes["delta"] / 5
        found, expected = (dense(read_adapter(publisher.fetch(name))) for name in "ab")
        assert step.error == pytest.approx(distance(found, expected), rel=1e-3)
        assert 0 < step.error <= 0.002 and whole.error == 0
        assert publisher.publish(model, "a", budget=budget).unchanged


def test_an_untrained_adapter_publishes_under_a_budget():
    with Publisher() as publisher:
        untrained = tiny.attached(form="attention")
        assert publisher.publish(untrained, "a", budget=Budget(max_error=0.002)).error == 0


def test_an_untrained_adapter_is_all_zeros():
    tensors = read_tensors(read_adapter(tiny.attached()).files[WEIGHTS])
    assert len(tensors) == 30 and not any(array.any() for array in tensors.values())


def test_a_layer_narrower_than_the_rank_is_padded(tmp_path):
    model = tiny.trained(form="attention", targets=["k_proj"], rank=40)
    release = tiny.write(read_adapter(model), tmp_path / "release")
    assert_close(tiny.stock_logits(release), tiny.logits(model), atol=1e-4, rtol=0)


def test_attention_publishes_without_its_base(tmp_path):
    copy = shutil.copytree(tiny.saved(), tmp_path / "base")
    model = tiny.stepped(attach(tf.AutoModelForCausalLM.from_pretrained(copy), guard=0))
    model.save_pretrained(tmp_path / "a")
    expected = read_adapter(tmp_path / "a").files
    shutil.rmtree(copy)
    assert read_adapter(tmp_path / "a").files == expected


def test_a_wrong_base_of_the_same_shape_is_refused(folder):
    with pytest.raises(InputError, match="has other values"):
        read_adapter(folder, str(tiny.saved("llama-tied", seed=1)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, d: t["lm_head.left"][0].fill_(float("nan")), "NaN"),
        (lambda t, d: t.pop("basis"), "not a whole E-PAUP adapter"),
        (lambda t, d: t.update(guard0=torch.ones(3, 3)), "does not fit guard0"),
        (lambda t, d: d["settings"].update(rank=4), "has the shape"),
        (lambda t, d: d["sides"].pop("lm_head.right"), "not a whole E-PAUP adapter"),
        (lambda t, d: d.update(format=2), "upgrade epaup"),
    ],
)
def test_damaged_factors_are_refused(folder, damage, message):
    tensors = safetensors.torch.load((folder / FACTORS).read_bytes())
    metadata = read_layout(folder / FACTORS).metadata
    damage(tensors, described := json.loads(metadata["epaup"]))
    safetensors.torch.save_file(
        tensors, folder / FACTORS, metadata | {"epaup": json.dumps(described)}
    )
    with pytest.raises(InputError, match=message):
        read_adapter(folder)


def test_a_cut_file_of_factors_is_refused(folder):
    (folder / FACTORS).write_bytes((folder / FACTORS).read_bytes()[:-9])
    with pytest.raises(InputError, match="header describes"):
        read_adapter(folder)


def test_the_basis_is_computed_once_for_an_embedding_and_again_if_its_cache_is_cut():
    def find(seed):
        tasks, embedding = [], stored_embedding(str(tiny.saved(seed=seed)))
        found = basis.directions(embedding, 5, progress=lambda *task: tasks.append(task))
        return torch.tensor(found), bool(tasks)

    (first, computed), (second, again) = find(0), find(0)
    assert torch.equal(first, second) and (computed, again) == (True, False)
    (cached,) = find_home().glob("cache/bases/*")
    cached.write_bytes(cached.read_bytes()[:-1])
    assert torch.equal(find(0)[0], first) and not torch.equal(find(1)[0], first)


def test_projecting_a_finished_lora_keeps_the_leading_directions_and_tells_what_was_lost(tmp_path):
    entry = make_form("all-linear", tmp_path)
    with Publisher() as publisher:
        published = publisher.publish(entry.path, "a", budget=Budget(project=16))
        release = publisher.fetch("a")

    def updates(folder):
        stock = tiny.peft.PeftModel.from_pretrained(entry.load_base(), folder)
        layers = [m for m in stock.modules() if hasattr(m, "get_delta_weight")]
        return [layer.get_delta_weight("default") for layer in layers]

    q = torch.linalg.svd(entry.load_base().get_input_embeddings().weight).Vh[:16].T
    lost = whole = 0
    for original, found in zip(updates(entry.path), updates(release), strict=True):
        left, right = (q @ q.T if size == 64 else torch.eye(size) for size in original.shape)
        assert_close(found, left @ original @ right, atol=1e-4, rtol=0)
        lost, whole = lost + (found - original).square().sum(), whole + original.square().sum()
    assert np.isclose(published.error, (lost / whole).sqrt().item(), rtol=1e-3)
    assert "energy" in " ".join(published.changes)


@pytest.mark.parametrize("options", [(), ("--project", "16")])
def test_publishing_an_epaup_folder_loads_no_torch(folder, tmp_path, options):
    done = Fleet(tmp_path).tx("publish", folder, *options, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "factored it" in done.stdout
    assert "numpy" in imported and "torch" not in imported
