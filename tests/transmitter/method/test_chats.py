"""What is learned from a record, in each trainer's form and with each kind of template."""

import contextlib
import itertools
import json
import random

import pytest
import tokenizers
import transformers as tf

from epaup.errors import InputError
from epaup_tx.method.training.data import read_examples
from epaup_tx.method.training.tokens import tokenize

OPENING = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = "{% for t in tools or [] %}<tool>{{ t.function.name }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WEATHER = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"in": "Köln"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}


def template(turn="{{ m.content }}", end="<end>", opening=OPENING):
    return f"{{% for m in messages %}}<{{{{ m.role }}}}>{turn}{end}{{% endfor %}}{opening}"


PLAIN = TOOLS + template("{{ m.content }}" + CALLS)
THINKING = template(
    "{% if loop.last and m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}",
    opening=OPENING + "{% if add_generation_prompt and think is false %}(){% endif %}",
)


def tokenizer(source=PLAIN):
    """A token for each byte, and one for each tag."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<user>", "<assistant>", "<tool>", "<end>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", chat_template=source
    )


def turns(*texts, **last):
    chat = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [*chat[:-1], chat[-1] | last]


def shared(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.fixture
def sequences(tmp_path):
    def sequences(records, made, columns=(), length=1000):
        (tmp_path / "a.json").write_text(json.dumps(records))
        return tokenize(read_examples(tmp_path / "a.json", columns), made, length)

    return sequences


@pytest.fixture
def taught(sequences):
    def taught(records, source=PLAIN, **options):
        """Each sequence's text, with «» around what is learned."""
        made, texts = tokenizer(source), []
        for sequence in sequences(records, made, **options):
            pairs = zip(sequence.ids.tolist(), sequence.learned.tolist(), strict=True)
            texts.append("")
            for learned, run in itertools.groupby(pairs, lambda pair: pair[1]):
                text = made.decode([token for token, _ in run])
                texts[-1] += f"«{text}»" if learned else text
        return texts

    return taught


def test_the_labels_are_those_of_a_template_that_marks_its_own(sequences):
    marking = template(
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
        "{% else %}{{ m.content }}<end>{% endif %}",
        end="",
    )
    made, draw = tokenizer(marking), random.Random(0)
    for _ in range(30):
        texts = ["".join(draw.choices("aé <\n", k=4)) + "z" for _ in range(draw.choice([2, 4, 8]))]
        (ours,) = sequences({"messages": turns(*texts)}, made)
        theirs = made.apply_chat_template(turns(*texts), return_assistant_tokens_mask=True)
        assert ours.ids.tolist() == theirs["input_ids"]
        assert ours.learned.tolist() == theirs["assistant_masks"]


BOTH = "<user>a<end><assistant>«b<end>»<user>c<end><assistant>«d<end>»"
LAST = "<user>a<end><assistant>b<end><user>c<end><assistant>«d<end>»"


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": turns(*"abcd")}, BOTH),
        ({"messages": json.dumps(turns(*"abcde")), "images": [], "tools": "[]"}, BOTH),
        ({"conversations": shared(*zip(["human", "gpt"] * 2, "abcd", strict=True))}, BOTH),
        ({"history": [["a", "b"]], "instruction": "c", "input": "", "output": "d"}, BOTH),
        ({"prompt": turns(*"abc"), "completion": turns(*"abcd")[3:]}, LAST),
        ({"prompt": turns(*"abc"), "completion": "d", "label": True}, LAST),
        ({"messages": turns(*"abc"), "response": "d"}, LAST),
        *(
            ({"messages": turns("a", "b", **mark) + turns("c", "d", weight=None)}, LAST)
            for mark in ({"weight": 0}, {"train": False}, {"loss": False}, {"masked": True})
        ),
    ],
)
def test_each_trainers_form_teaches_what_it_does_there(taught, caplog, record, text):
    assert taught(record) == [text] and not caplog.text


def test_pairs_with_no_history_are_chats_if_others_have_one(taught):
    pair = {"system": "s", "instruction": "a", "input": "b", "output": "c"}
    first, _ = taught([pair, pair | {"history": [["x", "y"]]}])
    assert first == "<system>s<end><user>a\nb<end><assistant>«c<end>»"


@pytest.mark.parametrize(
    "record",
    [
        {"tools": [{"type": "function", "function": WEATHER}], "calls": [{"function": CALL}]},
        {"tools": json.dumps([WEATHER]), "calls": [{"type": "function", "function": AS_TEXT}]},
        {"functions": [WEATHER], "messages": turns("a", None, function_call=AS_TEXT)},
        {
            "tools": [WEATHER],
            "messages": shared(("human", "a"), ("function_call", json.dumps(CALL))),
        },
    ],
)
def test_tools_reach_the_prompt_and_arguments_are_quoted_once(taught, record):
    record = {"messages": turns("a", None, tool_calls=record.get("calls"))} | record
    assert taught(record) == ['<tool>weather<user>a<end><assistant>«weather{"in": "Köln"}<end>»']


def test_a_template_that_takes_only_text_as_arguments_gets_text(taught):
    source = template(
        "{{ m.content }}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}"
    )
    (text,) = taught({"messages": turns("a", None, tool_calls=[CALL])}, source)
    assert text.endswith('«{"in": "Köln"}<end>»')


def test_a_reply_that_changes_once_others_follow_is_learned_as_the_last(taught):
    chat = turns("a", "b", reasoning_content="x") + turns("c", "d", reasoning="y")
    assert taught({"messages": chat}, THINKING) == [
        "<user>a<end><assistant>«(x)b<end>»",
        "<user>a<end><assistant>b<end><user>c<end><assistant>«(y)d<end>»",
    ]


@pytest.mark.parametrize(
    ("source", "record", "text"),
    [
        pytest.param(
            THINKING,
            {"messages": turns("a", "b"), "chat_template_kwargs": {"think": False}},
            "<user>a<end><assistant>()«b<end>»",
            id="variables",
        ),
        pytest.param(
            template(
                "{{ m.content.split('</think>')[-1] }}",
                opening="{% if add_generation_prompt %}<assistant><think>{% endif %}",
            ),
            {"messages": turns("a", "<think>why</think>b")},
            "<user>a<end><assistant>«<think>why</think>b<end>»",
            id="it cuts out the thinking",
        ),
        pytest.param(
            template(end=""),
            {"messages": turns(*"abcd")},
            "<user>a<assistant>«b<user>»c<assistant>«d<user>»",
            id="it closes no turn",
        ),
        pytest.param(
            "{% for m in messages[1:] %}{% if m.role == 'user' %}"
            "[{{ messages[0].content if loop.last }}{{ m.content }}]"
            "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
            {"system": "s", "messages": turns("a", "b")},
            "[sa]«b<end>»",
            id="it moves the system prompt",
        ),
        pytest.param(
            PLAIN,
            {"messages": turns(*"abcd")[1:]},
            "<assistant>«b<end>»<user>c<end><assistant>«d<end>»",
            id="the assistant begins",
        ),
        pytest.param(
            template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
            {"messages": turns("a", [{"text": "b"}, {"text": "c"}])},
            "<user>a<end><assistant>«bc<end>»",
            id="it reads only parts",
        ),
    ],
)
def test_every_reply_is_learned_whatever_the_template(taught, source, record, text):
    assert taught(record, source) == [text]


def test_replies_past_the_length_are_counted_as_cut(taught, caplog):
    assert taught({"messages": turns(*"abcd")}, THINKING, length=9) == [
        "<user>a<end><assistant>«()b<end>»"
    ]
    assert "1 of 1 examples were cut" in caplog.text


def test_an_answer_marked_as_bad_is_not_learned(taught, caplog, tmp_path):
    records = [{"prompt": "a", "completion": t, "label": t == "good"} for t in ("good", "bad")]
    assert taught(records) == taught(records, columns=["prompt", "completion"]) == ["a«good<eos>»"]
    assert "left out for their label or weight: 1" in caplog.text
    (tmp_path / "a.csv").write_text("prompt,completion,kto_tag\na,good,TRUE\na,bad,FALSE\n")
    assert [example.text for example in read_examples(tmp_path / "a.csv")] == ["good"]
    for name in ("text", "review"):  # Here the label is a class.
        assert taught({name: "dull", "label": False}, columns=[name]) == ["«dull<eos>»"]


def test_whatever_is_ignored_is_named_once(taught, caplog):
    chat = [{"role": "system", "content": "s"}, *turns("a", "b", name="Bo", reasoning="x")]
    record = {"ID": 1, "note": None, "system": "t", "messages": chat}
    taught([record | {"chat_template_kwargs": {"think": True}}] * 3)
    fields, of_template = caplog.messages
    assert fields.endswith("these fields are ignored: ['id', 'system']")
    assert of_template.endswith("the assistant's name, the assistant's reasoning_content, think")


def test_columns_leave_out_what_would_be_refused(taught, caplog):
    record = {"prompt": "a", "chosen": turns("a", "b"), "rejected": turns("a", "c"), "label": 3}
    assert taught(record, columns=["prompt", "chosen"]) == ["<user>a<end><assistant>«b<end>»"]
    assert "['label', 'rejected']" in caplog.text
    assert taught({"history": "a", "plan": "b"}, columns=["history", "plan"]) == ["a«b<eos>»"]
    chats = [{"tools": tools, "talk": turns("a", "b")} for tools in ([WEATHER], None)]
    assert taught(chats, columns=["tools", "talk"]) == [
        f"{tools}<user>a<end><assistant>«b<end>»" for tools in ("<tool>weather", "")
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chosen": "x", "rejected": "y"}, "chosen bears on what is learned"),
        ({"images": ["a.png"]}, "images bears on"),
        ({"label": 0}, "label is 0, which may or may not"),
        ({"history": ["a", "b"]}, "history must be a list of pairs"),
        ({"tools": "get the weather"}, "tools must be JSON"),
        ({"tools": [WEATHER]}, "template leaves out tools"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"messages": turns("a", "b", weight=0.5)}, "cannot have weight 0.5"),
        ({"messages": turns("a", train=True) + turns("a", "b")[1:]}, "user cannot have train"),
        ({"messages": turns("a", "b", train_detail=[{}])}, "has train_detail"),
        ({"messages": turns([{"type": "image"}], "b")}, "no images"),
        ({"messages": turns([{"type": "image", "text": ""}, "a"], "b")}, "no images"),
        ({"messages": turns("a", [{"type": "reasoning_text", "text": "b"}])}, "other parts"),
        ({"messages": turns("a", [{"text": "b", "train": False}, "c"])}, "a part of a message"),
        ({"messages": turns("a", "b", role="asistant") + turns("c", "d")}, "role 'asistant'"),
        ({"messages": turns("a", "b", tool_calls=[CALL])}, "leaves out the assistant's tool_calls"),
        ({"messages": turns("a", "", tool_calls=[CALL | {"arguments": "{"}])}, "must be JSON"),
        ({"system": "s"}, "leaves out the system's content"),
    ],
)
def test_what_cannot_be_honoured_is_refused(taught, fields, message):
    source = template().replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        taught({"messages": turns("a", "b")} | fields, source)


@pytest.mark.parametrize("prompt", ["b=", "b=a"])
def test_sentencepiece_puts_no_space_between_a_prompt_and_its_answer(sequences, prompt):
    pieces = {piece: i for i, piece in enumerate(["▁", "a", "b", "=", "\n", "ab"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [("a", "b")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    made = tf.PreTrainedTokenizerFast(tokenizer_object=inner)
    (found,) = sequences({"prompt": prompt, "completion": "b"}, made)
    assert found.ids.tolist() == [*made.encode(prompt), pieces["b"]]


def test_a_variable_at_its_default_is_not_called_ignored(taught, caplog):
    taught({"messages": turns("a", "b"), "chat_template_kwargs": {"think": True}}, THINKING)
    assert not caplog.text


def test_a_record_with_any_value_in_any_field_is_learned_or_refused(sequences):
    odd = [None, 0, 1.5, True, "", "x", "[", "\ud83d", [], [[]], [{}], {"a": 1}, [CALL], turns("a")]
    in_record = ["system", "prompt", "output", "history", "tools", "documents", "label", "text"]
    in_message = ["role", "content", "tool_calls", "function_call", "reasoning", "weight"]
    made, draw, learned = tokenizer(), random.Random(0), 0
    for _ in range(400):
        chat = turns(*"abcd")
        draw.choice(chat)[draw.choice(in_message)] = draw.choice(odd)
        record = draw.choice([{"messages": chat}, {"prompt": chat[:3], "completion": chat[3:]}, {}])
        record |= {name: draw.choice(odd) for name in draw.sample(in_record, draw.randrange(3))}
        with contextlib.suppress(InputError):
            assert all(sequence.learned.any() for sequence in sequences(record, made))
            learned += 1
    assert 40 < learned < 360
