"""What was trained is in the base or in the adapter, or else the adapter is refused."""

import json
import shutil

import numpy as np
import peft
import pytest
import transformers as tf

from epaup.errors import InputError
from epaup.formats.safetensors import write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.read.checks import NO_EFFECT
from epaup_tx.read.reader import read_adapter
from tests.forms import IDS, LLAMA, form, lora
from tests.loras import key, lora_of, random_factors, save

pytestmark = pytest.mark.filterwarnings("ignore")

ENCODER = IDS | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pooler_hidden_size": 16,
}


def adapter_on(saved_as, loaded_as, folder, config, **settings):
    saved_as(saved_as.config_class(**settings)).save_pretrained(folder / "base")
    model = peft.get_peft_model(loaded_as.from_pretrained(folder / "base"), config)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"


@pytest.mark.parametrize(
    ("saved_as", "options", "missing"),
    [
        (tf.DebertaV2ForMaskedLM, {}, "pooler.dense.weight"),
        (tf.DebertaV2ForMaskedLM, {"modules_to_save": ["pooler"]}, None),
        (tf.BertForMaskedLM, {}, "bert.pooler.dense.weight"),
        (tf.BertForPreTraining, {}, None),
        (tf.BertModel, {}, None),
        (tf.RobertaForMaskedLM, {}, None),
        (tf.RobertaForMaskedLM, {"task_type": None}, "classifier.dense.weight"),
    ],
)
def test_a_classifier_must_hold_the_layers_that_its_base_lacks(
    saved_as, options, missing, tmp_path
):
    config = lora(r".*\.query(_proj)?", **({"task_type": "SEQ_CLS"} | options))
    kind = tf.AutoModelForSequenceClassification
    folder = adapter_on(saved_as, kind, tmp_path, config, **ENCODER)
    if missing:
        with pytest.raises(InputError, match=f"{missing} is in neither the adapter nor the base"):
            read_adapter(folder)
    else:
        assert read_adapter(folder).files[WEIGHTS] == folder / WEIGHTS


def test_a_language_model_needs_a_head_unless_it_is_tied(tmp_path):
    kinds = tf.LlamaModel, tf.LlamaForCausalLM
    assert read_adapter(adapter_on(*kinds, tmp_path, lora(), **LLAMA, tie_word_embeddings=True))
    with pytest.raises(InputError, match=r"lm_head\.weight is in neither"):
        read_adapter(adapter_on(*kinds, tmp_path, lora(), **LLAMA, tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("options", "whole", "missing"),
    [
        ({"targets": ["embed_tokens", "lm_head"]}, True, None),
        ({"targets": ["embed_tokens", "lm_head"]}, False, "embedding"),
        ({"targets": ["embed_tokens"]}, True, "head"),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False, None),
        ({"modules_to_save": ["embed_tokens"]}, False, "head"),
        ({"modules_to_save": ["lm_head"]}, False, "embedding"),
        ({"trainable_token_indices": [130]}, True, None),
        ({"trainable_token_indices": [130]}, False, "embedding"),
    ],
)
def test_a_grown_vocabulary_must_be_saved(options, whole, missing, tmp_path):
    base = form("lora-fp32").load_base()
    base.resize_token_embeddings(132, mean_resizing=False)
    peft.get_peft_model(base, lora(**options)).save_pretrained(
        tmp_path, save_embedding_layers=whole
    )
    if missing:
        with pytest.raises(InputError, match=f"base's 128 tokens, but the {missing}'s new"):
            read_adapter(tmp_path)
    else:
        assert read_adapter(tmp_path).files[WEIGHTS] == tmp_path / WEIGHTS


def test_new_tokens_need_rows(tmp_path):
    folder = shutil.copytree(form("lora-fp32").path, tmp_path / "a")
    shutil.copy(form("added-tokens").path / "tokenizer.json", folder)
    with pytest.raises(InputError, match="gives '<tool>' the id 128, but the embedding has only"):
        read_adapter(folder)
    padding = {"added_tokens": [{"id": 128, "content": "[PAD]"}]}
    (folder / "tokenizer.json").write_text(json.dumps(padding))
    assert "tokenizer.json" in read_adapter(folder).files


@pytest.mark.parametrize("peft_type", ["LORA", "IA3"])
def test_empty_shards_are_refused_with_their_cause(peft_type, tmp_path):
    (tmp_path / CONFIG).write_text(json.dumps({"peft_type": peft_type}))
    empty = {name: np.zeros(0, "f4") for name in random_factors()}
    (tmp_path / WEIGHTS).write_bytes(write_tensors(empty))
    with pytest.raises(InputError, match=r"is empty: it is a shard(?s:.*)ZeRO-3 or FSDP, gather"):
        read_adapter(tmp_path)


def test_an_alpha_of_zero_is_refused_unless_some_layer_has_another(tmp_path):
    with pytest.raises(InputError, match="lora_alpha is 0"):
        read_adapter(save(lora_of(random_factors(), lora_alpha=0), tmp_path))
    one_layer = lora_of(random_factors(), lora_alpha=0, alpha_pattern={"1.q_proj": 4})
    assert read_adapter(save(one_layer, tmp_path)).changes == ()


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_an_untrained_adapter_is_published_and_reported(dtype, tmp_path):
    tensors = {name: t * ("lora_A" in name) for name, t in random_factors().items()}
    assert read_adapter(save(lora_of(tensors, dtype), tmp_path)).changes == (NO_EFFECT,)
    tensors[key("layers.3.q_proj", "B")][-1, -1] = 1e-8
    assert read_adapter(save(lora_of(tensors, dtype), tmp_path)).changes == ()
