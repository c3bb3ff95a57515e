import asyncio
import json
import random
import shutil
import threading
from collections import Counter

import peft
import pytest
import tokenizers
import torch
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from epaup.errors import RefusedError
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from epaup_rx.engines.pytorch.generation.completion import Detokenizer, StopFinder
from epaup_rx.engines.pytorch.generation.generate import _choose, generate, new_generator
from epaup_rx.engines.pytorch.generation.request import parse
from tests.forms import lora, save_tokenizer
from tests.receiver.in_process import go_live, trained

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPT = [5, 7, 9, 11]
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8}
CHAT = {"messages": [{"role": "user", "content": "w5"}], "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def served(form):
    entry = form("added-tokens")
    engine = PyTorchEngine(str(entry.base), "cpu")
    yield engine, go_live(engine, entry.path, 3)
    engine.close()


def ask(served, request, status=200):
    """The response, or a stream's events."""
    engine, loaded = served

    async def collect():
        endpoint = "chat/completions" if "messages" in request else "completions"
        answer = await engine.answer(loaded, endpoint, request)
        return answer, b"".join([chunk async for chunk in answer.body])

    answer, body = asyncio.run(collect())
    assert answer.status == status, body
    if answer.content_type == "application/json":
        return json.loads(body)
    *events, done, rest = body.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def text(served, request):
    return ask(served, request)["choices"][0]["text"]


def sampling(**options):
    return parse("completions", {"prompt": "", **options}).sampling


def assert_decodes_as_peft(base, folder, reference):
    model = go_live(PyTorchEngine(base), folder).model
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    stock = peft.PeftModel.from_pretrained(reference, str(folder)).generate(
        input_ids=torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False, **options
    )
    steps = generate(model, PROMPT, sampling(temperature=0, logprobs=0), new_generator(0))
    for logits, step in zip(stock.logits, steps, strict=False):
        assert step.token == logits.argmax()
        assert step.logprob == pytest.approx(float(logits.log_softmax(1).max()), abs=1e-5)


@pytest.mark.parametrize(
    "name", ["all-linear", "bias-all", "seq2seq", "moe-experts", "prompt-tuning", "ia3"]
)
def test_each_kind_of_model_decodes_as_pefts_generate_does(form, name):
    assert_decodes_as_peft(form(name).load_base(), form(name).path, form(name).load_base())


@pytest.mark.parametrize(
    "config",
    [
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        lora(alora_invocation_tokens=[7, 9]),
    ],
)
def test_adapters_that_depend_on_position_decode_as_pefts_generate_does(form, config, tmp_path):
    load = form("lora-fp32").load_base
    trained(load(), config, tmp_path)
    assert_decodes_as_peft(load(), tmp_path, load())


@pytest.mark.parametrize(
    ("kind", "options", "target"),
    [
        ("Mamba", {"state_size": 4}, "in_proj"),
        ("Mistral", {"sliding_window": 3, "num_attention_heads": 8}, "q_proj"),
    ],
)
def test_other_kinds_of_cache_decode_as_pefts_generate_does(kind, options, target, tmp_path):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}

    def load():
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(**sizes, **options)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    trained(load(), lora([target]), tmp_path)
    assert_decodes_as_peft(load(), tmp_path, load())


def test_a_completion_names_its_version_and_has_stock_logprobs(served, form):
    entry = form("added-tokens")
    answer = Completion.model_validate(ask(served, GREEDY | {"logprobs": 3}))
    logprobs = answer.choices[0].logprobs
    tokens = [int(word[1:]) for word in logprobs.tokens]
    stock = peft.PeftModel.from_pretrained(entry.load_base(resize=True), str(entry.path))
    expected = stock(torch.tensor([PROMPT + tokens])).logits[0, 3:-1].detach().log_softmax(1)

    assert (answer.model, answer.choices[0].finish_reason) == ("support@3", "length")
    assert tokens == expected.argmax(1).tolist()
    found = torch.tensor([list(top.values()) for top in logprobs.top_logprobs])
    torch.testing.assert_close(found, expected.topk(3).values)
    assert answer.choices[0].text == "".join(f" w{token}" for token in tokens)
    assert [answer.choices[0].text[at + 1] for at in logprobs.text_offset] == ["w"] * 8
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (4, 12)


def test_a_chat_uses_the_adapters_tokenizer_and_template(served):
    answer = ChatCompletion.model_validate(
        ask(served, CHAT | {"logprobs": True, "top_logprobs": 2})
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "w5"}]}]

    # The template puts <think> and </think>, which only this adapter has, around the message.
    rendered = text(served, GREEDY | {"prompt": [130, 5, 131]})
    assert answer.choices[0].message.content == rendered.strip()
    assert answer.usage.prompt_tokens == 3
    assert [len(entry.top_logprobs) for entry in answer.choices[0].logprobs.content] == [2] * 8
    assert ask(served, CHAT | {"messages": parts})["choices"] == ask(served, CHAT)["choices"]


def test_a_stream_adds_up_to_the_whole_answer(served):
    sampled = {"temperature": 1, "seed": 4, "n": 2}
    whole = ask(served, CHAT | sampled)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = map(ChatCompletionChunk.model_validate, ask(served, CHAT | sampled | options))

    for choice in whole["choices"]:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice["index"]]
        assert "".join(piece.delta.content for piece in own) == choice["message"]["content"]
        assert [piece.delta.role for piece in own[:2]] == ["assistant", None]
        assert [piece.finish_reason for piece in own[-2:]] == [None, choice["finish_reason"]]
    assert whole["choices"][0]["message"] != whole["choices"][1]["message"]
    assert last.usage.total_tokens == whole["usage"]["total_tokens"] and not last.choices
    assert {chunk.model for chunk in chunks} == {"support@3"}


def test_a_seed_repeats_whatever_else_runs_and_leaves_torchs_own_alone(served):
    engine, loaded = served
    requests = [GREEDY | {"temperature": 1, "seed": seed} for seed in (1, 2, 1, -5)]
    state, alone = torch.get_rng_state(), [text(served, request) for request in requests]

    async def together():
        answers = await asyncio.gather(*(engine.answer(loaded, "completions", r) for r in requests))
        return [json.loads(await anext(answer.body))["choices"][0]["text"] for answer in answers]

    assert asyncio.run(together()) == alone and alone[0] == alone[2] != alone[1]
    assert len({text(served, GREEDY | {"temperature": 1}) for _ in range(3)}) > 1
    assert torch.equal(torch.get_rng_state(), state)


def test_an_answer_ends_at_a_stop_string_an_end_token_or_the_context(served):
    request = GREEDY | {"temperature": 1, "seed": 0}
    full = text(served, request)
    stop = full[len(full) // 2 :][:6]
    stopped = ask(served, request | {"stop": ["never", stop]})["choices"][0]
    ended = ask(served, GREEDY | {"logit_bias": {"2": 100}})
    endless = ask(served, CHAT | {"max_tokens": None, "logit_bias": {"9": 100}})

    assert (stopped["text"], stopped["finish_reason"]) == (full.partition(stop)[0], "stop")
    assert (ended["choices"][0]["text"], ended["choices"][0]["finish_reason"]) == ("", "stop")
    assert endless["usage"]["total_tokens"] == 64


def test_several_prompts_are_answered_in_order(served):
    both = ask(served, GREEDY | {"prompt": ["w5", PROMPT]})["choices"]
    assert [c["text"] for c in both] == [
        text(served, GREEDY | {"prompt": [5]}),
        text(served, GREEDY),
    ]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"top_p": 0.7}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2 / 3, 0, 1 / 3]),
        ({"logit_bias": {"1": -100}}, [0.2, 0, 0.3, 0.5]),
        ({"presence_penalty": 0.693}, [0.133, 0.333, 0.2, 0.333]),
        ({"frequency_penalty": 0.693}, [0.16, 0.2, 0.24, 0.4]),
    ],
)
def test_tokens_are_drawn_in_their_shares(options, shares):
    logits, draws = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), new_generator(0)
    how = sampling(**options)
    counts = Counter(_choose(logits, [1, 1], how, draws) for _ in range(2000))

    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.035)
    assert all(counts[token] == 0 for token, share in enumerate(shares) if not share)


def test_streamed_text_never_shows_half_a_character():
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    single = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    single.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    single.decoder = tokenizers.decoders.ByteLevel()
    tokenizer, draw = (
        transformers.PreTrainedTokenizerFast(tokenizer_object=single),
        random.Random(0),
    )
    for _ in range(100):
        before, after = ("".join(draw.choices("a é漢🙂\n", k=draw.randint(0, 9))) for _ in range(2))
        words = Detokenizer(tokenizer, tokenizer.encode(before))
        assert "".join(map(words.add, tokenizer.encode(after))) == after and not words.rest()


def test_a_stop_string_is_found_however_the_text_is_cut():
    draw = random.Random(0)

    def word(least, most):
        return "".join(draw.choices("abc", k=draw.randint(least, most)))

    for _ in range(500):
        stop, pieces = word(1, 4), [word(0, 3) for _ in range(6)]
        finder, shown = StopFinder([stop]), ""
        for number, piece in enumerate(pieces, 1):
            shown += "" if finder.found else finder.add(piece, last=number == len(pieces))
        assert (shown, finder.found) == (
            "".join(pieces).partition(stop)[0],
            stop in "".join(pieces),
        )


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (GREEDY | {"echo": True}, "does not support 'echo'"),
        (GREEDY | {"max_token": 3}, "does not support 'max_token'"),
        (CHAT | {"chat_template_kwargs": {"chat_template": "w5"}}, "cannot set chat_template"),
        (CHAT | {"tools": [{"type": "function"}]}, "does not support 'tools'"),
        (CHAT | {"response_format": {"type": "json_object"}}, "does not support 'response_format'"),
        (CHAT | {"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "no images"),
        (CHAT | {"messages": []}, "messages must be"),
        (CHAT | {"messages": [{"role": "user", "content": "w5"}] * 65}, "longer than"),
        (CHAT | {"top_logprobs": 2}, "logprobs must be true"),
        (GREEDY | {"temperature": float("nan")}, "temperature must be a number from 0.0 to 2.0"),
        (GREEDY | {"max_tokens": True}, "max_tokens must be a whole number"),
        (GREEDY | {"max_tokens": 61}, "more than this model's context of 64"),
        (GREEDY | {"stream": "false"}, "stream must be true or false"),
        (GREEDY | {"stop": [1]}, "stop must be"),
        (GREEDY | {"n": 1000}, "n must be"),
        (GREEDY | {"logit_bias": {"132": 1}}, "outside this model's 132"),
        (GREEDY | {"logit_bias": {"x": 1}}, "logit_bias must be"),
        (GREEDY | {"prompt": None}, "prompt must be"),
        (GREEDY | {"prompt": ""}, "empty"),
        (GREEDY | {"prompt": [-1]}, "outside"),
        (GREEDY | {"prompt": "\ud83d"}, "surrogate"),
        (GREEDY | {"prompt": "w5 " * 1_000_000}, "longer than"),
    ],
)
def test_what_is_not_honoured_is_a_400_that_says_so(served, request_, reason):
    assert reason in ask(served, request_, 400)["error"]["message"]


def test_what_clients_send_by_default_is_accepted(served):
    usual = {"echo": False, "best_of": 1, "suffix": None, "user": "x", "stop": None, "top_p": 1}
    assert text(served, GREEDY | usual) == text(served, GREEDY)


def test_the_base_lends_its_tokenizer_and_the_adapter_may_bring_only_a_template(form, tmp_path):
    entry = form("lora-fp32")
    bare = PyTorchEngine(str(entry.base), "cpu")
    assert "has a tokenizer" in str(ask((bare, go_live(bare, entry.path)), GREEDY, 400))

    save_tokenizer(shutil.copytree(entry.base, tmp_path / "base"))
    (tmp_path / "base/chat_template.jinja").unlink()
    engine = PyTorchEngine(str(tmp_path / "base"), "cpu")
    plain = engine, go_live(engine, entry.path)
    assert "has a chat template" in str(ask(plain, CHAT, 400))

    first = int(text(plain, GREEDY | {"prompt": "w5"}).split()[0][1:])
    folder = shutil.copytree(entry.path, tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))
    answer = ask((engine, go_live(engine, folder)), CHAT)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("stop", 2)


ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def with_template(form, folder, template):
    shutil.copytree(form("added-tokens").path, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    "template",
    [ENDLESS, "{{ 9 ** (9 ** 9) }}", "{{ 'x'.center(2 ** 31) | length }}", "{{ 'x' * 40000000 }}"],
    ids=["loops", "one long operation", "memory", "output"],
)
def test_a_template_past_a_limit_is_refused_before_it_is_live(served, form, tmp_path, template):
    with pytest.raises(RefusedError, match="chat template needs more than"):
        go_live(served[0], with_template(form, tmp_path / "adapter", template))
    assert ask(served, CHAT)["usage"]["prompt_tokens"] == 3


def test_a_template_that_hangs_on_one_chat_fails_that_chat_alone(served, form, tmp_path):
    engine, other = served
    template = f"{{% if messages[0].content == 'w5' %}}{ENDLESS}{{% endif %}}<think>w7"
    loaded = go_live(engine, with_template(form, tmp_path / "adapter", template))

    async def meanwhile():
        hanging = asyncio.ensure_future(engine.answer(loaded, "chat/completions", CHAT))
        await asyncio.sleep(0)
        assert (await engine.answer(other, "completions", GREEDY)).status == 200
        assert not hanging.done()
        await hanging

    with pytest.raises(RefusedError, match="chat template needs more than"):
        asyncio.run(meanwhile())
    harmless = CHAT | {"messages": [{"role": "user", "content": "w6"}]}
    assert ask((engine, loaded), harmless)["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ raise_exception('a system message first') }}", "a system message first"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_templates_own_failure_is_a_400(served, form, tmp_path, template, said):
    loaded = go_live(served[0], with_template(form, tmp_path / "adapter", template))
    assert said in str(ask((served[0], loaded), CHAT, 400))


def test_an_adapters_template_renders_as_in_transformers(served, form, tmp_path):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "{% endfor %}{{ eos_token }}{{ unk_token }}{{ tools is none }}{{ add_generation_prompt }}"
    )
    folder = with_template(form, tmp_path / "adapter", template)
    vocabulary = go_live(served[0], folder).vocabulary
    messages = [{"role": "user", "content": "é <\n"}, {"role": "tool", "content": "", "id": 4}]

    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert vocabulary.template and vocabulary.render(messages, {}) == expected


SPLIT = {"type": "Split", "pattern": {"Regex": r"\s+"}, "behavior": "Removed", "invert": False}


def test_a_chat_reaches_the_template_as_it_does_in_vllm(served, form, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}:{{ m.reasoning_content }}:"
        "{{ m.tool_calls[0].function.arguments | tojson if 'tool_calls' in m }};{% endfor %}{{ x }}"
    )
    vocabulary = go_live(served[0], with_template(form, tmp_path / "adapter", template)).vocabulary
    call = {"function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "user", "content": [{"type": "text", "text": text} for text in "bc"]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "d", "tool_calls": [], "reasoning": "e"},
    ]
    request = parse("chat/completions", {"messages": messages, "chat_template_kwargs": {"x": 7}})
    assert vocabulary.render(request.messages, request.variables) == (
        'system:a::;user:b\nc::;assistant:::{"a": 1};assistant:d:e:;7'
    )


DOUBLE = {"type": "Replace", "pattern": {"String": "w"}, "content": "ww"}


def with_steps(source, folder, **stages):
    save_tokenizer(shutil.copytree(source, folder))
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | stages))
    return folder


@pytest.mark.parametrize(
    "stages",
    [
        {"pre_tokenizer": SPLIT | {"pattern": {"Regex": r"(.|.|..)*\d{3}"}}},
        {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPLIT] * 2}},
        {"normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 40}},
        {"normalizer": {"normalizers": [{"type": "ByteLevel"}] * 40}},
        {"decoder": DOUBLE},
    ],
)
def test_a_tokenizer_may_have_only_the_patterns_of_the_bases(form, tmp_path, stages):
    entry = form("lora-fp32")
    engine = PyTorchEngine(str(with_steps(entry.base, tmp_path / "base", pre_tokenizer=SPLIT)))
    with pytest.raises(RefusedError, match="a step that the base's lacks"):
        go_live(engine, with_steps(entry.path, tmp_path / "other", **stages))

    spaces = {"type": "Replace", "pattern": {"String": "_"}, "content": " "}
    usual = with_steps(entry.path, tmp_path / "usual", pre_tokenizer=SPLIT, normalizer=spaces)
    answer = ask((engine, go_live(engine, usual)), GREEDY | {"prompt": "w5_w7 w9"})
    assert answer["usage"]["prompt_tokens"] == 3


def test_a_broken_tokenizer_is_refused_before_it_is_live(served, form, tmp_path):
    folder = shutil.copytree(form("added-tokens").path, tmp_path / "adapter")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(RefusedError, match="tokenizer cannot be loaded"):
        go_live(served[0], folder)


def test_a_classifier_says_that_it_cannot_complete(form):
    engine = PyTorchEngine(form("classifier-head").load_base())
    loaded = go_live(engine, form("classifier-head").path)
    assert "adapter.model" in str(ask((engine, loaded), GREEDY, 400))


def test_a_cancelled_answer_returns_only_when_its_step_has_ended(served):
    engine, loaded = served
    entered, go_on, steps = threading.Event(), threading.Event(), []

    def pause(*_):
        entered.set()
        go_on.wait(30)
        steps.append(1)

    async def cancel_midway():
        task = asyncio.ensure_future(engine.answer(loaded, "completions", GREEDY))
        await asyncio.to_thread(entered.wait, 30)
        for _ in range(2):
            task.cancel()
            await asyncio.wait([task], timeout=0.02)
        assert not task.done()
        go_on.set()
        await asyncio.wait([task])
        assert task.cancelled() and steps == [1]

    with loaded.model.get_base_model().lm_head.register_forward_hook(pause):
        asyncio.run(cancel_midway())
