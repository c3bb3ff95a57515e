"""The conversion to GGUF, and the management of llama-server against a stand-in."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from epaup.base.view import describe_visible
from epaup.errors import InputError, RefusedError, UnavailableError
from epaup_rx.engines.llamacpp.model import GgufModel
from epaup_rx.engines.registry import open_engine
from tests.fleet import eventually
from tests.receiver.engines import models
from tests.receiver.engines.calls import ask, live

STAND_IN = Path(__file__).with_name("llama_standin.py")
OTHER_END = {"eos_token": "<stop>", "added_tokens_decoder": {"127": {"content": "<stop>"}}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("base") / "tiny")


@pytest.fixture(scope="module")
def file(base):
    return models.save_gguf(base, base.with_name("tiny-F32.gguf"))


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    program = tmp_path / "llama-server"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{STAND_IN}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


@pytest.fixture
def engine(file, tmp_path):
    with opened(file) as engine:
        yield engine
    assert not servers()


@pytest.fixture
def make(base, tmp_path):
    folder = tmp_path / "a, b"
    return lambda *arguments, **options: models.adapter(base, folder, *arguments, **options)[1]


def opened(file):
    return contextlib.closing(open_engine(f"llama.cpp={file}", store=file.parent))


def servers(parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] if str(STAND_IN) in child.cmdline() else []
    return found


def answered_by(engine, loaded, **request):
    body = ask(engine, loaded, **request)[1]
    return body["model"], body["choices"][0]["text"].removesuffix("-derived")


@pytest.mark.parametrize("style", models.STYLES)
def test_the_gguf_holds_pefts_update_in_llama_cpps_row_order(engine, base, tmp_path, style):
    model, release = models.adapter(base, tmp_path, **models.STYLES[style])
    reader = gguf.GGUFReader(engine.load(release).file)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    assert reader.get_field("adapter.lora.alpha").contents() == 0
    for module, update in models.updates(model).items():
        a, b = (tensors.pop(f"{names.get_name(module)}.weight.lora_{side}") for side in "ab")
        expected = models.interleave(update, 32) if module[-6] in "qk" else update
        np.testing.assert_allclose(b @ a, expected, atol=1e-7)
    assert not tensors


def test_the_base_is_read_back_as_transformers_saved_it(base, file):
    weights = GgufModel(file).base.weights
    for name, matrix in describe_visible(str(base)).weights.items():
        np.testing.assert_array_equal(weights[name].rows(0, 40), matrix.rows(0, 40))


def test_a_lora_on_a_tied_head_gets_one_copy_of_the_base_with_its_own_head(engine, file, make):
    assert engine.load(make(1)).untied is None
    first, second = (engine.load(make(seed, target_modules=["lm_head"])) for seed in (2, 3))
    assert first.untied.samefile(second.untied)
    original, untied = (
        {t.name: t.data for t in gguf.GGUFReader(p).tensors} for p in (file, first.untied)
    )
    np.testing.assert_equal(untied, original | {"output.weight": original["token_embd.weight"]})


def test_a_quantised_base_is_known_by_its_name(base, make, tmp_path):
    file = models.save_gguf(base, tmp_path / "Tiny.Q8_0.gguf", quantised=True)
    with opened(file) as engine:
        assert live(engine, make()) and engine.embedding() is None
    other = file.rename(tmp_path / "tiny-instruct-Q8_0.gguf")
    with opened(other) as engine, pytest.raises(RefusedError, match="'tiny-instruct'"):
        engine.load(make())


def test_a_file_that_is_no_base_is_explained(engine, file, make, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:50_000])
    (tmp_path / "empty.gguf").touch()
    (tmp_path / "mamba.gguf").write_bytes(file.read_bytes().replace(b"llama", b"mamba"))
    for path, reason in [
        (engine.load(make()).file, "is an adapter"),
        (tmp_path / "cut.gguf", "cannot be read"),
        (tmp_path / "empty.gguf", "cannot be read"),
        (tmp_path / "mamba.gguf", "is a mamba model"),
    ]:
        with pytest.raises(InputError, match=reason):
            opened(path)


def test_a_missing_program_is_explained(file, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="not on the PATH"):
        opened(file)


def test_one_server_answers_for_every_adapter(engine, make):
    first, second, third = (live(engine, make(seed)) for seed in (1, 2, 3))
    engine.unload(first)
    fourth = live(engine, make(4))
    eventually(lambda: len(servers()) == 1)
    for version, loaded in enumerate((second, third, fourth), 2):
        own_choice = [{"id": 0, "scale": 1}]
        assert answered_by(engine, loaded, lora=own_choice) == (f"support@{version}", f"v{version}")


def test_the_old_server_ends_with_its_last_answer(engine, make, tmp_path):
    old, gate = live(engine, make(1)), tmp_path / "gate"

    async def swap():
        answer = await engine.answer(old, "completions", {"stream": True, "prompt": str(gate)})
        await asyncio.to_thread(live, engine, make(2))
        assert len(servers()) == 2
        gate.touch()
        return b"".join([chunk async for chunk in answer.body])

    assert asyncio.run(swap()).endswith(b"[DONE]\n\n")
    eventually(lambda: len(servers()) == 1)


def test_a_release_that_fails_leaves_the_running_server_alone(engine, make, monkeypatch):
    good = live(engine, make(1))
    before = servers()
    monkeypatch.setenv("STAND_IN_IGNORES", "v2-derived")
    ignored = engine.load(make(2))
    with pytest.raises(RefusedError, match="as the base model does"):
        engine.probe(ignored)
    engine.unload(ignored)
    for said, error in [
        ("failed to apply lora adapter: incorrect shape", RefusedError),
        ("failed to allocate buffer for kv cache", UnavailableError),
        ("failed to apply lora adapter: std::bad_alloc", UnavailableError),
    ]:
        monkeypatch.setenv("STAND_IN_FAILS", said)
        with pytest.raises(error, match=said):
            engine.load(make(3))
    eventually(lambda: servers() == before)
    assert answered_by(engine, good) == ("support@1", "v1")


def test_a_dead_server_loses_its_adapters(engine, make):
    release = make()
    loaded = live(engine, release)
    servers()[0].kill()
    assert eventually(lambda: engine.lost([loaded])) == [loaded]
    with pytest.raises(UnavailableError):
        ask(engine, loaded)
    assert answered_by(engine, live(engine, release)) == ("support@1", "v1")


def test_a_killed_receiver_leaves_no_server_and_no_socket(file):
    script = """if True:
        import sys, pathlib
        from epaup_rx.engines.llamacpp.server import Server
        file = pathlib.Path(sys.argv[1])
        Server("llama-server", file, [file]).wait_until_ready()
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, file], **pipes) as receiver:
        receiver.stdout.readline()
        (server,) = servers(receiver.pid)
        socket = Path(server.cmdline()[server.cmdline().index("--host") + 1])
        assert socket.is_socket()
        receiver.kill()
    eventually(lambda: not server.is_running() and not socket.parent.exists())


def test_the_base_answers_with_no_adapter_and_beside_them(engine, make):
    assert answered_by(engine, None, model="tiny") == ("tiny", "base")
    loaded = live(engine, make())
    assert answered_by(engine, None, model="tiny") == ("tiny", "base")
    assert answered_by(engine, loaded) == ("support@1", "v1")
    eventually(lambda: len(servers()) == 1)


@pytest.mark.parametrize("given", [None, "on"])
def test_a_server_is_not_fitted_to_what_its_predecessor_leaves(engine, make, monkeypatch, given):
    monkeypatch.delenv("LLAMA_ARG_FIT", raising=False)
    if given:
        monkeypatch.setenv("LLAMA_ARG_FIT", given)
    live(engine, make())
    assert servers()[0].environ()["LLAMA_ARG_FIT"] == (given or "off")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("chat_template.jinja", "{{ eos_token }}\n", None),
        ("chat_template.jinja", "own", "LLAMA_ARG_CHAT_TEMPLATE_FILE"),
        ("generation_config.json", '{"eos_token_id": 127}', None),
        ("tokenizer_config.json", json.dumps(OTHER_END), "would not use its eos_token"),
        ("generation_config.json", '{"eos_token_id": [127, 5]}', "its end token, 5"),
    ],
)
def test_chats_are_answered_only_in_the_adapters_format(
    engine, make, monkeypatch, name, content, reason
):
    monkeypatch.setenv("STAND_IN_TEMPLATE", "{{ eos_token }}")
    release = make()
    (release.path / name).write_text(content)
    loaded = live(engine, release)
    assert ask(engine, loaded, prompt="hi")[0] == 200
    with pytest.raises(InputError, match=reason) if reason else contextlib.nullcontext():
        assert ask(engine, loaded, "chat/completions", messages=[])[0] == 200
