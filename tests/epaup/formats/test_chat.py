import json

import pytest
import tokenizers
import transformers as tf

from epaup.errors import InputError
from epaup.formats.chat import ChatFormat, read_chat_format, special_token_id

NAMED = {"default": "{{ messages }}\n", "tool_use": "{{ tools }} é"}


@pytest.mark.parametrize("jinja_files", [True, False])
@pytest.mark.parametrize("template", [NAMED["default"], NAMED])
def test_what_transformers_saves_is_read_back(tmp_path, template, jinja_files):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<s>": 1, "<end>": 2}, "a"))
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="<end>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path, save_jinja_files=jinja_files)
    tf.GenerationConfig(eos_token_id=[2, 0]).save_pretrained(tmp_path)
    assert read_chat_format(tmp_path) == ChatFormat(
        template if template is NAMED else {"default": template},
        {"bos_token": "<s>", "eos_token": "<end>"},
        frozenset([0, 2]),
    )
    assert special_token_id(tmp_path, "<end>") == 2
    assert special_token_id(tmp_path, "<other>") is None


def test_a_processors_template_comes_before_the_tokenizers(tmp_path):
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert read_chat_format(tmp_path).templates == {"default": name}


def test_tokens_are_read_as_older_versions_saved_them(tmp_path):
    end = {"content": "<|im_end|>", "special": True}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": end}))
    config = {"added_tokens_decoder": {"151645": end}, "chat_template": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert read_chat_format(tmp_path) == ChatFormat({}, {"eos_token": "<|im_end|>"})
    assert special_token_id(tmp_path, "<|im_end|>") == 151645


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("chat_template.json", b"{", "not valid JSON"),
        ("generation_config.json", b"[]", "one JSON object"),
        ("chat_template.jinja", "é".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} .*{reason}"):
        read_chat_format(tmp_path)
