"""A base by name, as the class that each adapter needs."""

import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from epaup.errors import RefusedError, UnavailableError
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from tests.architectures import ARCHITECTURES, BERT, ENCODER, TOKENS, inputs_for, saved_base
from tests.forms import lora
from tests.receiver.in_process import edited, go_live, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_served(loaded, model):
    inputs = inputs_for(model.get_base_model())
    torch.testing.assert_close(loaded.model(**inputs)[0], model(**inputs)[0].detach())


def classifier(base, labels, folder):
    model = tf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    return trained(model, lora(BERT, task_type="SEQ_CLS"), folder)


def test_one_engine_serves_many_classes_over_one_copy_of_the_weights(tmp_path):
    base = saved_base("bert-classifier")
    models = {str(labels): classifier(base, labels, tmp_path / str(labels)) for labels in (2, 7)}
    for name, kind, task in [
        ("embedder", tf.AutoModel, "FEATURE_EXTRACTION"),
        ("masked", tf.AutoModelForMaskedLM, None),
    ]:
        config = lora(BERT, task_type=task)
        models[name] = trained(kind.from_pretrained(base), config, tmp_path / name)
    engine = PyTorchEngine(str(base), "cpu")

    loaded = {name: go_live(engine, tmp_path / name) for name in models}

    for name, model in models.items():
        assert_served(loaded[name], model)
    embeddings = {each.model.get_input_embeddings().weight.data_ptr() for each in loaded.values()}
    assert embeddings == {engine.embedding().matrix.weight.data_ptr()}


def test_a_multimodal_base_serves_adapters_of_the_whole_and_of_its_text_half(tmp_path):
    base = saved_base("qwen3.5")
    by_name = PyTorchEngine(str(base), "cpu")
    as_module = PyTorchEngine(ARCHITECTURES["qwen3.5"].load(base))
    for name in ("qwen3.5", "qwen3.5-text"):
        model = trained(ARCHITECTURES[name].load(base), lora(), tmp_path / name)
        assert_served(go_live(by_name, tmp_path / name), model)
        assert_served(go_live(as_module, tmp_path / name), model)


def test_keys_and_config_from_transformers_4_are_served(tmp_path):
    base, new = saved_base("llava"), tmp_path / "new"
    config = lora(r".*(language_model|vision_tower).*\.1\..*q_proj", rank_pattern={".*tower.*": 2})
    model = trained(ARCHITECTURES["llava"].load(base), config, new)

    def as_before(tensors):
        text, tower = "language_model.model.", "vision_tower.vision_model."
        return {
            key.replace("model.language_model.", text).replace("model.vision_tower.", tower): tensor
            for key, tensor in tensors.items()
        }

    targets = [
        "language_model.model.layers.1.self_attn.q_proj",
        "vision_model.encoder.layers.1.self_attn.q_proj",
    ]
    old = edited(
        new,
        tmp_path / "old",
        as_before,
        target_modules=targets,
        rank_pattern={"vision_model.*": 2},
        runtime_config={"ephemeral_gpu_offload": False},
    )
    for served in (str(base), ARCHITECTURES["llava"].load(base)):
        assert_served(go_live(PyTorchEngine(served, "cpu"), old), model)


def test_a_layer_that_nobody_brings_is_refused_by_name(tmp_path):
    config = tf.DebertaV2Config(**ENCODER, pooler_hidden_size=32)
    tf.DebertaV2ForMaskedLM(config).save_pretrained(tmp_path / "base")
    engine = PyTorchEngine(str(tmp_path / "base"), "cpu")

    def train(folder, **options):
        model = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        return trained(model, lora(["query_proj"], task_type="SEQ_CLS", **options), folder)

    train(tmp_path / "without")
    with pytest.raises(RefusedError, match=r"pooler\.dense\.bias, which is in neither"):
        go_live(engine, tmp_path / "without")
    model = train(tmp_path / "with", modules_to_save=["pooler"])
    assert_served(go_live(engine, tmp_path / "with"), model)


def test_a_module_of_another_class_is_named(tmp_path):
    base = saved_base("bert-embedder")
    trained(tf.AutoModel.from_pretrained(base), lora(BERT, task_type=None), tmp_path)
    with pytest.raises(RefusedError, match="a BertForMaskedLM has no such layer"):
        go_live(PyTorchEngine(tf.AutoModelForMaskedLM.from_pretrained(base)), tmp_path)


def test_files_that_have_changed_are_not_loaded_as_another_class(tmp_path):
    base = shutil.copytree(saved_base("bert-classifier"), tmp_path / "base")
    classifier(base, 2, tmp_path / "adapter")
    engine = PyTorchEngine(str(base), "cpu")
    weights = base / "model.safetensors"
    save_file({key: 2 * tensor for key, tensor in load_file(weights).items()}, tmp_path / "next")
    (tmp_path / "next").replace(weights)
    with pytest.raises(UnavailableError, match="files have changed"):
        go_live(engine, tmp_path / "adapter")


def test_a_grown_vocabulary_that_peft_did_not_save_is_refused_with_that_cause(tmp_path):
    base = saved_base("llava")
    model = ARCHITECTURES["llava"].load(base)
    model.resize_token_embeddings(136)
    model = peft.get_peft_model(model, lora(trainable_token_indices=[130])).eval()
    engine = PyTorchEngine(str(base), "cpu")

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(RefusedError, match="save_embedding_layers=True"):
        go_live(engine, tmp_path)
    model.save_pretrained(tmp_path / "whole", save_embedding_layers=True)
    assert go_live(engine, tmp_path / "whole").model(TOKENS).logits.shape[-1] == 136


@pytest.mark.parametrize(
    ("trained_on", "listed"),
    [
        (r".*language_model.*[qv]_proj", {"target_modules": ["q_proj", "v_proj"]}),
        (
            r".*language_model.*q_proj",
            {"target_modules": ".*_proj", "exclude_modules": ".*[^q]_proj"},
        ),
        (r".*language_model.*self_attn.*_proj", {"target_modules": "all-linear"}),
    ],
)
def test_a_config_may_name_a_whole_part_that_was_not_trained(trained_on, listed, tmp_path):
    base = saved_base("llava")
    model = trained(ARCHITECTURES["llava"].load(base), lora(trained_on), tmp_path / "exact")
    engine = PyTorchEngine(str(base), "cpu")

    assert_served(go_live(engine, edited(tmp_path / "exact", tmp_path / "wider", **listed)), model)

    def torn(tensors):
        return {key: tensor for key, tensor in tensors.items() if ".layers.1." not in key}

    with pytest.raises(RefusedError, match=r"lack .*language_model\.layers\.1"):
        go_live(engine, edited(tmp_path / "exact", tmp_path / "torn", torn, **listed))


def test_a_pattern_ties_the_head_as_a_list_does(tmp_path):
    base = saved_base("llama-tied")
    config = lora(".*(embed_tokens|q_proj)", ensure_weight_tying=True)
    model = trained(ARCHITECTURES["llama-tied"].load(base), config, tmp_path)
    assert_served(go_live(PyTorchEngine(str(base), "cpu"), tmp_path), model)
