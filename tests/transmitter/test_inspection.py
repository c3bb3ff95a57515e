import numpy as np
import pytest

from epaup_tx import inspection
from epaup_tx.inspection import inspect
from epaup_tx.pack.packer import full_size
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from tests.forms import form
from tests.loras import dense, key, lora_of, random_factors
from tests.synthetic import Training, square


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


def test_a_large_adapters_sizes_are_estimated_from_a_sample(tmp_path, monkeypatch):
    folder = Training(square(200, 256)).save(tmp_path / "a")
    measured = inspection.inspect(folder).options
    monkeypatch.setattr(inspection, "_SAMPLE_LAYERS", 60)
    estimated = inspection.inspect(folder).options
    assert estimated[0] == measured[0] and not any(option.estimated for option in measured)
    for ours, true in zip(estimated[1:], measured[1:], strict=True):
        assert ours.estimated and ours.flags == true.flags
        assert ours.wire_bytes == pytest.approx(true.wire_bytes, rel=0.05)
        assert ours.error == pytest.approx(true.error, rel=0.1)
