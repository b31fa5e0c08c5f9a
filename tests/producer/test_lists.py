"""[*] and --records, on files that are shaped as SQuAD, HotpotQA and ALCE publish theirs."""

import json
from pathlib import Path

import pandas as pd
import pytest

import attnflow
from attnflow import CorpusError, SettingsError
from attnflow.producer.fields.prompt import Prompt
from attnflow.producer.readers import json as json_reader
from support.reading import read, records, texts


def question(id_, asked, answer, start):
    return {"id": id_, "question": asked, "answers": [{"text": answer, "answer_start": start}]}


ASKED = [question("a", "Who?", "cat", 4), question("b", "So?", "sat", 8)]
CATS = [{"context": "The cat sat.", "qas": ASKED}, {"context": "Nobody asks.", "qas": []}]
DOGS = [{"context": "Dogs bark!", "qas": [question("c", "Who?", "Dogs", 0)]}]
SQUAD = {
    "data": [{"title": "Cats", "paragraphs": CATS}, {"title": "Dogs", "paragraphs": DOGS}],
    "version": "1.1",
}
DOCS = [{"title": "Cats", "text": "The cat sat. Hi."}, {"title": "Dogs", "text": "Dogs bark!"}]
ALCE = [{"question": "Who?", "docs": [*DOCS, {"title": "More", "text": "No."}], "answer": "Dogs"}]
HOTPOT = [["Cats", ["The cat sat.", " Hi."]], ["Dogs", ["Dogs bark!"]]]
HUB_HOTPOT = {"title": ["Cats", "Dogs"], "sentences": [["The cat sat.", "Hi."], ["Dogs bark!"]]}


@pytest.mark.parametrize("path", ["data[*].paragraphs[*].qas", "Data.paragraphs.qas[*]"])
@pytest.mark.parametrize("indent", [None, 1])
def test_each_of_squads_questions_is_a_record_with_its_parents_fields(path, indent):
    options = {"records": path, "prompt": "Q: {question} {context}", "offsets_in": "context"}
    options |= {"answer_field": "answers[0].text", "target_field": "answers[0]"}
    found = read("dev.json", json.dumps(SQUAD, indent=indent), **options)
    assert [(r.record, r.external_id, r.text, r.answer) for r in found] == [
        (0, "a", "Q: Who? The cat sat.", "cat"),
        (1, "b", "Q: So? The cat sat.", "sat"),
        (2, "c", "Q: Who? Dogs bark!", "Dogs"),
    ]
    assert [r.text[slice(*r.target)] for r in found] == ["cat", "sat", "Dogs"]
    meta = json.loads(found[2].meta)
    assert meta.keys() == {"version", "title", "context", "question", "answers"}
    assert meta["title"] == "Dogs"
    assert texts(records(SQUAD, **options)) == texts(found)


def test_a_file_over_the_limit_of_a_record_is_read_an_item_at_a_time():
    article = {"paragraphs": [{"context": "a" * 100_000, "qas": [{"text": "Who?"}]}]}
    document = json.dumps({"version": 2, "data": [article] * 20})
    assert len(document) > json_reader.RECORD_LIMIT
    found = read("a.json", document, records="data[*].paragraphs[*].qas")
    assert texts(found) == ["Who?"] * 20 and json.loads(found[-1].meta)["version"] == 2


def test_records_are_found_in_every_format_and_shadow_their_parents_fields():
    frame = pd.DataFrame([{"id": "p", "qas": [{"id": "a", "q": " Who?"}, {"id": "b", "q": "So?"}]}])
    frame.to_csv("a.csv", index=False), frame.to_parquet("a.parquet")
    frame.to_json("a.jsonl", orient="records", lines=True)
    for corpus in ("a.csv", "a.parquet", "a.jsonl", pd.read_parquet("a.parquet")):
        found = records(corpus, records="qas", text_field="q")
        assert [(r.external_id, r.text, r.meta) for r in found] == [
            ("a", " Who?", '{"parent_id":"p"}'),
            ("b", "So?", '{"parent_id":"p"}'),
        ]


def test_a_path_may_choose_items_and_a_row_without_it_fails_alone():
    Path("a.json").write_text(json.dumps(SQUAD))
    for path, asked in {"data[1].paragraphs.qas": 1, "data[*].paragraphs[:1].qas[-1]": 2}.items():
        assert len(records("a.json", records=path, text_field="question")) == asked
    found = records([{"lines": ["Hi", "Yo"]}, {"other": 1}, {"lines": "Hi"}], records="lines")
    assert texts(found) == ["Hi", "Yo", None, None] and "its lines is no list" in found[3].error
    with pytest.raises(CorpusError, match=r"no 'paras' where it has .*'paragraphs'.*--records"):
        records("a.json", records="data[*].paras")
    with pytest.raises(CorpusError, match="name it with --records"):
        records("a.json")


@pytest.mark.parametrize(
    ("context", "prompt"),
    [
        (DOCS, "{c[*].title}: {c[*].text}"),
        (HOTPOT, "{c[*][0]}: {c[*][1]}"),
        (HOTPOT, "{c[*][0]}: {c[*][1][*]}"),
        (HUB_HOTPOT, "{c.title[*]}: {c.sentences[*]}"),
    ],
)
def test_each_passage_is_one_line_and_one_span(writer, context, prompt):
    frame = pd.DataFrame([{"c": context, "q": "Who?"}])
    frame.to_csv("a.csv", index=False), frame.to_json("a.json", orient="records")
    prompt = "Read:\n[{*}] " + prompt + "\nQ: {q}"
    lines = ["[1] Cats: The cat sat. Hi.", "[2] Dogs: Dogs bark!"]
    for corpus in ("a.csv", "a.json"):
        assert texts(records(corpus, prompt=prompt)) == ["\n".join(["Read:", *lines, "Q: Who?"])]
    run = attnflow.run("a.json", model=writer, prompt=prompt, spans="fields", heads=0)
    assert run.to_pandas("spans")[["field", "item", "text"]][:3].values.tolist() == [
        ["c", 0, lines[0]],
        ["c", 1, lines[1]],
        ["q", 0, "Who?"],
    ]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("See: {d[*].a} Q: {q}", "See: 1\n2 Q: ?"),
        ("T: {d[*].a}\n{d[*].b}.\n\n{q}", "T: 1\n3.\nT: 2\n4.\n\n?"),
        ("{q} ({d[*].a}={d[*].b}) {q}", "? (1=3\n2=4) ?"),
        ("{d[*].a}\n{e[*]}", "1\n2\n5"),
        ("{*}. {d[*].a}\n{*}. {e[*]}", "1. 1\n2. 2\n1. 5"),
    ],
)
def test_only_the_lines_of_one_list_are_repeated(prompt, text):
    values = {"d[*].a": [1, 2], "d[*].b": [3, 4], "e[*]": [5], "q": "?"}
    assert Prompt(prompt).fill(values).text == text


def test_lists_that_do_not_fit_fail_with_the_cause():
    row = {"d": [{"a": "x"}, {"b": "y"}], "e": ["z"]}
    faults = {"{d[*].a}": "has a null", "{d}": "as in d[*].a", "{d[:1].a} {e[:0]}": "equally many"}
    assert all(fault in records([row], prompt=each)[0].error for each, fault in faults.items())
    with pytest.raises(SettingsError, match="numbers the items of a list"):
        records([row], prompt="{*} {e}")
    for options in ({"answer_field": "e[*]"}, {"text_field": "e[*]", "label_field": "d[*].a"}):
        with pytest.raises(SettingsError, match="make each item a record with --records"):
            records([row], **options)


def test_alces_first_passages_are_cited_and_tested_by_item(cli, writer):
    Path("asqa.json").write_text(json.dumps(ALCE))
    given = ["asqa.json", "--model", writer, "--answer-field", "answer"]
    given += ["--prompt", r"{docs[:2].title}: {docs[:2].text}\n{question}"]
    run = attnflow.load(cli("run", *given, "--preset", "cite").out.strip())
    cited = run.to_pandas("answer_span_scores").query("method == 'relevance' and field == 'docs'")
    assert cited[["item", "text"]].values.tolist() == [
        [0, "Cats: The cat sat."],
        [0, "Hi."],
        [1, "Dogs: Dogs bark!"],
    ]
    given += ["--spans", "fields", "--methods", "leave-one-out", "--json"]
    for context, n_spans in (([], 3), (["--context-field", "docs"], 2)):
        (row,) = json.loads(cli("evaluate", *given, *context).out)
        assert row["passes"] == 1 + n_spans


def test_each_item_of_a_text_field_is_a_sentence_of_its_record():
    found = records([*ALCE, {"docs": []}], text_field="docs[*].title")
    assert texts(found) == ["Cats", "Dogs", "More", None]
    assert [record.record for record in found] == [0, 0, 0, 1]


def test_in_a_column_of_prose_brackets_are_text():
    assert texts(read("a.csv", "a,b\n[1],['x']\nHi,\n", prompt="{a}:{b}")) == ["[1]:x", "Hi:"]


def test_a_text_keeps_its_records_other_texts_outside_its_fingerprint():
    rows = [{"good": "Dogs bark", "bad": "Dogs barks"}]
    good, bad = records(rows, text_field=["good", "bad"])
    assert (good.meta, bad.meta) == ('{"bad":"Dogs barks"}', '{"good":"Dogs bark"}')
    assert good.fingerprint == records([{"good": "Dogs bark"}], text_field="good")[0].fingerprint


def test_one_text_field_is_the_others_counterfactual(writer):
    rows = [{"good": "The cat sat", "bad": "The mat sat"}]
    options = {"model": writer, "preset": "explain", "label": "on"}
    patched = attnflow.run(rows, text_field=["good", "bad"], **options).patch("bad")
    scores = [attnflow.analyze(text, **options).explained_score for text in rows[0].values()]
    assert not patched.failures and patched.scores.ravel() == pytest.approx(scores, abs=1e-4)
