import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from epaup.errors import InputError
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.read import files
from epaup_tx.read.reader import read_adapter
from tests.forms import form
from tests.loras import config_of, key, save

LAYER = "model.layers.1.self_attn.q_proj"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(form("lora-fp32").path, tmp_path / "support")


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_tensors(folder, change):
    (folder / WEIGHTS).write_bytes(
        write_tensors(change(read_tensors((folder / WEIGHTS).read_bytes())))
    )


def test_a_plain_folder_ships_byte_for_byte_with_its_weights_unread(folder):
    adapter = read_adapter(folder)
    assert adapter.files == {CONFIG: (folder / CONFIG).read_bytes(), WEIGHTS: folder / WEIGHTS}
    assert (adapter.label, adapter.changes, adapter.error) == ("support", (), 0)
    assert adapter.base == str(form("lora-fp32").base)


def test_reading_a_plain_folder_loads_nothing_heavy():
    paths = [str(form(name).path) for name in ("lora-bf16", "fan-in-fan-out", "moe-experts", "ia3")]
    script = (
        "import sys; from epaup_tx import Budget\n"
        "from epaup_tx.read.reader import read_adapter\n"
        "from epaup_tx.reduce.reducer import reduce_adapter\n"
        "for path in sys.argv[1:]: read_adapter(path)\n"
        "reduce_adapter(read_adapter(sys.argv[1]), Budget(max_error=0.1))\n"
        "print(sorted({'torch', 'peft', 'huggingface_hub.file_download'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr


def test_a_checkpoint_leaves_its_training_state_behind():
    checkpoint = form("trainer-checkpoint").path
    adapter = read_adapter(checkpoint.parent)
    assert set(adapter.files) == {CONFIG, WEIGHTS}
    assert {"optimizer.pt", "rng_state.pth", "training_args.bin"} <= set(adapter.left_behind)
    assert adapter.label == "trainer-checkpoint"


def test_the_tokenizer_and_chat_template_ship():
    names = set(read_adapter(form("added-tokens").path).files)
    assert {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"} <= names


def test_several_adapters_are_listed_not_guessed(folder, tmp_path):
    for name in ("checkpoint-1000", "checkpoint-500"):
        shutil.copytree(folder, tmp_path / "run" / name)
    with pytest.raises(InputError, match="holds 2 adapters: checkpoint-500, checkpoint-1000"):
        read_adapter(tmp_path / "run")
    assert read_adapter(form("named-subfolder").path.parent).label == "support"


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_either_file_stands_for_its_folder(folder, name):
    assert read_adapter(folder / name) == read_adapter(folder)


def test_a_hub_id_is_fetched_at_its_revision(monkeypatch):
    snapshot = form("hub-snapshot").path
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(snapshot.parents[2]))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for source in ("example/adapter", f"example/adapter@{snapshot.name}"):
        adapter = read_adapter(source)
        assert (adapter.files[WEIGHTS], adapter.label) == (snapshot / WEIGHTS, "adapter")
    with pytest.raises(InputError, match="the Hub did not give it at 'v9'"):
        read_adapter("example/adapter@v9")


def test_a_mistyped_path_is_not_taken_to_the_hub(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for source in ("support/missing", "missing", "./a/b", "x" * 5000):
        with pytest.raises(InputError, match="does not exist"):
            read_adapter(source)


def test_a_whole_model_is_pointed_to_extract():
    with pytest.raises(InputError, match=r"whole model(?s:.*)epaup-tx extract"):
        read_adapter(form("full-finetune").path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (WEIGHTS, None, "adapter_model.safetensors is missing"),
        (CONFIG, None, "adapter_config.json is missing"),
        (WEIGHTS, POINTER, "Git LFS pointer"),
        (CONFIG, POINTER, "Git LFS pointer"),
        ("tokenizer.json", POINTER, "Git LFS pointer"),
        ("tokenizer.json", b'{"model": {"vo', "cut short"),
        (WEIGHTS, b"", "no whole safetensors header"),
        (WEIGHTS, slice(-100), "but its header describes"),
        (WEIGHTS, bytes(write_tensors({})), "hold no tensors"),
        (CONFIG, slice(40), "not valid JSON"),
        (CONFIG, b"[]", "one JSON object"),
        (CONFIG, b"{}", "no peft_type"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_missing_cut_or_corrupt_file_is_named(folder, name, content, message):
    if content is None:
        (folder / name).unlink()
    else:
        whole = (folder / name).read_bytes() if isinstance(content, slice) else None
        (folder / name).write_bytes(whole[content] if whole else content)
    with pytest.raises(InputError, match=message):
        read_adapter(folder)


def test_a_link_cannot_ship_some_other_file(folder, tmp_path):
    (tmp_path / "private").write_text("not for the fleet")
    (folder / "vocab.txt").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="is a link to"):
        read_adapter(folder)


def test_a_file_that_changes_while_it_is_read_is_refused(folder, monkeypatch):
    def append(*arguments):
        with (folder / WEIGHTS).open("ab") as file:
            file.write(b"more")

    monkeypatch.setattr(files, "check_limit", append)
    with pytest.raises(InputError, match="changed while it was read"):
        files.snapshot(folder / WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 16}, "rank 16"),
        ({"target_modules": ["q_proj"]}, "v_proj, which the config leaves out"),
        ({"layers_to_transform": [0]}, "layers.1.* which the config leaves out"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "nothing for .*k_proj"),
        ({"modules_to_save": ["self_attn"]}, "which modules_to_save replaces"),
        ({"use_dora": True}, "sets use_dora"),
        ({"megatron_config": {"a": 1}}, "imports a module"),
        ({"init_lora_weights": "pissa_niter_4"}, "cannot be repeated exactly"),
        ({"init_lora_weights": "loftq"}, "cannot be repeated exactly"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        read_adapter(folder)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed("model.layers", "model.model.layers"), "which .* lacks"),
        (renamed("model.layers", "layers"), "which .* lacks"),
        (renamed("layers.1", "layers.7"), "layers.7.*which .* lacks"),
        (renamed(".lora_", ".factor_"), "no tensor ends in lora_A.weight"),
        (lambda t: {k: v for k, v in t.items() if LAYER not in k}, f"nothing for {LAYER}"),
        (
            lambda t: t | {key(LAYER, "A"): np.zeros((8, 63), "f4")},
            r"is \(64, 63\), but \(64, 64\)",
        ),
        (lambda t: t | {key(LAYER, "A"): np.zeros((8, 64), "i4")}, "not floating-point"),
        (lambda t: t | {"base_model.model.model.norm.weight": np.ones(64)}, "does not explain"),
    ],
)
def test_tensors_that_peft_would_pass_over_or_misplace_are_refused(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(InputError, match=message):
        read_adapter(folder)


@pytest.mark.parametrize("name", ["lora-fp32", "ia3"])
def test_a_wrong_base_is_refused(name, tmp_path):
    path = form(name).path
    with pytest.raises(InputError, match=r"which .* lacks"):
        read_adapter(path, str(form("fan-in-fan-out").base))
    with pytest.raises(InputError, match="does not exist"):
        read_adapter(path, str(tmp_path / "missing"))
    with pytest.raises(InputError, match=r"has no config\.json"):
        read_adapter(path, str(tmp_path))


def test_a_base_that_is_not_here_is_taken_by_name(folder):
    edit_config(folder, base_model_name_or_path="unsloth/some-model-bnb-4bit")
    assert read_adapter(folder).base == "unsloth/some-model-bnb-4bit"
    assert read_adapter(folder, "example/some-model").base == "example/some-model"


def test_a_base_saved_without_its_outer_name_still_fits(tmp_path):
    entry = form("fan-in-fan-out")
    entry.load_base().transformer.save_pretrained(tmp_path)
    assert read_adapter(entry.path, str(tmp_path)).base == str(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_old_keys_and_an_editors_encoding_still_load(folder, encoding, tmp_path):
    edit_config(folder, enable_lora=None, merge_weights=False, megatron_core="megatron.core")
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding)
    entry = form("lora-fp32")
    assert torch.equal(
        entry.stock_logits(save(read_adapter(folder), tmp_path / "out")), entry.logits
    )


def test_an_undeclared_classifier_head_is_declared(tmp_path):
    entry = form("classifier-head")
    folder = shutil.copytree(entry.path, tmp_path / "old")
    edit_config(folder, modules_to_save=None, task_type=None)
    adapter = read_adapter(folder)
    assert config_of(adapter)["modules_to_save"] == ["classifier", "pre_classifier"]
    assert torch.equal(entry.stock_logits(save(adapter, tmp_path / "out")), entry.logits)


def test_a_pickle_saved_on_cuda_becomes_safetensors(folder, monkeypatch):
    tensors = load_file(folder / WEIGHTS)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(tensors, folder / "adapter_model.bin")
    assert b"cuda:0" in (folder / "adapter_model.bin").read_bytes()
    expected = write_tensors(read_tensors((folder / WEIGHTS).read_bytes()))
    (folder / WEIGHTS).unlink()
    assert read_adapter(folder).files[WEIGHTS] == expected


def test_a_pickle_is_never_run(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"tensor": Trap()}, folder / "adapter_model.bin")
    with pytest.raises(InputError, match="holds more than tensors"):
        read_adapter(folder)
    assert not (folder / "ran").exists()
