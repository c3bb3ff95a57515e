import csv
import io
import json

import pytest

from epaup.errors import InputError
from epaup_tx.method.training.data import read_examples
from epaup_tx.method.training.records import Example
from epaup_tx.method.training.tokens import collate, tokenize
from tests.transmitter.method import tiny

PAIRS = [("Où, then?", 'In "Köln"'), ("2+2", "4")]
CSV = 'prompt,completion\n"Où, then?","In ""Köln"""\n2+2,4\n'
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
RECORDS = [{"prompt": prompt, "completion": text} for prompt, text in PAIRS]
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, columns)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n").rstrip()),
        ("a.csv", f"Export of May\n\n{CSV},\n\n"),
        ("a.csv", 'sep=;\nID; Answer ;Question;\n1;"In ""Köln""";Où, then?;\n2;4;2+2;\n'),
        ("a.csv", CSV.replace("2+2", "prompt,completion\n2+2")),
        ("a.tsv", 'input\toutput\nOù, then?\tIn "Köln"\n2+2\t4\n'),
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace('"4"', "4")),
        ("a.jsonl", LINES.replace('"prompt"', '"input": "", "text": null, "Instruction"')),
        ("a.jsonl", LINES.replace("prompt", "text") + '{"text": null}'),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.jsonl", LINES.replace('"prompt"', '"conversation": 7, "prompt"')),
        ("a.tsv", 'conversation\tinput\toutput\nc1\tOù, then?\tIn "Köln"\nc2\t2+2\t4\n'),
    ],
)
def test_the_same_examples_however_they_were_saved(read, name, content):
    assert [(example.prompt, example.text) for example in read(name, content)] == PAIRS


def test_columns_of_other_names_are_chosen_and_never_guessed(read):
    with pytest.raises(InputError, match="--columns"):
        read("a.csv", "mr,ref\na,b\n")
    (example,) = read("a.csv", "ref,x,mr\nc,b,a\n", "MR", "x", "ref")
    assert (example.prompt, example.text) == ("a\n\nb", "c")


def test_a_column_of_text_keeps_its_commas_and_line_breaks(read):
    assert [e.text for e in read("a.csv", 'text\n"a, b\nc"\n\nd\n')] == ["a, b\nc", "d"]


TYPED = [
    ("When does it leave?", " At 9:15."),
    ("def one():\n", "    return 1"),
    ('"Hello" in French?', '"Bonjour"'),
    ("Long", "x" * 200_000),
]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_what_the_standard_writer_wrote_is_learned_exactly(read, quoting, delimiter):
    text, limit = io.StringIO(), csv.field_size_limit()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("prompt", "output"), *TYPED])
    assert [(e.prompt, e.text) for e in read("a.csv", text.getvalue())] == TYPED
    assert csv.field_size_limit() == limit


def test_spaces_after_commas_part_the_cells_if_the_header_has_them(read):
    (example,) = read("a.csv", 'prompt, completion\nWhere?, "Here, upstairs"\n')
    assert example.text == "Here, upstairs"


def test_quotes_in_a_tsv_are_text(read):
    pairs = [('"Hello" in French?', "Bonjour"), ("Begin", '"It was late'), ("Which?", 'The 5" one')]
    text = "".join(f"{prompt}\t{answer}\n" for prompt, answer in [("input", "output"), *pairs])
    assert [(e.prompt, e.text) for e in read("a.tsv", text)] == pairs


def test_one_column_has_no_delimiter(read):
    assert [e.text for e in read("a.csv", "text\nOne, two; three.\n")] == ["One, two; three."]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "A", "input": "B"}, "A\n\nB"),
        ({"context": "B", "prompt": "A"}, "A\n\nB"),
        ({"input": "A", "context": "B"}, "A\n\nB"),
        ({"instruction": "B", "system": "A"}, "A\n\nB"),
        ({"system_prompt": "A", "question": "B", "input": "C", "context": "D"}, "A\n\nB\n\nC\n\nD"),
        ({"instruction": "A", "text": "A, formatted with its answer"}, "A"),
        ({"instruction": "A", "input": float("nan")}, "A"),
    ],
)
def test_every_part_of_a_prompt_is_learned_from(read, record, prompt):
    (example,) = read("a.jsonl", json.dumps({**record, "output": "Z"}))
    assert (example.prompt, example.text) == (prompt, "Z")


def test_a_system_field_opens_a_chat(read):
    turns = [{"role": "user", "content": "B"}, {"role": "assistant", "content": "C"}]
    for record in ({"messages": turns}, {"prompt": turns[:1], "completion": turns[1:]}):
        (example,) = read("a.jsonl", json.dumps({"system": "A", **record}))
        assert example.messages == [{"role": "system", "content": "A"}, *turns]


def test_a_number_is_learned_as_typed(read):
    assert read("a.jsonl", '{"prompt": "Price?", "answer": 1.50}')[0].text == "1.50"


def test_plain_text_is_read_by_paragraph(read):
    assert [e.text for e in read("a.txt", "\r\none\r\ntwo \r\n \r\n\r\nthree")] == [
        "one\ntwo",
        "three",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "x", "cannot be told"),
        *((name, POINTER, "is a Git LFS pointer") for name in ("a.txt", "a.jsonl", "a.csv")),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: two fields are named 'text'"),
        ("a.csv", " \n", "no examples"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", "text\nx\n".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", CSV + "a,b,c\n", "line 4 has 3 cells"),
        ("a.csv", CSV + "a\n", "line 4 has 1 cells"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 4 opens a quote"),
        ("a.csv", CSV + "a,\n", "line 4: there is an empty completion"),
        ("a.csv", CSV + '"Hi" in French?,b\n', "line 4 opens a quote .* or has text after one"),
        ("a.tsv", 'input\toutput\na\t"In ""Köln"""\n', "line 2 has a cell in quotes"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', "empty answer"),
        ("a.jsonl", '{"prompt": "a", "question": "b", "answer": "c"}', "both prompt and question"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.jsonl", LINES[:-5], "line 2 is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "not valid JSON"),
        ("a.jsonl", LINES + '{"body": "x"}', r"line 3: its fields are \['body'\]"),
        ("a.jsonl", '{"text": {"a": 1}}', "must be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "role and text"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "x"}]}', "no reply"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def labels(examples, length=64):
    return collate(tokenize(examples, tiny.tokenizer(), length))["labels"].tolist()


def test_only_the_completion_and_its_end_are_learned():
    found = labels([Example("", "w9 w10", "w7 w8"), Example("", "w9")])
    assert found == [[-100, -100, -100, 9, 10, 2], [-100, 9, 2, -100, -100, -100]]


def test_only_the_assistants_turns_are_learned(read):
    turns = zip(["system", "user", "Assistant", "user", "assistant"], range(7, 12), strict=True)
    messages = [{"role": role, "content": [{"text": f"w{word}"}]} for role, word in turns]
    (found,) = labels(read("a.jsonl", json.dumps({"messages": messages})))
    assert found == [*[-100] * 7, 9, 6, *[-100] * 4, 11, 6]


def test_long_text_is_split_with_no_token_lost():
    rows = labels([Example("", " ".join(f"w{i}" for i in range(7, 40)))], length=8)
    assert [label for row in rows for label in row[1:] if label >= 0] == [*range(7, 40), 2]


def test_a_cut_answer_is_told_and_a_prompt_with_no_room_is_refused(caplog):
    assert labels([Example("", "w8 w9 w10", "w7")], length=3) == [[-100, -100, 8]]
    assert "1 of 1 examples were cut" in caplog.text
    with pytest.raises(InputError, match="line 9: the prompt leaves none"):
        labels([Example("line 9", "w9", "w7 w8")], length=3)
