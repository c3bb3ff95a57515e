"""Showing that every kind of module is applied, and doing so only once."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from epaup.errors import RefusedError, UnavailableError
from epaup.formats.safetensors import write_tensors
from epaup_rx.engines.checks import structure
from epaup_rx.engines.checks.values import Span, summarise
from tests.receiver.engines import models
from tests.receiver.engines.calls import live, rewrite

EVERY_KIND = [*models.SEVEN, "embed_tokens", "lm_head"]


def asked(server):
    """The routes of the calls that had a body, since the last time."""
    routes = [path for path, body in server.calls if body]
    server.calls.clear()
    return routes


def step(release, change):
    """The next version, with every value times `change`."""
    rewrite(release, lambda key, tensor: (key, tensor * np.float32(change)))
    return dataclasses.replace(release, version=release.version + 1)


@pytest.mark.parametrize(
    ("kind", "ignored", "flag"),
    [
        ("vllm", "lm_head", "--enable-lora-embedding-modules"),
        ("vllm", "embed_tokens", "--enable-lora-embedding-modules"),
        ("vllm", "k_proj", "add k_proj to --lora-target-modules"),
        ("sglang", "down_proj", "SGLang has no LoRA for that module"),
    ],
)
def test_one_ignored_kind_of_module_is_refused_with_its_flag(engine, server, make, ignored, flag):
    server.ignored_modules = [ignored]
    loaded = engine.load(make(target_modules=EVERY_KIND))
    with pytest.raises(RefusedError, match=f"(?s){ignored} it answers.*{flag}"):
        engine.probe(loaded)
    assert list(server.paths) == [loaded.name]


def test_a_kind_is_proven_by_the_first_step_that_changes_it(engine, server, make):
    server.ignored_modules = ["lm_head"]
    first = make(1, target_modules=["q_proj", "lm_head"])
    live(engine, rewrite(first, lambda key, t: (key, t * ("lm_head.lora_B" not in key))))
    with pytest.raises(RefusedError, match="lm_head"):
        live(engine, make(2, size=1e-6, target_modules=["q_proj", "lm_head"]))


def test_a_training_step_costs_the_engine_one_call(engine, server, make, monkeypatch):
    release = make()
    live(engine, release)
    asked(server)
    monkeypatch.setattr(structure, "verdict", None)
    monkeypatch.setattr(structure, "read_adapted", None)
    for _ in range(3):
        release = step(release, 1.01)
        live(engine, release)
        assert asked(server) == ["/v1/load_lora_adapter"]


@pytest.mark.parametrize("changes", [[100], [-1], [1.2, 1.2, 1.2]])
def test_values_that_jump_or_drift_far_are_probed_again(engine, server, make, changes):
    release = make()
    live(engine, release)
    for change in changes:
        asked(server)
        release = step(release, change)
        live(engine, release)
    assert asked(server) == ["/v1/load_lora_adapter", "/v1/completions", "/v1/completions"]


def test_another_tenant_is_probed_but_proves_nothing_again(engine, server, make):
    live(engine, make(1))
    asked(server)
    live(engine, dataclasses.replace(make(2, r=4, target_modules=["q_proj"]), name="other"))
    assert asked(server).count("/v1/load_lora_adapter") == 1


def test_a_step_that_is_not_probed_is_still_checked_for_nan(engine, make):
    def spoil(key, tensor):
        tensor = tensor.copy()
        tensor[-1, -1] = -np.inf if "1.mlp.up_proj.lora_B" in key else tensor[-1, -1]
        return key, tensor

    release = make()
    live(engine, release)
    with pytest.raises(RefusedError, match=r"infinity in .*1\.mlp\.up_proj\.lora_B"):
        engine.load(rewrite(step(release, 1.01), spoil))


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_restart_voids_what_was_proven(engine, server, make, is_loaded):
    release = make()
    loaded = live(engine, release)
    if not is_loaded:
        engine.unload(loaded)
        server.faults["/v1/models"] = 503, "starting"
        with pytest.raises(UnavailableError):
            engine.lost([])
    server.forget()
    server.ignored_modules = ["o_proj"]
    with pytest.raises(RefusedError, match="o_proj"):
        live(engine, step(release, 1.01))


def test_noise_does_not_pass_for_an_applied_module(engine, server, make):
    complete, noise = server.complete, np.random.default_rng(0)

    def noisily(*arguments):
        status, answer = complete(*arguments)
        (top,) = answer["choices"][0]["logprobs"]["top_logprobs"]
        top.update({token: value + noise.uniform(-0.05, 0.05) for token, value in top.items()})
        return status, answer

    server.complete, server.ignored_modules = noisily, ["v_proj"]
    with pytest.raises(RefusedError, match="v_proj"):
        live(engine, make())


def test_an_engine_that_computes_nan_by_itself_refuses_nothing(engine, server, make):
    loaded = engine.load(make())
    server.complete = lambda *request: server.error(400, "Out of range float: not JSON compliant")
    with pytest.raises(UnavailableError, match="NaN with no adapter"):
        engine.probe(loaded)


@pytest.mark.parametrize(
    ("code", "dtype"), [("F32", np.float32), ("F16", np.float16), ("BF16", ml_dtypes.bfloat16)]
)
@given(values=arrays(np.float32, st.integers(1, 20)))
def test_the_peak_is_the_largest_magnitude(tmp_path_factory, code, dtype, values):
    with np.errstate(all="ignore"):
        values = values.astype(dtype)
        expected = float(np.abs(values.astype(np.float32)).max())
    content = write_tensors({"a": values})
    file = tmp_path_factory.getbasetemp() / "peak.safetensors"
    file.write_bytes(content)
    peak = summarise(file, [Span(code, len(content) - values.nbytes, len(content))]).peak
    assert peak == (np.inf if np.isnan(expected) else expected)
