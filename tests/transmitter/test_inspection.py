import numpy as np
import pytest

from epaup.errors import InputError
from epaup_tx import inspection
from epaup_tx.inspection import inspect
from epaup_tx.pack.packer import full_size
from epaup_tx.reduce import estimate
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from tests.forms import form
from tests.loras import dense, key, lora_of, random_factors
from tests.synthetic import SharedFactor


def test_spectra_and_sizes_are_the_real_ones():
    adapter = lora_of(random_factors([(200, 300)] * 2))
    found = inspect(adapter)
    values = np.linalg.svd(dense(adapter).reshape(2, 200, 300), compute_uv=False)[:, :8]
    np.testing.assert_allclose([layer.singular_values for layer in found.layers], values, rtol=1e-6)
    (kind,) = found.kinds
    assert (kind.name, kind.count, kind.ranks) == ("layers.*.q_proj", 2, [8])
    assert (kind.energy_share, kind.rank_for_90_percent) == (pytest.approx(1), 3)
    sizes = {option.flags: option.wire_bytes for option in found.options}
    assert sizes[""] == full_size(adapter)
    assert sizes["--max-error 0.1"] == full_size(reduce_adapter(adapter, Budget(max_error=0.1)))
    assert list(sizes.values()) == sorted(sizes.values(), reverse=True)


def test_a_layer_of_lower_rank_has_only_its_true_singular_values():
    tensors = random_factors([(20, 30)] * 3)
    tensors[key("layers.0.q_proj", "A")][3:] = 0
    tensors[key("layers.1.q_proj", "B")][:, 2:] = 0
    tensors[key("layers.2.q_proj", "B")][:] = 0
    adapter = lora_of(tensors)
    values = np.linalg.svd(dense(adapter).reshape(3, 20, 30), compute_uv=False)
    for layer, expected, rank in zip(inspect(adapter).layers, values, (3, 2, 0), strict=True):
        np.testing.assert_allclose(layer.singular_values, expected[:rank], rtol=1e-6)


def test_each_engine_gives_its_verdict():
    found = inspect(form("dora").path)
    assert "use_dora" in found.features
    assert (found.engines["pytorch"].outcome, found.engines["vllm"].outcome) == (
        "serves",
        "refuses",
    )


def test_another_method_is_described_without_budgets():
    found = inspect(form("ia3").path)
    assert (found.form, found.not_factored, len(found.options)) == ("IA3", "IA3 is not a LoRA", 1)


def uneven(dtype="F32"):
    """Many weak layers of one kind, and a few of another that hold most of the energy."""
    tensors = random_factors([(1536, 2048)] * 60, rank=16, decay=0.8)
    strong = random_factors([(3072, 1536)] * 3, rank=16, seed=1, decay=0.7)
    tensors |= {name.replace("q_proj", "v_proj"): 3 * factor for name, factor in strong.items()}
    return lora_of(tensors, dtype, target_modules=["q_proj", "v_proj"])


def call_it_large(monkeypatch):
    monkeypatch.setattr(estimate, "_FACTORED_UPDATES", 12)
    monkeypatch.setattr(estimate, "_CODED_VALUES", 3e5)
    monkeypatch.setattr(inspection, "_CODED_BYTES", 1e6)


def assert_estimates_are_near(estimated, measured):
    assert not any(option.estimated for option in measured.options)
    for ours, true in zip(estimated.options, measured.options, strict=True):
        assert ours.flags == true.flags
        assert ours.wire_bytes == pytest.approx(true.wire_bytes, rel=0.06, abs=2500)
        assert ours.error == pytest.approx(true.error, rel=0.1)


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_a_large_adapter_is_estimated_from_a_sample_of_each_kind(dtype, monkeypatch):
    measured = inspect(uneven(dtype))
    call_it_large(monkeypatch)
    estimated = inspect(uneven(dtype), list_layers=False)
    assert_estimates_are_near(estimated, measured)
    assert all(each.estimated for each in [*estimated.options, *estimated.kinds])
    for ours, true in zip(estimated.kinds, measured.kinds, strict=True):
        assert (ours.name, ours.count, ours.ranks) == (true.name, true.count, true.ranks)
        assert ours.energy_share == pytest.approx(true.energy_share, abs=0.02)
        assert ours.spectrum == pytest.approx(true.spectrum, abs=0.05)


def test_a_tensor_that_repeats_is_counted_once(tmp_path):
    training = SharedFactor()
    once = inspect(training.save(tmp_path / "shared")).options[0].wire_bytes
    training.is_shared = False
    assert 5 * once < inspect(training.save(tmp_path / "own")).options[0].wire_bytes


def test_every_layer_of_a_large_adapter_is_listed_by_default(monkeypatch):
    measured = inspect(uneven())
    call_it_large(monkeypatch)
    found = inspect(uneven())
    assert (found.layers, found.kinds) == (measured.layers, measured.kinds)
    assert len(found.layers) == 63 and not any(kind.estimated for kind in found.kinds)


@pytest.mark.parametrize(
    "name", ["rank-alpha-pattern", "dora", "classifier-head", "embedding-lora-tied", "moe-experts"]
)
def test_other_forms_are_estimated_too(name, monkeypatch):
    measured = inspect(form(name).path)
    monkeypatch.setattr(inspection, "is_large", lambda modules: True)
    estimated = inspect(form(name).path, list_layers=False)
    assert_estimates_are_near(estimated, measured)
    for ours, true in zip(estimated.kinds, measured.kinds, strict=True):
        assert (ours.name, ours.count, ours.ranks) == (true.name, true.count, true.ranks)
        assert ours.spectrum == pytest.approx(true.spectrum, abs=1e-4)


def test_an_untrained_large_adapter_has_no_energy(monkeypatch):
    call_it_large(monkeypatch)
    tensors = {name: t * ("lora_A" in name) for name, t in random_factors([(8, 8)] * 60).items()}
    found = inspect(lora_of(tensors), list_layers=False)
    assert [kind.energy_share for kind in found.kinds] == [0]
    assert {option.error for option in found.options} == {0}


def test_a_nan_outside_the_sample_is_still_found(monkeypatch):
    call_it_large(monkeypatch)
    tensors = random_factors([(512, 768)] * 60, rank=16)
    tensors[key("layers.59.q_proj", "B")][1, 1] = np.nan
    with pytest.raises(InputError, match=r"layers\.59\.q_proj\.lora_B.* holds NaN"):
        inspect(lora_of(tensors), list_layers=False)
