"""What a load may cost, and what it must leave alone."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as tf

from epaup.base.fingerprint import FINGERPRINT_FILE, identify_saved
from epaup.errors import BaseMismatchError, UnavailableError
from epaup_rx.engines.pytorch import engine as pytorch_engine
from epaup_rx.engines.pytorch.binding import trees
from epaup_rx.engines.pytorch.binding.places import WideningLinear
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from epaup_rx.engines.pytorch.generation.generate import generate, new_generator
from epaup_rx.engines.pytorch.generation.request import parse
from tests.receiver.in_process import edited, go_live, next_step

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_manifest_tells_another_model_and_the_release_a_changed_one(form, tmp_path):
    entry = form("lora-fp32")
    identity = identify_saved(str(entry.base))
    folder = shutil.copytree(entry.path, tmp_path / "release")
    (folder / FINGERPRINT_FILE).write_bytes(identity.files[FINGERPRINT_FILE])
    changed = entry.load_base()
    other = type(changed)(changed.config)
    changed.model.layers[1].mlp.up_proj.weight.data *= 1.02

    with pytest.raises(BaseMismatchError):
        PyTorchEngine(other).check_base(identity.base)
    PyTorchEngine(other, allow_base_mismatch=True).check_base(identity.base)
    engine = PyTorchEngine(changed)
    engine.check_base(identity.base)
    with pytest.raises(BaseMismatchError, match=r"layers\.1\.mlp\.up_proj"):
        go_live(engine, folder, base=identity.base)


def counting(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))
    return calls


def test_a_step_is_neither_built_nor_run_again_unless_its_values_jump(form, tmp_path, monkeypatch):
    entry = form("lora-fp32")
    builds = counting(monkeypatch, trees, "draw_blueprint")
    runs = counting(monkeypatch, pytorch_engine, "_run_two_tokens")
    engine = PyTorchEngine(entry.load_base())
    go_live(engine, next_step(entry.path, tmp_path / "first"))

    for step in range(1, 4):
        go_live(engine, next_step(entry.path, tmp_path / str(step), step))
    assert (len(builds), len(runs)) == (1, 1)
    go_live(engine, edited(entry.path, tmp_path / "jump", lambda ts: {k: 9 * ts[k] for k in ts}))
    assert (len(builds), len(runs)) == (1, 2)


@pytest.mark.parametrize(
    "place",
    [
        "peft.set_peft_model_state_dict",
        "transformers.AutoTokenizer.from_pretrained",
        "epaup_rx.engines.pytorch.engine._run_two_tokens",
    ],
)
@pytest.mark.parametrize(
    "exhaust", [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: bytearray(1 << 60)]
)
def test_running_out_of_host_memory_is_worth_retrying(form, place, exhaust, monkeypatch):
    entry = form("added-tokens")
    engine = PyTorchEngine(entry.load_base())
    with monkeypatch.context() as patch:
        patch.setattr(place, lambda *_, **__: exhaust())
        with pytest.raises(UnavailableError, match="out of memory"):
            go_live(engine, entry.path)
    torch.testing.assert_close(
        go_live(engine, entry.path).model(**entry.inputs).logits, entry.logits
    )
    engine.close()


def test_one_adapters_build_holds_up_no_other(form, tmp_path, monkeypatch):
    entry = form("lora-fp32")
    engine, building, go_on = PyTorchEngine(entry.load_base()), threading.Event(), threading.Event()
    real = trees.draw_blueprint

    def slow(base, config, tensors):
        if config["lora_alpha"] == 3:
            building.set()
            assert go_on.wait(60)
        return real(base, config, tensors)

    monkeypatch.setattr(trees, "draw_blueprint", slow)
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(go_live, engine, edited(entry.path, tmp_path / "slow", lora_alpha=3))
        assert building.wait(60)
        logits = go_live(engine, entry.path).model(**entry.inputs).logits
        go_on.set()
        assert held.result()
    torch.testing.assert_close(logits, entry.logits)


def test_the_process_keeps_its_hooks_and_progress_bars(form, monkeypatch):
    entry = form("lora-fp32")
    for name in ("disable_progress_bar", "enable_progress_bar", "set_verbosity"):
        monkeypatch.delattr(tf.logging, name)

    go_live(PyTorchEngine(str(entry.base), "cpu"), entry.path)

    tables = vars(torch.nn.modules.module)
    assert not [name for name, hooks in tables.items() if name.startswith("_global_") and hooks]


def test_half_precision_is_widened_for_a_sequence_and_never_for_the_next_version(form, tmp_path):
    entry = form("lora-bf16")
    engine = PyTorchEngine(entry.load_base())
    loaded = go_live(engine, entry.path)
    factor = next(each for each in loaded.model.modules() if type(each) is WideningLinear)
    prompt, seen = torch.tensor([[5, 7, 9]]), []
    with factor.register_forward_pre_hook(lambda *_: seen.append(id(factor.wide()))):
        loaded.model.generate(input_ids=prompt, min_new_tokens=3, max_new_tokens=3)
    assert seen == [seen[0]] * 3 and seen[0] != id(None)
    assert factor.wide() is None

    sampling = parse("completions", {"prompt": [5]}).sampling
    left_open = generate(loaded.model, [5, 7, 9], sampling, new_generator(0))
    next(left_open)
    assert factor.wide().dtype == torch.float32
    engine.unload(loaded)
    step = next_step(entry.path, tmp_path / "next")
    later = go_live(engine, step)
    assert later.tree is loaded.tree
    stock = peft.PeftModel.from_pretrained(entry.load_base(), str(step))
    with later.model.generating():
        assert torch.equal(later.model(prompt).logits, stock(prompt).logits)
