"""From a trainer's base to an engine's: what is served has the trainer's logits."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from epaup.base.fingerprint import FINGERPRINT_FILE, TrainedOn, identify_saved, read_fingerprint
from epaup.base.fit import fit, read_adapted
from epaup.base.view import BaseView
from epaup.errors import BaseMismatchError, RefusedError
from epaup.formats.safetensors import read_layout
from epaup.lora import CONFIG, WEIGHTS
from epaup.system.progress import silent
from epaup_rx.engines.checks.describe import describe_base
from epaup_rx.engines.llamacpp.model import GgufModel
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from epaup_tx import Publisher
from epaup_tx.inspection import inspect
from epaup_tx.method.training.job import Job
from epaup_tx.method.training.run import run_job
from epaup_tx.pack.packer import _identity_of, as_shipped
from epaup_tx.read.files import write_folder
from epaup_tx.read.reader import read_adapter
from tests.architectures import TEXT, TOKENS, saved_base
from tests.forms import lora
from tests.receiver.engines import models
from tests.receiver.in_process import edited, stored, trained

pytestmark = pytest.mark.filterwarnings("ignore")

LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}


@pytest.fixture
def release(tmp_path_factory):
    def release(source, base=None):
        """What a receiver would hold of a publish."""
        adapter, folder = read_adapter(source, base), tmp_path_factory.mktemp("release")
        write_folder(folder, as_shipped(adapter).files)
        return stored(folder, base=_identity_of(adapter).base)

    return release


def load(base, **options):
    return tf.AutoModelForCausalLM.from_pretrained(base, **options)


def judge(view, release):
    """As a server's engine does, before and after it fetches."""
    fit(view, None, TrainedOn.of(release.base))
    adapted = read_adapted(
        (release.path / CONFIG).read_bytes(), read_layout(release.path / WEIGHTS)
    )
    fit(view, adapted, TrainedOn.of(release.base, release.path))


def server_on(base, **options):
    return describe_base(str(base), "alias", **options)


def assert_serves(engine, release, model, tokens=TOKENS):
    loaded = engine.load(release)
    torch.testing.assert_close(loaded.model(tokens).logits, model(tokens).logits.detach())
    engine.unload(loaded)


def as_in_format_2(release):
    """Its fingerprint had only samples."""
    fingerprint = read_fingerprint((release.path / FINGERPRINT_FILE).read_bytes())
    older = type(fingerprint)(samples=fingerprint.samples)
    (release.path / FINGERPRINT_FILE).write_bytes(older.SerializeToString())
    return release


def test_another_rope_is_refused_by_every_engine_until_it_runs_that_rope(release, tmp_path):
    base = models.save_model(tmp_path / "tiny")
    model = trained(load(base, rope_parameters=dict(LINEAR)), lora(), tmp_path / "adapter")
    published = release(model)
    cause = 'rope_type is "linear" there and "default" here'

    with pytest.raises(BaseMismatchError, match=cause):
        PyTorchEngine(str(base), "cpu").load(published)
    gguf = GgufModel(models.save_gguf(base, tmp_path / "tiny.gguf")).base
    for view in (server_on(base), gguf):
        with pytest.raises(BaseMismatchError, match=cause):
            judge(view, published)

    assert_serves(PyTorchEngine(load(base, rope_parameters=dict(LINEAR))), published, model)
    judge(server_on(base, overrides={"rope_parameters": LINEAR}), published)
    judge(gguf, release(tmp_path / "adapter"))
    PyTorchEngine(str(base), "cpu", allow_base_mismatch=True).load(published)
    judge(server_on(base), as_in_format_2(published))


def test_each_classifier_scores_the_token_that_its_trainer_scored(release, tmp_path):
    base, engine = saved_base("llama"), PyTorchEngine(str(saved_base("llama")), "cpu")
    model = tf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    model = trained(model, lora(task_type="SEQ_CLS"), tmp_path)
    scores = []
    # A folder does not say, so it gets the base's own again.
    for pad, source in [(0, model), (int(TOKENS[0, -1]), model), (0, tmp_path)]:
        model.config.pad_token_id = pad
        assert_serves(engine, release(source), model)
        scores.append(model(TOKENS).logits.item())
    assert scores[0] != scores[1]


def test_layers_that_an_adapter_repeats_are_not_taken_for_another_base(release, tmp_path):
    base = saved_base("llama")
    model = trained(load(base), lora(layer_replication=[(1, 2), (0, 2)]), tmp_path)
    assert_serves(PyTorchEngine(str(base), "cpu"), release(model), model)


def test_experts_that_are_stored_transposed_fit_and_other_experts_do_not(release, tmp_path):
    def save(name, experts):
        sizes = {"num_local_experts": experts, "intermediate_size_mlp": 48}
        model = tf.Llama4ForCausalLM(tf.Llama4TextConfig(**TEXT, **sizes))
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.1)
        model.save_pretrained(tmp_path / name)
        return tmp_path / name

    base, other = save("base", 4), save("other", 2)
    config = lora([], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = trained(load(base), config, tmp_path / "adapter")
    published = release(tmp_path / "adapter")
    assert_serves(PyTorchEngine(str(base), "cpu"), published, model)
    judge(server_on(base), published)
    with pytest.raises(RefusedError, match=r"has 4 experts of width 32, but .* has 2 of"):
        PyTorchEngine(str(other), "cpu", allow_base_mismatch=True).load(published)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub's cache, with other weights at acme/tiny's tag v1 than at its main."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, ref in enumerate(["v1", "main"]):
        models.save_model(repository / "snapshots" / (str(seed) * 40), seed)
        (repository / "refs" / ref).write_text(str(seed) * 40)
    return repository


@pytest.mark.parametrize("revision", ["v1", "0" * 40])
def test_the_base_is_the_revision_that_peft_would_load(revision, hub, release, tmp_path):
    base = load("acme/tiny", revision=revision)
    model = models.randomise(peft.get_peft_model(base, lora(), revision=revision).eval(), 0)
    model.save_pretrained(tmp_path / "pinned", save_embedding_layers=False)
    unpinned = edited(tmp_path / "pinned", tmp_path / "unpinned", revision=None)

    for published in (release(tmp_path / "pinned"), release(unpinned, f"acme/tiny@{revision}")):
        assert_serves(PyTorchEngine("acme/tiny@v1", "cpu"), published, model)
        judge(server_on("acme/tiny", revision="v1"), published)
        with pytest.raises(BaseMismatchError, match=r"trained on 'acme/tiny.*differs"):
            judge(server_on("acme/tiny"), published)

    for weights in hub.rglob("*.safetensors"):
        weights.unlink()
    judge(server_on("acme/tiny", revision="v1"), published)
    with pytest.raises(BaseMismatchError, match=f"tiny@{revision}', but .* at 'main'"):
        judge(server_on("acme/tiny"), published)


def test_train_records_the_revision_that_it_was_given(hub, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"text": "the same base"}))
    run_job(Job("acme/tiny@v1", data, tmp_path / "out", steps=1), silent)
    config = peft.PeftConfig.from_pretrained(tmp_path / "out")
    assert (config.base_model_name_or_path, config.revision) == ("acme/tiny", "v1")
    assert read_adapter(tmp_path / "out").base == "acme/tiny@v1"


def test_a_rescaled_copy_is_refused_just_for_what_it_would_get_wrong(release, tmp_path):
    """As AWQ does, a scale is moved from a norm into the layers after it."""
    base = saved_base("llama")

    def rescaled():
        model = load(base)
        layer = model.model.layers[0]
        layer.input_layernorm.weight.data /= 2
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(layer.self_attn, name).weight.data *= 2
        model.config.quantization_config = {"quant_method": "awq"}
        return model

    on_plain = trained(load(base), lora(), tmp_path / "plain")
    on_copy = trained(rescaled(), lora(), tmp_path / "copy")
    on_head = trained(load(base), lora(["lm_head"]), tmp_path / "head")
    assert not torch.allclose(on_plain(TOKENS).logits, on_copy(TOKENS).logits, atol=1e-3)

    plain, copy = PyTorchEngine(load(base)), PyTorchEngine(rescaled())
    assert_serves(copy, release(on_head), on_head)
    assert_serves(copy, release(on_copy), on_copy)
    for engine, published in [(copy, release(on_plain)), (plain, release(on_copy))]:
        engine.check_base(published.base)
        with pytest.raises(BaseMismatchError, match="awq rescales"):
            engine.load(published)
    copy.load(as_in_format_2(release(on_plain)))

    without_weights = BaseView(("acme/llama-AWQ",), rescaled().config.to_dict())
    judge(without_weights, release(on_head))
    with pytest.raises(BaseMismatchError, match="awq rescales"):
        judge(without_weights, release(on_plain))


def test_a_merge_is_refused_where_the_merged_weights_cannot_be_compared(release, tmp_path):
    base = saved_base("llama")
    merged = trained(load(base), lora(), tmp_path / "first").merge_and_unload()
    second = trained(merged, lora(["k_proj"]), tmp_path / "second")

    def in_8_bits(folder, name):
        copy = shutil.copytree(folder, tmp_path / name)
        weights = load_file(folder / "model.safetensors")
        weights |= {k: w.to(torch.float8_e4m3fn) for k, w in weights.items() if "_proj" in k}
        save_file(weights, copy / "model.safetensors")
        return server_on(copy, overrides={"quantization_config": {"quant_method": "fp8"}})

    published = release(second)
    for view in (in_8_bits(base, "llama-FP8"), BaseView(("acme/llama",))):
        judge(view, release(tmp_path / "first"))
        with pytest.raises(BaseMismatchError, match=r"q_proj\.weight was not that of 'llama'"):
            judge(view, published)
    second.unload().save_pretrained(tmp_path / "tuned")
    judge(in_8_bits(tmp_path / "tuned", "tuned-FP8"), published)


def test_codes_that_bitsandbytes_packs_into_floats_are_not_taken_for_weights(release, tmp_path):
    base = saved_base("llama")
    model = trained(load(base), lora(), tmp_path)
    layer = model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj.base_layer")
    layer.weight.data = torch.randn(128, 1)
    with pytest.raises(BaseMismatchError, match="q_proj"):
        judge(server_on(base), release(model))
    layer.quant_storage = torch.float32
    judge(server_on(base), release(model))


def test_what_mlx_rewrites_is_left_out_and_the_rest_compared(tmp_path):
    """mlx-lm's `sanitize` adds 1 to Qwen3.5's norms."""
    base, copy = saved_base("qwen3.5"), tmp_path / "copy"
    shutil.copytree(base, copy)
    weights = load_file(base / "model.safetensors")
    weights = {key: value + key.endswith("norm.weight") for key, value in weights.items()}

    def judge_copy():
        save_file(weights, copy / "model.safetensors", {"format": "mlx"})
        identity = identify_saved(str(copy))
        trained_on = TrainedOn(identity.base.SerializeToString(), identity.files[FINGERPRINT_FILE])
        fit(server_on(base), None, trained_on)

    judge_copy()
    weights["lm_head.weight"] *= 2
    with pytest.raises(BaseMismatchError, match="lm_head"):
        judge_copy()


def test_inspect_goes_by_the_base_that_was_signed(fleet, tmp_path):
    base = saved_base("llama")
    trained(load(base), lora(), tmp_path / "right")
    wrong = str(saved_base("gpt2"))
    misnamed = edited(tmp_path / "right", tmp_path / "wrong", base_model_name_or_path=wrong)
    with Publisher() as publisher:
        publisher.publish(tmp_path / "right", "support")
        publisher.publish(misnamed, "support", base="acme/right-8b")
    assert inspect("support@1").base == str(base)
    assert inspect("support@2").base == "acme/right-8b"
