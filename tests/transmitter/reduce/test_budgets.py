import json
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epaup.codec import grid
from epaup.errors import InputError
from epaup.formats.safetensors import read_layout, read_tensors, write_tensors
from epaup.lora import WEIGHTS
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.reader import read_adapter
from epaup_tx.reduce import original
from epaup_tx.reduce.budget import EXACT, Budget
from epaup_tx.reduce.reducer import reduce_adapter
from epaup_tx.reduce.search import wire_size
from tests.forms import FORMS, form
from tests.loras import config_of, dense, distance, key, lora_of, random_factors, save
from tests.synthetic import Training

SEEDED = settings(max_examples=80, derandomize=True, deadline=None)
LORAS = [name for name, f in FORMS.items() if isinstance(f.config, peft.LoraConfig)]


@st.composite
def awkward_loras(draw):
    """Any shape and size, with outliers, zeros, repeated components and halves that cancel."""
    sides, rank = st.sampled_from([1, 3, 16, 70, 200]), draw(st.integers(1, 12))
    shapes = draw(st.lists(st.tuples(sides, sides), min_size=1, max_size=4))
    seed, dtype = draw(st.integers(0, 99)), draw(st.sampled_from(["F32", "BF16", "F16"]))
    tensors = random_factors(shapes, rank, seed, draw(st.sampled_from([1, 0.6, 0.05])))
    rng, sizes = np.random.default_rng(seed), [1, 1e-3, 30] + [1e-12, 1e12] * (dtype != "F16")
    for a, b in zip(*[iter(tensors.values())] * 2, strict=True):
        flaw = draw(st.sampled_from(["none", "outliers", "zero", "repeat", "cancel", "flat"]))
        if flaw == "outliers":
            b *= rng.standard_cauchy(b.shape).clip(-1e3, 1e3)
        elif flaw == "zero":
            b[:] = 0
        elif flaw == "flat":
            a[:], b[:] = 0.25, -0.5
        elif flaw != "none" and rank > 1:
            a[1], b[:, 1] = a[0], b[:, 0] * (1 if flaw == "repeat" else -0.999)
        a *= draw(st.sampled_from(sizes))
    return lora_of(tensors, dtype, lora_alpha=draw(st.sampled_from([16, 0.5, -3])))


@SEEDED
@given(awkward_loras(), st.sampled_from([0, 1e-6, 1e-3, 0.01, 0.1, 0.5, 0.95]))
def test_the_error_bound_holds_for_any_input(adapter, bound):
    reduced = reduce_adapter(adapter, Budget(max_error=bound))
    error = distance(dense(reduced), dense(adapter))
    assert error <= bound
    assert reduced.error == pytest.approx(error, rel=1e-3, abs=1e-4)
    assert full_size(reduced) > 0  # Every tensor that claims a grid lies on it.


@SEEDED
@given(awkward_loras(), st.floats(0.02, 1.2))
def test_the_size_bound_holds_for_any_input(adapter, share):
    limit = int(2500 + (wire_size(adapter) - 2500) * share)
    try:
        reduced = reduce_adapter(adapter, Budget(max_size=limit))
    except InputError as error:
        assert "fits" in error.message
        assert limit < 3700  # What the record, the config and the names may take.
    else:
        assert wire_size(reduced) <= limit
        error = distance(dense(reduced), dense(adapter))
        assert reduced.error == pytest.approx(error, rel=1e-3, abs=1e-4)


def test_the_bound_holds_when_large_adapters_are_measured_in_float32(monkeypatch):
    monkeypatch.setattr(original, "_FAST_VALUES", 0)
    monkeypatch.setattr("epaup_tx.reduce.updates._THREADED_VALUES", 0)
    adapter = lora_of(random_factors([(900, 700)] * 3), "BF16")
    for bound in (0.01, 0.1):
        assert original.Original(adapter, Budget(max_error=bound), print).work == np.float32
        reduced = reduce_adapter(adapter, Budget(max_error=bound))
        assert 0.9 * bound < distance(dense(reduced), dense(adapter)) <= bound


def test_a_budget_is_used_up_and_beats_a_cut_in_rank():
    adapter = lora_of(random_factors([(600, 500)] * 4), "BF16")
    cut = reduce_adapter(adapter, Budget(rank=4))
    sized = reduce_adapter(adapter, Budget(max_size=full_size(cut)))
    assert 0.9 * full_size(cut) < wire_size(sized) <= full_size(cut)
    assert sized.error < cut.error / 3
    assert full_size(reduce_adapter(adapter, Budget(max_error=cut.error))) < full_size(cut) / 2


def test_layers_share_one_budget_by_their_spectra():
    tensors = random_factors([(300, 300)] * 2)
    tensors[key("layers.1.q_proj", "B")] *= 0.01
    arrays = read_tensors(reduce_adapter(lora_of(tensors), Budget(max_error=0.05)).files[WEIGHTS])
    assert arrays[key("layers.0.q_proj", "B")].any()
    assert not arrays[key("layers.1.q_proj", "B")].any()


def test_a_cut_in_rank_is_the_best_of_that_rank():
    adapter = lora_of(random_factors([(40, 50)]))
    reduced = reduce_adapter(adapter, Budget(rank=3))
    values = np.linalg.svd(dense(adapter).reshape(40, 50), compute_uv=False)
    best = np.linalg.norm(values[3:]) / np.linalg.norm(values)
    assert config_of(reduced)["r"] == 3
    assert reduced.error == pytest.approx(best, rel=1e-5)
    assert distance(dense(reduced), dense(adapter)) == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize(
    "budget", [EXACT, Budget(rank=8), Budget(dtype="fp32"), Budget(max_size="1MB")]
)
def test_an_adapter_that_meets_the_budget_is_not_touched(budget):
    adapter = lora_of(random_factors())
    assert reduce_adapter(adapter, budget) is adapter


def test_a_cast_reports_its_error():
    adapter = lora_of(random_factors())
    cast = reduce_adapter(adapter, Budget(dtype="bfloat16"))
    assert {t.dtype for t in read_layout(cast.files[WEIGHTS]).tensors.values()} == {"BF16"}
    assert 0 < cast.error == pytest.approx(distance(dense(cast), dense(adapter)), rel=1e-4)


def test_quantising_float32_imports_neither_torch_nor_ml_dtypes(tmp_path):
    code = (
        "import sys; from epaup_tx import Budget, Publisher\n"
        "for folder in sys.argv[1:]: Publisher().publish(folder, 'a', budget=Budget(max_error=0.1))\n"
        "print({'torch', 'ml_dtypes'} & set(sys.modules))"
    )
    training = Training(dtype="F32")
    folders = [training.step().save(tmp_path / name) for name in ("first", "next")]
    assert subprocess.check_output([sys.executable, "-c", code, *folders], text=True) == "set()\n"


def stock_updates(entry, folder):
    model = peft.PeftModel.from_pretrained(entry.load_base(resize=True), str(folder))
    layers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    updates = [layer.get_delta_weight("default").detach().double().ravel() for layer in layers]
    return torch.cat(updates).numpy(), model(**entry.inputs).logits.detach()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LORAS)
def test_stock_peft_finds_every_form_within_the_bound(name, tmp_path):
    entry = form(name)
    adapter = read_adapter(entry.path)
    reduced = reduce_adapter(adapter, Budget(max_error=0.02))
    expected, _ = stock_updates(entry, save(adapter, tmp_path / "exact"))
    found, logits = stock_updates(entry, save(reduced, tmp_path / "reduced"))
    assert 0.015 < distance(found, expected) <= 0.02
    assert reduced.error == pytest.approx(distance(found, expected), rel=1e-3)
    effect = entry.logits - entry.load_base(resize=True)(**entry.inputs).logits
    assert (logits - entry.logits).norm() < 0.1 * effect.norm()
    assert not {"rank_pattern", "alpha_pattern", "use_rslora"} & {
        option for option, value in config_of(reduced).items() if value
    }


def test_unchanged_copies_of_the_base_are_left_out():
    reduced = reduce_adapter(read_adapter(form("embedding-lora-tied").path), Budget(max_error=0.1))
    assert not [key for key in read_layout(reduced.files[WEIGHTS]).tensors if "base_layer" in key]


def test_a_projection_reports_the_energy_kept():
    adapter = read_adapter(form("all-linear").path)
    projected = reduce_adapter(adapter, Budget(project=24))
    kept = (np.linalg.norm(dense(projected)) / np.linalg.norm(dense(adapter))) ** 2
    assert f"keeping {kept:.1%} of the energy" in projected.changes[0]
    assert projected.error == pytest.approx(distance(dense(projected), dense(adapter)), rel=1e-4)
    bound = projected.error + 0.01
    both = reduce_adapter(adapter, Budget(project=24, max_error=bound))
    assert projected.error < distance(dense(both), dense(adapter)) <= bound


@pytest.mark.parametrize("name", ["ia3", "loha", "vera", "prompt-tuning"])
@pytest.mark.parametrize("budget", [Budget(rank=2), Budget(max_error=0.1), Budget(dtype="bf16")])
def test_other_methods_are_refused_not_approximated(name, budget):
    with pytest.raises(InputError, match=r"cannot be factored exactly: .* is not a LoRA"):
        reduce_adapter(read_adapter(form(name).path), budget)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (Budget(rank=1, max_error=0.01), "before any quantisation"),
        (Budget(dtype="bf16", max_error=1e-4), "before any quantisation"),
        (Budget(max_error=0.01, max_size=5000), "does not fit in 5.0 kB"),
        (Budget(max_size=50), "nothing of the update fits"),
    ],
)
def test_a_budget_that_cannot_be_met_says_why(budget, message):
    with pytest.raises(InputError, match=message):
        reduce_adapter(lora_of(random_factors()), budget)


def test_values_that_are_not_finite_or_do_not_fit_are_refused():
    tensors = random_factors()
    tensors[key("layers.2.q_proj", "B")][0, 0] = 1e6
    with pytest.raises(InputError, match="do not fit in float16"):
        reduce_adapter(lora_of(tensors), Budget(dtype="float16"))
    tensors[key("layers.2.q_proj", "B")][0, 0] = np.nan
    with pytest.raises(InputError, match=r"layers\.2\.q_proj\.lora_B\.weight holds NaN"):
        reduce_adapter(lora_of(tensors), Budget(max_error=0.1))


def test_an_earlier_error_counts_toward_the_bound():
    files = lora_of(random_factors()).files
    reduced = reduce_adapter(Adapter(files, error=0.08), Budget(max_error=0.1))
    assert 0.09 < reduced.error <= 0.1
    assert distance(dense(reduced), dense(Adapter(files))) < 0.061


@pytest.mark.parametrize(
    ("text", "size"), [("2MB", 2e6), ("1.5 kb", 1500), ("2MiB", 2 << 20), ("900", 900), ("1G", 1e9)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert Budget(max_size=text).max_size == size


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": "1,5MB"},
        {"max_size": "0"},
        {"rank": 0},
        {"project": -1},
        {"max_error": 10},
        {"max_error": float("nan")},
        {"dtype": "int4"},
    ],
    ids=json.dumps,
)
def test_a_senseless_budget_is_refused(options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        Budget(**options)


def training(steps, rate, shapes=((600, 500),) * 3):
    """Each value drifts its own way, as under Adam."""
    tensors, rng = random_factors(shapes), np.random.default_rng(1)
    drift = {name: rng.normal(0, rate, tensor.shape) for name, tensor in tensors.items()}
    for step in range(steps):
        yield lora_of({name: tensor + step * drift[name] for name, tensor in tensors.items()})


def files_in(folder):
    return {file.name: file for file in folder.iterdir()}


def tensor_bytes(adapter):
    weights = adapter.files[WEIGHTS]
    return np.frombuffer(weights, np.uint8, offset=read_layout(weights).data_start)


def coded_size(adapter, previous=None):
    layout = read_layout(adapter.files[WEIGHTS])
    data, reference = (a and tensor_bytes(a) for a in (adapter, previous))
    tensors = [(entry, adapter.grids[name]) for name, entry in layout.tensors.items()]
    return len(grid.encode(data, tensors, reference))


@pytest.mark.parametrize("budget", [Budget(max_error=0.01), Budget(max_size="18kB")])
def test_versions_travel_as_changes_and_error_never_builds_up(budget, tmp_path):
    last, sizes, errors = None, [], []
    for adapter in training(30, 1e-5):
        reduced = reduce_adapter(adapter, budget, files_in(tmp_path) if last else None)
        assert full_size(reduced) <= (budget.max_bytes or np.inf)
        errors.append(distance(dense(reduced), dense(adapter)))
        sizes.append(coded_size(reduced, last))
        last = reduced
        save(reduced, tmp_path)
    assert max(errors) <= (budget.max_error or 1.15 * errors[0])
    assert sizes[1] < sizes[0] / 8
    assert np.mean(sizes[1:]) < sizes[0] / 8


def test_kept_grids_give_the_step_that_the_values_alone_give():
    first = read_adapter(form("moe-experts").path)
    tensors = read_tensors(first.files[WEIGHTS])
    moved = write_tensors({name: 1.001 * values + 1e-4 for name, values in tensors.items()})
    second, budget = Adapter({**first.files, WEIGHTS: moved}), Budget(max_error=0.02)
    last = reduce_adapter(first, budget)
    found = reduce_adapter(second, budget, last.files)
    assert reduce_adapter(second, budget, last.files, grids=last.grids).files == found.files
    assert coded_size(found, last) < coded_size(found) / 2


def test_the_bound_holds_however_fast_training_moves(tmp_path):
    for step, adapter in enumerate(training(25, 2e-3, [(60, 50)] * 3)):
        reduced = reduce_adapter(
            adapter, Budget(max_error=0.05), files_in(tmp_path) if step else None
        )
        assert 0.02 < distance(dense(reduced), dense(adapter)) <= 0.05
        assert full_size(reduced) > 0
        save(reduced, tmp_path)


@pytest.mark.parametrize("budget", [Budget(max_error=0.1), Budget(max_size="8kB"), Budget(rank=2)])
def test_the_same_content_gives_the_same_files(budget, tmp_path):
    first, second = training(2, 1e-4)
    save(reduce_adapter(first, budget), tmp_path)
    reduced = reduce_adapter(second, budget, files_in(tmp_path))
    assert reduced.files[WEIGHTS] != (tmp_path / WEIGHTS).read_bytes()
    again = reduce_adapter(second, budget, reduced.files)
    assert again.files == reduced.files
    assert again.error == pytest.approx(reduced.error)


@pytest.mark.parametrize(
    "earlier",
    [
        lambda: lora_of(random_factors()),
        lambda: reduce_adapter(lora_of(random_factors()), Budget(max_error=0.3)),
        lambda: reduce_adapter(lora_of(random_factors(seed=5)), Budget(max_error=0.05)),
        lambda: reduce_adapter(lora_of(random_factors([(9, 9)] * 4)), Budget(max_error=0.05)),
        lambda: reduce_adapter(lora_of(random_factors([(96, 128)])), Budget(max_error=0.05)),
    ],
    ids=["exact", "other budget", "other values", "other shapes", "other layers"],
)
def test_an_unrelated_last_version_changes_nothing(earlier, tmp_path):
    adapter, budget = lora_of(random_factors()), Budget(max_error=0.05)
    assert (
        reduce_adapter(adapter, budget, earlier().files).files
        == reduce_adapter(adapter, budget).files
    )


def test_a_quantised_folder_still_travels_as_codes(tmp_path):
    reduced = reduce_adapter(lora_of(random_factors()), Budget(max_error=0.1))
    assert full_size(read_adapter(save(reduced, tmp_path))) == pytest.approx(
        full_size(reduced), rel=0.01
    )
