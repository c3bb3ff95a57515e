import copy
import dataclasses
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers

from epaup.base.fingerprint import identify_saved
from epaup.codec.expand import Embedding
from epaup.errors import InputError, RefusedError
from epaup.formats.base_model import SavedModel
from epaup.lora.compatibility import METHODS
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from tests.forms import FORMS, QV, lora
from tests.receiver.in_process import (
    WEIGHTS,
    edited,
    go_live,
    lies_in,
    mappings_of,
    next_step,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore")

CONVERTED_AT_PUBLISH = {"pissa", "pickle-bin", "full-finetune"}
Q = "base_model.model.model.layers.0.self_attn.q_proj"
HOSTILE = r"(.|.|..)*\d{3}"
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 4, "adapter_layers": 2},
    "C3A": {"block_size": 16},
    "CPT": {"cpt_token_ids": [3, 4, 5, 6]},
    "FOURIERFT": {"n_frequency": 100},
    "FROD": {"progressbar": False},
    "GRALORA": {"r": 8},
    "IA3": {"target_modules": ".*(k|down)_proj", "feedforward_modules": ".*down_proj"},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "LOHA": {"rank_pattern": {r".*\.1\..*": 2}, "alpha_pattern": {"v_proj": 3}},
    "MISS": {"r": 8},
    "OFT": {"oft_block_size": 8},
    "PSOFT": {"r": 4},
    "P_TUNING": {"encoder_hidden_size": 16},
    "RANDLORA": {"r": 8},
    "ROAD": {"group_size": 16},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 4]},
    "VBLORA": {"vector_length": 16, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 100},
}


@pytest.fixture
def plain(form):
    return form("lora-fp32")


def assert_same(found, expected):
    # Not bit for bit, since a BLAS may sum in another order for another alignment.
    torch.testing.assert_close(found, expected.detach(), rtol=1e-5, atol=2e-6)


def assert_intact(base, before):
    assert repr(base) == repr(before) and base.config.to_dict() == before.config.to_dict()
    assert all(torch.equal(t, before.state_dict()[key]) for key, t in base.state_dict().items())
    assert all(weight.requires_grad for weight in base.parameters())


@pytest.mark.parametrize("name", [name for name in FORMS if name not in CONVERTED_AT_PUBLISH])
def test_each_form_has_stock_logits_from_its_mapping_on_an_intact_base(form, name, tmp_path):
    entry = form(name)
    base = entry.load_base()
    before, engine = copy.deepcopy(base), PyTorchEngine(base)
    steps = [next_step(entry.path, tmp_path / str(step), step) for step in range(2)]

    for folder in [entry.path, *steps]:
        loaded = go_live(engine, folder, base=identify_saved(str(entry.base)).base)
        assert_same(loaded.model(**entry.inputs).logits, entry.stock_logits(folder))

        # Stock PEFT's own mapping of the file is gone by now.
        mappings = mappings_of(folder / WEIGHTS)
        assert all(lies_in(tensor, mappings) for tensor in loaded.mapped.tensors.values())
        shared = {tensor.data_ptr() for tensor in base.state_dict().values()}
        for key, tensor in loaded.model.state_dict().items():
            unused = "trainable_tokens_original" in key
            assert tensor.data_ptr() in shared or lies_in(tensor, mappings) or unused, key
        assert loaded.detail == "PyTorch, mapped"
        engine.unload(loaded)
    assert_intact(base, before)


@pytest.mark.parametrize("method", sorted(METHODS))
def test_each_method_of_peft_has_stock_logits(plain, method, tmp_path):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    usual = {"task_type": "CAUSAL_LM", "target_modules": QV, "num_virtual_tokens": 4}
    fields = {field.name for field in dataclasses.fields(kind)}
    options = {key: value for key, value in usual.items() if key in fields}
    trained(plain.load_base(), kind(**options | OPTIONS.get(method, {})), tmp_path / "0")
    tasks = fields & {"n_tasks", "num_tasks"}
    inputs = plain.inputs | ({"task_ids": torch.tensor([0, 0])} if tasks else {})
    base = plain.load_base()
    before, engine = copy.deepcopy(base), PyTorchEngine(base)

    for folder in (tmp_path / "0", next_step(tmp_path / "0", tmp_path / "1")):
        loaded = go_live(engine, folder)
        stock = peft.PeftModel.from_pretrained(plain.load_base(), str(folder))
        assert_same(loaded.model(**inputs).logits, stock(**inputs).logits)
        with loaded.model.disable_adapter():
            inner = loaded.model.get_base_model()
            assert_same(inner(**plain.inputs).logits, before(**plain.inputs).logits)
        engine.unload(loaded)
    assert_intact(base, before)


@pytest.mark.parametrize(
    "config",
    [
        lora(layers_to_transform=[1], layers_pattern=["h", "l.*rs"]),
        lora("all-linear", exclude_modules=r".*\.0\.mlp\..*"),
        lora(layer_replication=[[0, 2], [0, 2]], rank_pattern={r"layers\.3\..*": 2}),
        lora(alora_invocation_tokens=[5, 7]),
        lora(modules_to_save=["norm", "input_layernorm"]),
        lora([*QV, "embed_tokens"], use_dora=True),
        lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        lora(["embed_tokens"], ensure_weight_tying=True),
        lora(init_lora_weights="orthogonal"),
    ],
)
def test_rarer_lora_options_have_the_trained_logits(form, config, tmp_path):
    entry = form("embedding-lora-tied")
    model = trained(entry.load_base(), config, tmp_path)
    loaded = go_live(PyTorchEngine(entry.load_base()), tmp_path)
    assert_same(loaded.model(**entry.inputs).logits, model(**entry.inputs).logits)


@pytest.mark.parametrize("base_form", ["embedding-lora", "embedding-lora-tied"])
@pytest.mark.parametrize("size", [120, 136])
@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora([*QV, "embed_tokens", "lm_head"]),
        lora(trainable_token_indices=[3, 119]),
        lora(modules_to_save=["embed_tokens", "lm_head"]),
    ],
)
def test_a_resized_vocabulary_needs_no_resized_base(form, base_form, size, config, tmp_path):
    entry = form(base_form)
    resized, base = entry.load_base(), entry.load_base()
    resized.resize_token_embeddings(size, mean_resizing=False)
    model, before = trained(resized, copy.deepcopy(config), tmp_path), copy.deepcopy(base)
    tokens = torch.tensor([[3, 119, size - 1, 8]])

    loaded = go_live(PyTorchEngine(base), tmp_path)

    assert_same(loaded.model(tokens, labels=tokens).logits, model(tokens).logits)
    assert_intact(base, before)


@pytest.mark.parametrize("name", ["lora-fp32", "lora-bf16", "dora", "added-tokens"])
def test_a_bfloat16_base_has_stock_logits(form, name):
    entry = form(name)
    loaded = go_live(PyTorchEngine(entry.load_base().bfloat16()), entry.path)
    stock = peft.PeftModel.from_pretrained(entry.load_base(resize=True).bfloat16(), str(entry.path))

    torch.testing.assert_close(loaded.model(**entry.inputs).logits, stock(**entry.inputs).logits)
    assert ("cast" in loaded.detail) == (name == "added-tokens")


def test_adalora_with_pruned_ranks_has_stock_logits(plain, tmp_path):
    config = peft.AdaLoraConfig(target_modules=["q_proj"], init_r=4, total_step=10)
    config.rank_pattern = {
        f"model.layers.{layer}.self_attn.q_proj.lora_E.default": [True, layer == 0, False, True]
        for layer in range(2)
    }
    trained(plain.load_base(), config, tmp_path)
    loaded = go_live(PyTorchEngine(plain.load_base()), tmp_path)
    assert_same(loaded.model(**plain.inputs).logits, plain.stock_logits(tmp_path))


@pytest.mark.parametrize(
    "targets", [["gate_proj", "up_proj", "down_proj"], r".*(gate|up|down)_proj"]
)
def test_experts_from_before_they_were_fused_have_stock_logits(form, targets, tmp_path):
    entry, engine = form("moe-experts"), PyTorchEngine(form("moe-experts").load_base())
    sizes = {"gate": (24, 64), "up": (24, 64), "down": (64, 24)}

    def by_expert(_):
        return {
            f"base_model.model.model.layers.{n // 4}.mlp.experts.{n % 4}.{name}_proj.{side}.weight": (
                0.1 * torch.randn(shape)
            )
            for n in range(8)
            for name, (rows, columns) in sizes.items()
            for side, shape in {"lora_A": (8, columns), "lora_B": (rows, 8)}.items()
        }

    for step in range(2):
        torch.manual_seed(step)
        options = {"target_modules": targets, "target_parameters": None}
        folder = edited(entry.path, tmp_path / str(step), by_expert, **options)
        loaded = go_live(engine, folder)
        assert_same(loaded.model(**entry.inputs).logits, entry.stock_logits(folder))
        assert "converted" in loaded.detail


def test_a_module_that_is_no_transformers_model_keeps_its_attention_weights(tmp_path):
    torch.manual_seed(0)
    base = torch.nn.TransformerEncoderLayer(8, 2, 16).eval()
    before, x = copy.deepcopy(base.state_dict()), torch.randn(3, 1, 8)
    config = peft.LoraConfig(target_modules=["self_attn", "linear1"])
    model = trained(copy.deepcopy(base), config, tmp_path)

    assert_same(go_live(PyTorchEngine(base), tmp_path).model(x), model(x))
    assert all(torch.equal(tensor, before[key]) for key, tensor in base.state_dict().items())


@pytest.mark.parametrize("name", ["all-linear", "prompt-tuning", "moe-experts"])
def test_threads_get_their_own_version_while_others_load_and_the_base_runs(form, name, tmp_path):
    entry = form(name)
    base, prompt = entry.load_base(), entry.inputs["input_ids"][:1]
    engine, done = PyTorchEngine(base), threading.Event()
    folders = [next_step(entry.path, tmp_path / str(step), step) for step in range(3)]
    models = [base, *(go_live(engine, folder).model for folder in folders[:2])]

    def run(model):
        options = {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(input_ids=prompt, min_new_tokens=4, max_new_tokens=4, **options)
        assert not torch.nn.Linear(2, 2).weight.is_meta
        return torch.cat(output.logits)

    def churn():
        while not done.is_set():
            engine.unload(go_live(engine, folders[2]))
            engine._trees.clear()

    alone = [run(model) for model in models]
    with ThreadPoolExecutor(7) as pool:
        churning = pool.submit(churn)
        try:
            together = list(pool.map(run, models * 10))
        finally:
            done.set()
        churning.result()
    assert not torch.allclose(alone[1], alone[2]) and not torch.allclose(alone[0], alone[1])
    assert all(map(torch.equal, together, alone * 10))


def test_a_drained_tree_is_reused_and_lets_go_of_its_file(plain, tmp_path):
    engine, folder = PyTorchEngine(plain.load_base()), next_step(plain.path, tmp_path / "1")
    old = go_live(engine, folder)
    tree, kept = old.tree, old.model
    engine.unload(old)
    del old
    assert not mappings_of(folder / WEIGHTS)

    # PEFT writes its targets in any order.
    targets = list(kept.active_peft_config.target_modules)
    for step, order in enumerate([sorted(targets), sorted(targets, reverse=True)]):
        new = go_live(engine, edited(plain.path, tmp_path / f"again-{step}", target_modules=order))
        assert new.tree is tree
        assert_same(new.model(**plain.inputs).logits, plain.logits)
        new.model.generate(plain.inputs["input_ids"], max_new_tokens=1)
        with pytest.raises(InputError, match="has been unloaded"):
            kept.generate(plain.inputs["input_ids"])
        engine.unload(new)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda model: model.half(),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.get_submodule(Q).scale_layer(3),
        lambda model: model.lm_head.register_forward_hook(lambda _, inputs, output: -output),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: setattr(model.generation_config, "min_new_tokens", 9),
    ],
)
def test_a_tree_is_not_reused_for_another_scale_or_after_a_user_changed_it(plain, meddle, tmp_path):
    engine = PyTorchEngine(plain.load_base())
    for folder in [plain.path, edited(plain.path, tmp_path / "scaled", lora_alpha=3), plain.path]:
        loaded = go_live(engine, folder)
        assert_same(loaded.model(**plain.inputs).logits, plain.stock_logits(folder))
        assert not loaded.model.generation_config.min_new_tokens
        meddle(loaded.model)
        engine.unload(loaded)


def test_loading_in_inference_mode_leaves_a_tree_fit_for_any_mode(plain):
    with torch.inference_mode():
        engine = PyTorchEngine(plain.load_base())
        engine.unload(go_live(engine, plain.path))
    assert_same(go_live(engine, plain.path).model(**plain.inputs).logits, plain.logits)


def test_loading_a_lora_draws_no_random_numbers(plain):
    engine, state = PyTorchEngine(plain.load_base()), torch.get_rng_state()
    go_live(engine, plain.path)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter", "unload"])
def test_a_version_cannot_be_merged_into_the_shared_base(plain, method):
    loaded = go_live(PyTorchEngine(plain.load_base()), plain.path)
    with pytest.raises(InputError, match="share"):
        getattr(loaded.model, method)()


def without(ending):
    return lambda tensors: {key: t for key, t in tensors.items() if not key.endswith(ending)}


def with_tensor(key, tensor):
    return lambda tensors: tensors | {key: tensor}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("lora-fp32", {"tensors": without("0.self_attn.q_proj.lora_B.weight")}, f"no {Q}.lora_B"),
        ("lora-fp32", {"target_modules": [*QV, "k_proj"]}, "lack .*k_proj.lora_A"),
        ("lora-fp32", {"target_modules": ["q_proj"]}, "no place for the tensor .*v_proj"),
        ("lora-fp32", {"target_modules": ["c_attn"]}, "not found in the base model"),
        ("lora-fp32", {"target_modules": "c_.*"}, "names nothing in this model"),
        ("lora-fp32", {"target_modules": "(q_proj"}, "not a valid regular expression"),
        ("lora-fp32", {"tensors": lambda ts: {k[11:]: t for k, t in ts.items()}}, "no place"),
        (
            "lora-fp32",
            {"tensors": with_tensor(f"{Q}.base_layer.weight", torch.ones(64, 64))},
            "no place for the tensor .*base_layer",
        ),
        (
            "lora-fp32",
            {"tensors": with_tensor(f"{Q}.lora_A.weight", torch.ones(8, 32))},
            r"is \(64, 32\), but \(64, 64\)",
        ),
        ("lora-fp32", {"r": 1 << 24}, "its factors have shapes"),
        ("lora-fp32", {"r": "8"}, "r must be a positive whole number"),
        (
            "lora-fp32",
            {"tensors": with_tensor(f"{Q}.lora_A.weight", torch.full((8, 64), torch.nan))},
            "lora_A.weight holds NaN",
        ),
        ("lora-fp32", {"tensors": lambda ts: {k: t * 1e30 for k, t in ts.items()}}, "logits are"),
        ("lora-fp32", {"megatron_config": {"a": 1}, "megatron_core": "this"}, "import the module"),
        ("lora-fp32", {"init_lora_weights": "olora"}, "initialised with olora"),
        ("lora-fp32", {"layer_replication": [[0, 2]] * 1000}, "more than 1024 layers"),
        ("lora-fp32", {"peft_type": "XLORA"}, "type 'XLORA'"),
        ("lora-fp32", {"peft_type": None}, "type None"),
        ("pissa", {}, "initialised with pissa"),
        ("dora", {"tensors": without("lora_magnitude_vector")}, "lack .*magnitude"),
        ("classifier-head", {"tensors": without(".classifier.weight")}, "lack .*classifier"),
        ("prompt-tuning", {"tensors": lambda _: {"x": torch.ones(1)}}, "lack prompt_embeddings"),
        (
            "lora-fp32",
            {"tensors": with_tensor("base_model.model.lm_head.weight", torch.ones(130, 64))},
            "embedding's new rows are in neither",
        ),
    ],
)
def test_what_peft_would_get_wrong_is_refused_and_the_live_version_stays(
    form, name, changes, reason, tmp_path
):
    entry = form(name)
    base = entry.load_base()
    before, engine = copy.deepcopy(base), PyTorchEngine(base)
    good = entry.path if name != "pissa" else form("lora-fp32").path
    live = go_live(engine, good)

    with pytest.raises(RefusedError, match=reason):
        go_live(engine, edited(entry.path, tmp_path / "bad", **changes), 2)

    assert_same(live.model(**entry.inputs).logits, entry.stock_logits(good))
    assert_intact(base, before)


def test_a_pickle_is_never_opened(form):
    entry = form("pickle-bin")
    with pytest.raises(RefusedError, match=r"lacks .*adapter_model\.safetensors"):
        go_live(PyTorchEngine(entry.load_base()), entry.path)


def test_large_finite_values_are_not_taken_for_infinite(form, tmp_path):
    entry = form("lora-fp16")
    large = with_tensor(f"{Q}.lora_A.weight", torch.full((8, 64), 6e4).half())
    assert go_live(PyTorchEngine(entry.load_base()), edited(entry.path, tmp_path / "a", large))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lora-fp32", {"target_modules": "MARK|.*[qv]_proj"}),
        ("lora-fp32", {"exclude_modules": "MARK.*"}),
        ("lora-fp32", {"rank_pattern": {"MARK|q_proj": 8}, "alpha_pattern": {"MARK.*": 1}}),
        ("lora-fp32", {"layers_pattern": "(?:MARK|layers)", "layers_to_transform": [0, 1]}),
        ("loha", {"rank_pattern": {"MARK|q_proj": 4}}),
        ("ia3", {"feedforward_modules": "MARK|.*down_proj"}),
    ],
)
def test_no_pattern_of_the_config_is_matched_by_re(form, name, changes, tmp_path, monkeypatch):
    entry, seen = form(name), []
    for function in ("match", "fullmatch", "search"):
        real = getattr(re, function)
        monkeypatch.setattr(re, function, lambda p, *a, real=real: seen.append(p) or real(p, *a))

    folder = edited(entry.path, tmp_path / "marked", **changes)
    loaded = go_live(PyTorchEngine(entry.load_base()), folder)

    assert seen and not [pattern for pattern in seen if "MARK" in str(pattern)]
    assert_same(loaded.model(**entry.inputs).logits, entry.logits)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": HOSTILE},
        {"exclude_modules": HOSTILE},
        {"alpha_pattern": {HOSTILE: 4}},
        {"layers_pattern": HOSTILE, "layers_to_transform": [0]},
        {"modules_to_save": [HOSTILE]},
        {"peft_type": "FOURIERFT", "n_frequency_pattern": {HOSTILE: 4}},
    ],
)
def test_a_pattern_that_would_hang_is_refused(plain, changes, tmp_path, monkeypatch):
    monkeypatch.setattr("epaup.lora.layers._MATCH_SECONDS", 0.05)
    with pytest.raises(RefusedError, match=r"too long|plain names"):
        go_live(PyTorchEngine(plain.load_base()), edited(plain.path, tmp_path / "a", **changes))


def test_another_base_of_the_same_shapes_is_refused_unless_allowed(plain):
    torch.manual_seed(1)
    other = transformers.LlamaForCausalLM(plain.load_base().config)
    recorded = identify_saved(str(plain.base)).base

    with pytest.raises(RefusedError, match="--allow-base-mismatch"):
        go_live(PyTorchEngine(other), plain.path, base=recorded)
    assert go_live(PyTorchEngine(other, allow_base_mismatch=True), plain.path, base=recorded)
    assert go_live(PyTorchEngine(plain.load_base().bfloat16()), plain.path, base=recorded)


def test_the_embedding_is_the_one_that_the_publisher_reads(plain):
    found = PyTorchEngine(str(plain.base), "cpu").embedding()
    stored = SavedModel.at(plain.base).tensors["model.embed_tokens.weight"]

    assert found.digest == Embedding(stored).digest
    assert np.array_equal(found.matrix.rows(5, 9), stored.rows(5, 9))
    assert PyTorchEngine(torch.nn.Linear(2, 2)).embedding() is None


@pytest.mark.parametrize("name", ["seq2seq", "classifier-head"])
def test_a_model_by_name_is_loaded_as_the_class_that_saved_it(form, name):
    entry = form(name)
    loaded = go_live(PyTorchEngine(str(entry.base), "cpu"), entry.path)
    assert_same(loaded.model(**entry.inputs).logits, entry.logits)


def test_a_model_that_cannot_be_a_base_is_refused(plain, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "config.json").write_text("{}")
    for model, reason in [
        (str(tmp_path), "could not be loaded: it has no config.json"),
        (str(tmp_path / "typo"), "there is no such folder"),
        (str(plain.path), "is an adapter, not a model"),
        (str(broken), "could not be loaded"),
        (peft.get_peft_model(plain.load_base(), lora()), "already holds a PEFT adapter"),
        (plain.load_base().to("meta"), "offloaded"),
    ]:
        with pytest.raises(InputError, match=reason):
            PyTorchEngine(model)
