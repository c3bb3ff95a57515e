import json
import shutil

import pytest
import torch
import transformers as tf

from epaup.errors import InputError, UnavailableError
from epaup.formats.pretrained import load_pretrained
from tests.architectures import TOKENS, saved_base

pytest.importorskip("kernels", reason="without it, transformers fetches no kernels anyway")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def fetched(monkeypatch):
    """What transformers would have asked the Hub for."""
    asked = []

    def fetch(what, *_, **__):
        asked.append(what)
        raise OSError("this test has no Hub")

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", fetch)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", fetch)
    return asked


def with_config(name, folder, **changes):
    shutil.copytree(saved_base(name), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "Qwen3MoeForCausalLM"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "kernels-community/flash-attn2"},
        {"experts_implementation": "sonicmoe"},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    ],
)
def test_a_model_runs_without_kernels_from_the_hub(kind, changes, fetched, tmp_path):
    folder = with_config("qwen3-moe", tmp_path / "model", **changes)

    model = load_pretrained(getattr(tf, kind), folder, "")

    assert model(TOKENS).logits.isfinite().all() and not fetched
    # Nothing has been switched off for the rest of the process.
    with pytest.raises(OSError, match="no Hub"):
        getattr(tf, kind).from_pretrained(saved_base("qwen3-moe"))


def test_mxfp4_is_widened(fetched, tmp_path):
    folder = with_config(
        "gpt-oss", tmp_path / "model", quantization_config={"quant_method": "mxfp4"}
    )
    model = load_pretrained(tf.AutoModelForCausalLM, folder, "")
    assert model(TOKENS).logits.isfinite().all() and not fetched


def test_a_model_that_cannot_run_without_them_is_refused(fetched, tmp_path):
    folder = with_config("llama", tmp_path / "model", quantization_config={"quant_method": "eetq"})
    with pytest.raises(InputError, match=r"eetq .* code from the Hub"):
        load_pretrained(tf.AutoModelForCausalLM, folder, "")
    assert not fetched


def test_code_in_a_models_folder_is_not_run(tmp_path):
    mapping = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = with_config("llama", tmp_path / "model", model_type="own", auto_map=mapping)
    (tmp_path / "model" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="could not be loaded"):
        load_pretrained(tf.AutoModelForCausalLM, folder, "")
    assert not (tmp_path / "ran").exists()


def test_running_out_of_memory_is_a_passing_fault():
    class Huge:
        @staticmethod
        def from_pretrained(*_, **__):
            torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(UnavailableError, match="out of memory"):
        load_pretrained(Huge, "huge", "")
