"""Nested fields, prompts, empty pairs and parallel files."""

import gzip
import io
import json
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

import attnflow
from attnflow import CorpusError, SettingsError
from attnflow.producer.corpus import open_corpus
from attnflow.producer.fields.prompt import Prompt
from attnflow.producer.options import Reading
from attnflow.producer.records import from_rows
from support.corpora import write_corpus
from support.reading import read, records, texts

SQUAD = [
    {"context": "The cat sat.", "question": "Who sat?", "answers": {"text": ["cat", "The cat"]}},
    {"context": "Dogs bark!", "question": "Who sang?", "answers": {"text": []}},
]
SAVERS = {
    "a.jsonl": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    "a.json": lambda frame, name: frame.to_json(name, orient="records", indent=1),
    "a.parquet": lambda frame, name: frame.to_parquet(name),
    "python.csv": lambda frame, name: frame.to_csv(name, index=False),
    "table.txt": lambda frame, name: frame.to_csv(name, index=False, sep="\t"),
    "json.csv": lambda frame, name: frame.assign(answers=frame.answers.map(json.dumps)).to_csv(
        name
    ),
    "numpy.csv": lambda frame, name: through_parquet(frame).to_csv(name),
    "a.xlsx": lambda frame, name: frame.to_excel(name, index=False),
}


def through_parquet(rows):
    """Its lists come back as NumPy arrays."""
    return pd.read_parquet(io.BytesIO(pd.DataFrame(rows).to_parquet()))


@pytest.fixture(params=[*SAVERS, "list", "frame of arrays"])
def squad(request):
    if request.param in SAVERS:
        SAVERS[request.param](pd.DataFrame(SQUAD), request.param)
        return request.param
    return SQUAD if request.param == "list" else through_parquet(SQUAD)


def test_a_prompt_and_a_nested_answer_read_the_same_from_every_format(squad):
    first, second = records(
        squad, prompt=r"{context}\nQ: {Question} ", answer_field="answers.text[0]"
    )
    assert (first.text, first.answer) == ("The cat sat.\nQ: Who sat? ", "cat")
    assert json.loads(first.meta).keys() >= {"context", "question", "answers"}
    assert second.error == "as to its answers.text[0], it has no text"


def test_a_nested_text_reads_the_same_from_every_format(squad):
    found = records(squad, text_field="Answers.TEXT[-1]")
    assert (texts(found), found[0].field) == (["The cat", None], "Answers.TEXT[-1]")


@pytest.mark.parametrize(
    "items", [["red", "green"], ["it's", 'a "b" c', "d\\", "e' 'f" * 30], [1, -2, 3], [0.5, 2.0]]
)
def test_an_array_in_a_cell_reads_as_in_the_frame(items):
    rows = [{"text": "Hi", "l": items, "d": {"l": [items, items]}}]
    through_parquet(rows).to_csv("numpy.csv"), pd.DataFrame(rows).to_csv("python.csv")
    for corpus in ("numpy.csv", "python.csv"):
        (found,) = records(corpus, prompt="{l}", answer_field="l[0]", id_field="d.l[1][-1]")
        expected = [str(item).removesuffix(".0") for item in items]
        assert found.text.split("\n") == expected
        assert (found.answer, found.external_id) == (expected[0], expected[-1])


def test_evidence_in_a_cell_may_be_an_array_of_words():
    through_parquet([{"text": "The cat sat", "gold": ["cat", "sat"]}]).to_csv("a.csv")
    with open_corpus("a.csv", Reading(evidence_field="gold")) as corpus:
        assert [record.evidence for record in corpus.records()] == ['["cat", "sat"]']


def test_an_array_that_numpy_cut_short_fails_with_the_cause():
    through_parquet([{"text": "Hi", "l": list(range(2000))}]).to_csv("a.csv")
    for options in ({"answer_field": "l[4]"}, {"prompt": "{l}"}):
        assert "cut short" in records("a.csv", **options)[0].error


def chats(source, **options):
    with open_corpus(source, Reading(chat=True, **options)) as corpus:
        return [(r.text, r.answer, r.error, json.loads(r.chat or "{}")) for r in corpus.records()]


def test_arrows_null_keys_do_not_reach_the_chat_template():
    def record(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        called = {"role": "assistant", "content": None, "tool_calls": [call]}
        messages = [{"role": "user", "content": "Hi"}, called]
        return {"messages": messages, "tools": [arguments] * 2, "documents": [arguments] * 2}

    rows = [record({"city": "Oslo"}), record({"unit": "C"})]
    pd.DataFrame(rows).to_parquet("a.parquet"), through_parquet(rows).to_csv("a.csv")
    for corpus in ("a.parquet", "a.csv", through_parquet(rows)):
        assert chats(corpus) == chats(rows)
    assert chats([record({"n": None})])[0][3]["tools"][0] == {"n": None}


def test_a_conversations_last_message_is_never_read_twice():
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]
    rows = [{"id": 1, "conversations": turns, "reply": "Yes"}]
    for path in ("conversations", "conversations[-1]", "conversations[-1].value"):
        assert chats(rows, answer_field=path) == [("Hi", "Yes", None, {})]
    assert "give --answer-field conversations" in chats(rows, answer_field="reply")[0][2]
    with pytest.raises(CorpusError, match="Give --answer-field conversations"):
        chats(rows, answer_field="conversations[1].value")
    assert chats([rows[0] | {"text": "Own"}])[0][0] == "Own"


def test_a_list_of_folders_is_never_taken_for_sentences():
    for folder in ("dd/train", "rev", "tests"):
        Path(folder).mkdir(parents=True)
        write_corpus(Path(folder, "a.txt"), [f"In {folder}"])
    assert texts(records(["dd/train", "rev"])) == ["In dd/train", "In rev"]
    assert texts(records(["rev", "tests/a.txt"])) == ["In rev", "In tests"]
    for sentences in (["rev", "Hi"], [".", "/"], ["and/or"]):
        assert texts(records(sentences)) == sentences
    for doubtful in (["tests"], ["rev", "tests"]):
        with pytest.raises(CorpusError, match=r"Pass a path as Path"):
            records(doubtful)
    with pytest.raises(CorpusError, match="Cannot read dd/tset"):
        records(["dd/train", "dd/tset"])


def test_every_field_may_be_nested():
    inner = {"a": "The cat", "b": "sat", "id": 7, "at": [{"start": 4, "end": 7}], "y": ["x", 1]}
    paths = {
        "text": "a",
        "pair": "b",
        "id": "id",
        "target": "at[0]",
        "label": "y[0]",
        "versus": "y[1]",
    }
    (record,) = records(
        [{"r": inner}],
        target_in="first",
        **{f"{key}_field": f"r.{path}" for key, path in paths.items()},
    )
    assert (record.text, record.external_id, record.target) == ("The cat\nsat", "7", (4, 7))
    assert (record.label, record.versus, json.loads(record.meta)) == ("x", "1", {"r": inner})


def test_a_field_with_a_dot_in_its_name_wins_at_any_depth():
    assert texts(records([{"a": {"b": "nested"}, "a.b": "flat"}], text_field="a.b")) == ["flat"]
    row = {"a.b": {"c": {"d": "nested"}, "c.d": "flat"}}
    assert texts(records([row], text_field="a.b.c.d")) == ["flat"]


def test_a_nested_field_is_found_below_a_title_and_in_a_lone_record():
    table = 'Exported,today\npair,n\n"{""en"": ""Hi""}",1\n'
    assert texts(read("a.csv", table, text_field="pair.en")) == ["Hi"]
    lone = json.dumps({"pair": {"en": "Hi"}}, indent=1)
    assert texts(read("a.json", lone, text_field="pair.en")) == ["Hi"]


def test_the_outer_field_of_an_answer_is_not_taken_for_the_text():
    assert texts(records([{"q": "Who?", "a": ["Me"]}], answer_field="a[0]")) == ["Who?"]


@pytest.mark.parametrize(
    "path", ["answers.txt", "answers[0]", "answers.text[x]", "context.a", "b.c"]
)
def test_a_path_that_leads_nowhere_is_refused_with_those_that_there_are(path):
    with pytest.raises(CorpusError, match=r"has no field .*'answers\.text'.*Check --text-field"):
        records(SQUAD, text_field=path)


def test_a_prompt_tells_where_each_field_and_each_item_stands():
    text, ranges = Prompt(r"{{{a}}}\t{b} \\n {a}").fill({"a": "{b}\\n", "b": ["x", 2.0]})
    assert text == "{{b}\\n}\tx\n2 \\n {b}\\n"
    assert [(field, item, text[start:end]) for field, start, end, item in ranges] == [
        ("a", 0, "{b}\\n"),
        ("b", 0, "x"),
        ("b", 1, "2"),
        ("a", 0, "{b}\\n"),
    ]


def test_a_record_that_cannot_fill_the_prompt_fails_alone(caplog):
    rows = [{"a": "x", "b": b} for b in ("", 0, None, {"c": 1}, [["d"]], "\0")]
    found = records([*rows, {"a": "x"}, {"a": "", "b": " "}, "bare"], prompt="{a}:{b}")
    assert texts(found) == ["x:", "x:0", *[None] * 7]
    assert [found[n].error for n in (2, 6)] == ["its b is missing"] * 2
    assert "where b is empty" in caplog.text
    assert texts(read("a.csv", "a,b\n x ,\n", prompt=" {a}:{b}")) == [" x:"]


def test_a_prompt_wraps_bare_lines():
    assert texts(read("a.txt", "One, two\nThree\n", prompt="Say: {text}")) == [
        "Say: One, two",
        "Say: Three",
    ]
    assert texts(records(["One"], prompt="Say: {text}")) == ["Say: One"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "No field"}, "names no field"),
        ({"prompt": "{question} {"}, "write {{ or }}"),
        ({"prompt": "{}"}, "write {{ or }}"),
        ({"prompt": '{"a": 1} {question}'}, "has no field .*write {{ or }}"),
        ({"prompt": ["{question}"]}, "--prompt is a text"),
        ({"prompt": "{question}", "text_field": "context"}, "leave out --text-field"),
        ({"answer_file": ["Yes"]}, "the path of a file"),
        ({"answer_file": "a.txt", "answer_field": "question"}, "not both"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((SettingsError, CorpusError), match=message):
        records(SQUAD, **options)


def test_in_a_chat_the_built_text_is_the_users_message(chatter):
    looks_like_messages = '[{"role": "system", "content": "Hi"}]'
    rows = [{"q": "The cat"}, {"q": looks_like_messages}]
    built = attnflow.preview(rows, model=chatter, chat=True, prompt="{q}")
    plain = attnflow.preview(["The cat"], model=chatter, chat=True)
    assert built.first[0][1] == plain.first[0][1]
    assert (built.first[1][0].text, built.first[1][0].turns) == (looks_like_messages, None)


def test_evaluate_takes_a_prompt_and_nested_evidence(reviewer):
    options = {"methods": "random", "progress": False}
    rows = [{"who": "The cat", "gold": {"words": ["cat"]}}]
    built = attnflow.evaluate(
        rows, reviewer, prompt="{who} sat.", evidence_field="gold.words[0]", **options
    )
    plain = attnflow.evaluate(
        [{"text": "The cat sat.", "gold": "cat"}], reviewer, evidence_field="gold", **options
    )
    assert built.to_list() == plain.to_list() and "reciprocal_rank" in built.names


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_second_text_gives_the_flows_of_one_text(tiny, caplog, order):
    seconds = ["", None, " ", "Dogs bark!"][::order]
    rows = [{"text": "The cat sat.", "input": second} for second in seconds]
    flows = attnflow.run(rows, model=tiny, pair_field="input", heads=0).to_pandas().max_flow
    alone = attnflow.analyze("The cat sat.", model=tiny, heads=0).max_flow[0]
    pair = attnflow.analyze("The cat sat.", pair="Dogs bark!", model=tiny, heads=0).max_flow[0]
    assert flows.tolist() == pytest.approx([alone, alone, alone, pair][::order], rel=1e-5)
    assert "where input is empty, the record is one text" in caplog.text


def test_an_empty_second_text_cannot_hold_a_target():
    data = "text,input,at\nThe cat,,0\n"
    assert texts(read("a.csv", data, pair_field="input")) == ["The cat"]
    assert texts(records("a.csv", pair_field="input", target_field="at", target_in="second")) == [
        None
    ]


def answered(prompts, answers, **options):
    Path("a.de").write_bytes(answers.encode())
    found = read("a.en", prompts, answer_file=Path("a.de"), **options)
    return [(r.line, None if r.error else (r.text, r.answer)) for r in found]


def test_blank_lines_and_lone_crs_leave_parallel_files_aligned():
    assert answered("a\n\n\nd\ne\rf\ng\n", "A\n\nC\n\nE\r\nG\rH") == [
        (1, ("a", "A")),
        (3, None),
        (4, None),
        (5, ("e\rf", "E")),
        (6, ("g", "G\rH")),
    ]


@pytest.mark.parametrize(("prompts", "answers"), [("a\n\n\n", "A"), ("a", "\ufeffA\n\n")])
def test_blank_lines_may_end_one_of_two_parallel_files(prompts, answers):
    assert answered(prompts, answers) == [(1, ("a", "A"))]


@pytest.mark.parametrize("options", [{}, {"limit": 1}, {"sample": 1}])
@pytest.mark.parametrize(
    ("prompts", "answers"),
    [
        ("a\n" * 300, "A\n" * 299),
        ("a\n" * 299, "A\n" * 300),
        ("a\nb\nc\n\n", "A\nC\n\n"),
        ("a\n", ""),
    ],
    ids=range(4),
)
def test_parallel_files_of_unequal_length_are_refused(prompts, answers, options):
    lengths = prompts.count("\n"), answers.count("\n")
    with pytest.raises(CorpusError, match="a.en has {} record.*a.de, has {} line".format(*lengths)):
        answered(prompts, answers, **options)


def test_an_answer_file_goes_with_any_one_corpus_and_is_always_plain_text():
    Path("b.gz").write_bytes(gzip.compress(b"{a}\nx\ty\n"))
    Path("a.csv").write_text("id,text\n\n1,a\n2,b\n")
    for corpus in ("a.csv", ["a", "b"], iter([{"text": "a"}, {"text": "b"}])):
        found = records(corpus, answer_file="b.gz")
        assert [(r.text, r.answer) for r in found] == [("a", "{a}"), ("b", "x\ty")]
    for name, data in {"b.jsonl": '"A"\n"B"', "b.csv": "de\nA", "b.txt": '{"de": "A"}\nB'}.items():
        Path(name).write_text(data)
        with pytest.raises(CorpusError, match=f"{name} seems to hold"):
            records("a.csv", answer_file=name)
    with pytest.raises(CorpusError, match="lines of one file"):
        records(["a.csv", "b.csv"], answer_file="b.gz")
    with pytest.raises(CorpusError, match=r"Cannot read gone\.txt"):
        records("a.csv", answer_file="gone.txt")


def test_a_stream_stores_nothing_until_its_answers_are_counted(cli, monkeypatch, writer):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n" * 5000)))
    answers = write_corpus(Path("a.de"), ["cat"] * 4999)
    status, _, err = cli("run", "-", "--model", writer, "--name", "a", "--answer-file", answers)
    assert status == 2 and "5,000 records" in err and not Path("attnflow.db").exists()


def test_the_commands_take_a_prompt_and_an_answer_file(cli, writer):
    (
        write_corpus(Path("a.en"), ["The cat", "", "Dogs"]),
        write_corpus(Path("a.de"), ["sat", "", "bark"]),
    )
    given = ["a.en", "--model", writer, "--prompt", r"Hi\n{text}", "--answer-file", "a.de"]
    stored = attnflow.load(cli("run", *given).out.strip()).to_pandas("sentences")
    assert stored[["text", "answer", "state"]].to_numpy().tolist() == [
        ["Hi\nThe cat", "sat", "done"],
        ["Hi\nDogs", "bark", "done"],
    ]
    assert "answer bark" in cli("submit", *given, "--dry-run").out
    assert "Means of 2 sentences" in cli("evaluate", *given, "--methods", "random").err
    for clash in (["--generate", 2], ["--answer", "Hi"]):
        assert "--answer-file FILE, but not both" in cli("run", *given, *clash).err


@pytest.mark.parametrize("name", ["a.jsonl", "python.csv"])
def test_an_ordinary_record_takes_a_shortcut_to_the_same_result(name, monkeypatch):
    values = ["Hi.", " Hi ", "", " ", None, 7, 2.0, "a\0b", "a\\u0000", '[{"role": "user"}]', ["x"]]
    frame = pd.DataFrame(product(values, repeat=3), columns=["text", "id", "note"])
    SAVERS[name](frame if name == "a.jsonl" else frame.replace("a\0b", "ab"), name)
    shortcut, taken = from_rows._RecordBuilder._plain_record, []

    def watched(*given):
        taken.append(shortcut(*given))
        return taken[-1]

    monkeypatch.setattr(from_rows._RecordBuilder, "_plain_record", watched)
    quick = records(name)
    assert any(taken) and not all(taken)
    monkeypatch.setattr(from_rows._RecordBuilder, "_plain_record", lambda *given: None)
    assert quick == records(name)
