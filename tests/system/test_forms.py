"""Every form of adapter, from `publish` to a model that answers with it."""

import json

import numpy as np
import pytest
import torch

from epaup.errors import InputError
from epaup.formats.safetensors import write_tensors
from epaup_rx import Receiver
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.check import Check
from tests.forms import FORMS, form
from tests.loras import dense, distance, lora_of, random_factors, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def served_logits(fleet, name, entry):
    base = entry.load_base()
    before = {key: value.clone() for key, value in base.state_dict().items()}
    with Receiver(base, [name], home=fleet.home) as receiver, receiver.use(name) as adapter:
        logits = adapter.model(**entry.inputs).logits.detach()
    after = base.state_dict()
    assert list(after) == list(before)
    assert all(torch.equal(after[key], value) for key, value in before.items())
    return logits


@pytest.mark.parametrize("name", [name for name, kind in FORMS.items() if kind.config])
def test_every_form_arrives_with_its_logits_and_leaves_the_base_alone(
    shared_fleet, shared_publisher, name
):
    entry = form(name)
    assert shared_publisher.publish(entry.path, name).error == 0
    # Half-precision tensors are used where they lie, so their products round as they do.
    tolerance = {"lora-bf16": 5e-3, "lora-fp16": 1e-3}.get(name, 2e-5)
    torch.testing.assert_close(
        served_logits(shared_fleet, name, entry), entry.logits, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("name", ["dora", "lora-bias", "embedding-lora-tied", "moe-experts"])
def test_a_reduced_form_is_served_as_stock_peft_serves_it(shared_fleet, shared_publisher, name):
    entry, budget = form(name), Budget(max_error=0.05, dtype="bfloat16")
    done = shared_publisher.publish(entry.path, f"reduced-{name}", budget=budget)
    expected = entry.stock_logits(shared_publisher.fetch(done.name))
    torch.testing.assert_close(
        served_logits(shared_fleet, done.name, entry), expected, atol=0.01, rtol=0
    )


def test_a_full_fine_tune_arrives_through_extract(shared_fleet, tmp_path):
    entry, out = form("full-finetune"), tmp_path / "extracted"
    result = shared_fleet.tx(
        *("extract", "--base", entry.base, "--tuned", entry.path, "--out", out),
        *("--max-error", "0.002", "--json"),
    )
    assert json.loads(result.stdout)["error"] <= 0.002
    assert shared_fleet.tx("publish", out).returncode == 0
    logits = served_logits(shared_fleet, "extracted", entry)
    torch.testing.assert_close(logits, entry.logits, atol=5e-3, rtol=0)


def test_versions_under_a_budget_arrive_as_small_changes(shared_fleet, shared_publisher):
    tensors, budget = random_factors([(900, 800)] * 4), Budget(max_error=0.01)
    rng, sizes = np.random.default_rng(0), []
    with Receiver(follow=["steps"], home=shared_fleet.home) as receiver:
        for version in range(1, 6):
            tensors = {key: t + rng.normal(0, 1e-5, t.shape) for key, t in tensors.items()}
            adapter = lora_of(tensors)
            sizes.append(shared_publisher.publish(adapter, "steps", budget=budget).wire_bytes)
            receiver.wait("steps", version)
            with receiver.use("steps") as lease:
                arrived = type(adapter)({name: lease.path / name for name in adapter.files})
                assert distance(dense(arrived), dense(adapter)) <= 0.01
    assert max(sizes[1:]) < sizes[0] / 8
    again = shared_publisher.publish(adapter, "steps", budget=budget)
    assert (again.unchanged, again.version) == (True, 5)


@pytest.mark.parametrize("limit", [6000, 9000, 14000])
def test_all_that_a_new_receiver_fetches_is_within_max_size(shared_publisher, limit):
    done = shared_publisher.publish(
        form("all-linear").path, f"size-{limit}", budget=Budget(max_size=limit)
    )
    assert 0.7 * limit < done.wire_bytes <= limit


def test_a_failed_check_publishes_nothing(shared_publisher, tmp_path):
    (tmp_path / "prompts.txt").write_text("w5\n")
    source, check = form("added-tokens").path, Check(tmp_path / "prompts.txt", max_kl=1e-9)
    with pytest.raises(InputError, match="diverges"):
        shared_publisher.publish(source, "checked", budget=Budget(rank=1), check=check)
    assert shared_publisher.publish(source, "checked").version == 1


def test_an_image_lora_reaches_a_receiver_that_keeps_folders(
    shared_fleet, shared_publisher, tmp_path
):
    file = tmp_path / "Water Colour.safetensors"
    file.write_bytes(write_tensors({"lora_unet_mid.lora_down.weight": np.ones((4, 8), "f2")}))
    name = shared_publisher.publish(file).name
    with Receiver(follow=[name], home=shared_fleet.home) as receiver, receiver.use(name) as lease:
        assert (lease.path / file.name).read_bytes() == file.read_bytes()


def test_inspect_reads_a_published_version(shared_fleet, shared_publisher, tmp_path):
    for rank in (4, 6):
        shared_publisher.publish(save(lora_of(random_factors(rank=rank)), tmp_path), "seen")
    assert (
        json.loads(shared_fleet.tx("inspect", "seen@1", "--json").stdout)["layers"][0]["rank"] == 4
    )
    text = shared_fleet.tx("inspect", "seen").stdout
    assert all(part in text for part in ("layers.*.q_proj  4      6", "--max-error 0.1", "vllm"))
    assert "left behind" not in text
    missing = shared_fleet.tx("inspect", "unseen")
    assert missing.returncode
    assert missing.stderr.startswith("error: ")
