"""Which of a folder's files ship, and what is said of those that cannot."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from epaup.base.fingerprint import FINGERPRINT_FILE
from epaup.errors import InputError
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS
from epaup.system.progress import silent
from epaup_tx import Publisher
from epaup_tx.read.saved.companions import TOKENIZER_FILES
from epaup_tx.read.saved.source import read_saved
from tests.forms import form
from tests.loras import lora_of, random_factors, save


@pytest.fixture
def folder(tmp_path):
    return save(lora_of(random_factors()), tmp_path / "support")


def read(source, include=()):
    return read_saved(source, None, silent, include)


def add(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return set(files)


def test_every_file_that_a_tokenizer_of_transformers_saves_is_known():
    named = set()
    for source in Path(tf.__file__).parent.glob("models/*/tokenization_*.py"):
        table = source.read_text().partition("\nVOCAB_FILES_NAMES = ")[2].partition("}")[0]
        if table:
            named.update(ast.literal_eval(table + "}").values())
    assert len(named) > 20
    assert named <= set(TOKENIZER_FILES)


def test_a_processors_files_ship_and_unknown_ones_stay(folder):
    known = ["video_preprocessor_config.json", "source.spm", "qformer_tokenizer/tokenizer.json"]
    shipped = add(folder, dict.fromkeys(known, "{}"))
    add(folder, dict.fromkeys([".env", "args.json", "modeling_x.py", "runs/log"], "{}"))
    adapter = read(folder)
    assert set(adapter.files) == {CONFIG, WEIGHTS, *shipped}
    assert adapter.left_behind == (".env", "args.json", "modeling_x.py", "runs/")


def sentence_modules(*names):
    kinds = {name: name.partition("_")[2] or "Transformer" for name in ("", *names)}
    entries = [
        {"path": name, "type": f"sentence_transformers.models.{kinds[name]}"} for name in kinds
    ]
    return {"modules.json": json.dumps(entries)}


def test_a_sentence_transformers_modules_ship_with_no_pickle(folder):
    configs = ["config_sentence_transformers.json", "sentence_bert_config.json"]
    configs += ["1_Pooling/config.json", "2_Dense/config.json"]
    shipped = add(folder, dict.fromkeys(configs, "{}"))
    shipped |= add(folder, sentence_modules("1_Pooling", "2_Dense", "3_Normalize"))
    torch.save({"linear.weight": torch.eye(3)}, folder / "2_Dense" / "pytorch_model.bin")
    adapter = read(folder)
    assert set(adapter.files) == {CONFIG, WEIGHTS, "2_Dense/model.safetensors", *shipped}
    dense = load_file(save(adapter, folder.parent / "out") / "2_Dense" / "model.safetensors")
    assert torch.equal(dense["linear.weight"], torch.eye(3))
    shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(InputError, match="lists 1_Pooling, which is missing"):
        read(folder)


def test_a_module_cannot_ship_files_from_outside_the_folder(folder, tmp_path):
    add(tmp_path, {"private/config.json": "{}"})
    add(folder, sentence_modules("../private"))
    with pytest.raises(InputError, match="modules inside its folder"):
        read(folder)
    add(folder, sentence_modules("1_Pooling"))
    (folder / "1_Pooling").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="is a link to"):
        read(folder)


def test_globs_add_files_and_folders(folder):
    shipped = add(folder, dict.fromkeys(["labels.json", "extra/a/b.txt", "docs/a/c.md"], "x"))
    add(folder, dict.fromkeys(["extra/.secret", "docs/d.txt", "notes"], "x"))
    adapter = read(folder, ["*.json", "./extra/", "**/*.md"])
    assert set(adapter.files) == {CONFIG, WEIGHTS, *shipped}
    assert adapter.left_behind == ("notes",)


@pytest.mark.parametrize(
    ("glob", "message"),
    [
        ("*.yaml", "matches no file"),
        (".env", "hidden files never ship"),
        ("../*", "inside the adapter's folder"),
        ("/*", "inside the adapter's folder"),
        ("", "inside the adapter's folder"),
    ],
)
def test_a_glob_that_cannot_be_meant_is_refused(folder, glob, message):
    add(folder, {".env": "x"})
    with pytest.raises(InputError, match=message):
        read(folder, glob)


def test_a_value_head_ships(folder):
    torch.save({"v_head.summary.weight": torch.ones(1, 4)}, folder / "value_head.bin")
    assert "value_head.safetensors" in read(folder).files


def save_in_older_format(tensors, path):
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("non_lora_trainables.bin", torch.save),
        ("pytorch_model.bin", torch.save),
        ("head.pth", save_in_older_format),
        ("projector/model.safetensors", save_file),
        ("prompt.pt", lambda _, path: torch.save(torch.nn.Parameter(torch.ones(2)), path)),
        ("last.ckpt", lambda head, path: torch.save({"head": head, "param_groups": []}, path)),
    ],
)
def test_weights_beside_the_adapter_are_refused_unless_they_are_included(folder, name, write):
    (folder / name).parent.mkdir(exist_ok=True)
    write(torch.nn.Linear(2, 2).bfloat16().state_dict(), folder / name)
    with pytest.raises(InputError, match=f"{name} holds weights beside the adapter"):
        read(folder)
    assert name in read(folder, name).files


def test_a_trainers_state_and_other_saves_stay_and_unknown_tensors_get_a_note(folder):
    layer = torch.nn.Linear(2, 2)
    optimiser = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimiser.step()
    add(folder, {"config.json": "{}", "merged/config.json": "{}", "tokens.bin": "abc"})
    add(folder, {f"cache/{number}.npy": "" for number in range(3)})
    pointer = "version https://git-lfs.github.com/spec/v1"
    add(folder, {"optimizer.pt": pointer, "scaler.pt": pointer})
    save(lora_of(random_factors()), folder / "checkpoint-5")
    for name, content in {
        "opt_state.pt": optimiser.state_dict(),
        "seeds.pth": {"cpu": torch.get_rng_state()},
        "best.pt": load_file(folder / WEIGHTS),
        "non_lora_trainables.bin": {},
        "pytorch_model.bin": layer.state_dict(),
        "merged/pytorch_model.bin": layer.state_dict(),
        "checkpoint-5/head.pt": layer.state_dict(),
        "trainables.pt": load_file(folder / WEIGHTS) | layer.state_dict(),
        "model_head.pkl": {},
        "random_states_0.pkl": {},
        "scales.pt": {"logit_scale": torch.ones(1)},
    }.items():
        torch.save(content, folder / name)

    adapter = read(folder)

    assert set(adapter.files) == {CONFIG, WEIGHTS}
    noted = [note.split()[0] for note in adapter.changes]
    assert noted == ["cache/", "merged/", "model_head.pkl", "scales.pt", "trainables.pt"]


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_are_joined(folder, indexed):
    whole = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).unlink()
    names = [f"adapter_model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    tensors = read_tensors(whole)
    places = {key: names[place % 3] for place, key in enumerate(tensors)}
    for name in names:
        shard = {key: value for key, value in tensors.items() if places[key] == name}
        (folder / name).write_bytes(write_tensors(shard))
    if indexed:
        add(folder, {f"{WEIGHTS}.index.json": json.dumps({"weight_map": places})})
    for source in (folder, folder / names[1]):
        adapter = read(source)
        assert (adapter.files[WEIGHTS], adapter.left_behind) == (whole, ())
    shutil.copy(folder / names[0], folder / names[2])
    with pytest.raises(InputError, match="and so does another file"):
        read(folder)
    (folder / names[2]).unlink()
    with pytest.raises(InputError, match=f"{names[2]} is missing"):
        read(folder)


@pytest.mark.parametrize(
    ("kind", "named"), [("zip", "a zip"), ("gztar", "a gzip"), ("tar", "a tar"), ("xztar", "an xz")]
)
def test_an_archive_is_named(folder, kind, named):
    with pytest.raises(InputError, match=f"is {named} archive(?s:.*)unpack it"):
        read(shutil.make_archive(folder, kind, folder))


@pytest.mark.parametrize(
    ("files", "source", "named"),
    [
        (["a.gguf"], "a.gguf", "is a GGUF file"),
        (["a.gguf"], "", "is a folder of GGUF files"),
        ([CONFIG, "pytorch_adapter.bin"], "", "AdapterHub"),
        (["model_world_size_2_rank_0.pt"], "", "verl.model_merger"),
        (["__0_0.distcp"], "", "distributed checkpoint"),
        (["config.json", "pytorch_model.bin"], "", "a whole model"),
        ([CONFIG, "mine.safetensors"], "", "name the file of weights"),
    ],
)
def test_what_cannot_be_read_is_named_and_not_waited_for(files, source, named, tmp_path):
    add(tmp_path / "a", dict.fromkeys(files, "GGUF and more"))
    with pytest.raises(InputError, match=named) as refusal:
        read(tmp_path / "a" / source)
    assert "wait" not in refusal.value.hint


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://me:secret@127.0.0.1/run/a?key=secret", "^ftp://127.0.0.1/run/a is a URL"),
        ("hf://acme/support/tree/main", "give its Hub id, acme/support$"),
    ],
)
def test_another_url_is_named_without_its_secrets(url, message):
    with pytest.raises(InputError, match=message):
        read(url)


def test_a_language_models_bare_keys_are_not_taken_for_an_image_lora(folder):
    tensors = {f"transformer.h.0.attn.c_attn.lora_{x}.weight": np.ones((8, 8), "f4") for x in "AB"}
    add(folder, {CONFIG: json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["c_attn"]})})
    for name in (WEIGHTS, "other.safetensors"):
        (folder / name).write_bytes(write_tensors(tensors))
        assert set(read_tensors(read(folder / name).files[WEIGHTS])) == {
            PREFIX + key for key in tensors
        }


@pytest.mark.parametrize("changed", [CONFIG, WEIGHTS, "chat_template.jinja"])
def test_a_folder_that_is_saved_over_during_a_publish_is_refused(folder, changed):
    add(folder, {"chat_template.jinja": "x"})
    adapter = read(folder)
    shutil.copy(folder / changed, folder / "new")
    (folder / "new").replace(folder / changed)
    with Publisher() as publisher:
        with pytest.raises(InputError, match=f"{changed} changed while the adapter was read"):
            publisher.publish(adapter, "support")
        assert publisher.publish(folder, "support").version == 1


def test_a_pulled_release_is_published_again_as_it_is(tmp_path):
    with Publisher() as publisher:
        first = publisher.publish(form("added-tokens").path, "first")
        pulled = publisher.fetch("first")
        assert (pulled / FINGERPRINT_FILE).exists()
        second = publisher.publish(pulled, "second")
    assert (second.digest, second.left_behind) == (first.digest, ())
