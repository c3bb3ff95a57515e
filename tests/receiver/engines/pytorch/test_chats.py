"""Whose template and end tokens a chat gets, and the plain base's answers."""

import asyncio
import json
import shutil

import pytest
import tokenizers
import transformers as tf

from epaup_rx.engines.pytorch.engine import PyTorchEngine
from tests.receiver.in_process import go_live

pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = "{% for m in messages %}{{ m.content }} {% endfor %}"
OWN = "w7 w8 w9 " + PLAIN
PARTS = (
    "w7 {% for m in messages %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }} {% endfor %}{% endfor %}"
)
CHAT = {"messages": [{"role": "user", "content": "w1 w2"}], "max_tokens": 4, "temperature": 0}


def save_tokenizer(folder, template=None, eos="w2"):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(128)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def write(name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    return lambda folder: (folder / name).write_text(text)


@pytest.fixture(scope="module")
def engine(form, tmp_path_factory):
    base = shutil.copytree(form("lora-fp32").base, tmp_path_factory.mktemp("chats") / "base")
    save_tokenizer(base)
    write("chat_template.json", {"chat_template": PLAIN})(base)
    engine = PyTorchEngine(str(base), "cpu")
    yield engine
    engine.close()


@pytest.fixture
def adapter(form, tmp_path):
    return shutil.copytree(form("lora-fp32").path, tmp_path / "adapter")


def ask(engine, loaded, request):
    async def read():
        endpoint = "chat/completions" if "messages" in request else "completions"
        return json.loads(await anext((await engine.answer(loaded, endpoint, request)).body))

    return asyncio.run(read())


@pytest.mark.parametrize(
    ("save", "tokens"),
    [
        (lambda folder: None, 2),
        (save_tokenizer, 2),
        (lambda folder: save_tokenizer(folder, OWN), 5),
        (lambda folder: save_tokenizer(folder, {"default": OWN, "rag": PLAIN}), 5),
        (write("chat_template.jinja", OWN), 5),
        (write("chat_template.json", {"chat_template": OWN}), 5),
        (write("chat_template.json", {"chat_template": PARTS}), 3),
        (write("processor_config.json", {"chat_template": OWN}), 5),
        (write("tokenizer_config.json", {"chat_template": OWN}), 5),
        (
            write(
                "tokenizer_config.json", {"chat_template": [{"name": "default", "template": OWN}]}
            ),
            5,
        ),
    ],
)
def test_a_chat_has_the_adapters_template_or_else_the_bases(engine, adapter, save, tokens):
    save(adapter)
    assert ask(engine, go_live(engine, adapter), CHAT)["usage"]["prompt_tokens"] == tokens


@pytest.mark.parametrize(
    ("save", "reason"),
    [
        (lambda folder: None, "length"),
        (lambda folder: save_tokenizer(folder, eos="w50"), "stop"),
        (write("generation_config.json", {"eos_token_id": [2, 50]}), "stop"),
        (write("tokenizer_config.json", {"eos_token": "w50"}), "stop"),
        (write("special_tokens_map.json", {"eos_token": {"content": "w50"}}), "stop"),
    ],
)
def test_a_chat_ends_at_the_adapters_end_token(engine, adapter, save, reason):
    save(adapter)
    reply = ask(engine, go_live(engine, adapter), CHAT | {"logit_bias": {"50": 100}})
    assert reply["choices"][0]["finish_reason"] == reason


def test_the_base_answers_under_its_own_name(engine, adapter, form):
    go_live(engine, adapter)
    base, facts = form("lora-fp32").load_base(), engine.facts()
    prompt = form("lora-fp32").inputs["input_ids"][:1]
    request = {"prompt": prompt[0].tolist(), "max_tokens": 1, "temperature": 0, "logprobs": 0}

    reply = ask(engine, None, request)

    expected = float(base(prompt).logits[0, -1].log_softmax(0).max())
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=1e-5)]
    assert reply["model"] == facts.base_name and facts.max_model_len == 64
    assert ask(engine, None, CHAT)["usage"]["prompt_tokens"] == 2
