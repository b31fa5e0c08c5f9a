"""Auditing answers over a corpus: context effects, the view `citations`, and their pages."""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import attnflow
from attnflow.core.text.context import mark_context
from attnflow.core.text.records import TOKEN, Record, Tokenized
from support.explorer import Site
from support.models import save_model, unsettle
from support.releases import restore
from support.results import select

PROMPT = "Read: {docs}\n{question}"
ROWS = [
    {
        "docs": ["The cat sat. Dogs bark!", "Birds sing."],
        "question": "The mat",
        "reply": "Hi. Dogs bark.",
    },
    {"docs": ["<b>Hi. The mat sat on the cat."], "question": "Dogs?", "reply": "The cat"},
    {"docs": [], "question": "Birds sing?", "reply": "Hi"},
]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """With large logits, a random model finds any answer unlikely, and nothing speaks for it."""

    def edit(model, tokenizer):
        unsettle(model, tokenizer)
        model.lm_head.weight *= 0.1

    folder, task = tmp_path_factory.mktemp("llama"), "AutoModelForCausalLM"
    return save_model(folder, "llama", 3, task, edit, max_position_embeddings=400)


def audit(model, db=None, rows=ROWS, **options):
    usual = {"preset": "cite", "prompt": PROMPT, "context_field": "Docs", "name": "r"}
    return attnflow.run(rows, db, model=model, answer_field="reply", **usual | options)


def log_probabilities(model, prompt, sentences):
    """Of each sentence of an answer, by transformers alone."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reader = AutoTokenizer.from_pretrained(model)
    before = [reader.bos_token_id, *reader.encode(prompt)]
    *earlier, last = sentences  # A space between two sentences belongs to the earlier one.
    parts = [*(f"{each} " for each in earlier), last]
    parts = [reader.encode(each) for each in (f" {parts[0]}", *parts[1:])]
    ids = torch.tensor(before + [n for part in parts for n in part])
    with torch.no_grad():
        logs = AutoModelForCausalLM.from_pretrained(model)(ids[None]).logits[0].log_softmax(-1)
    own = logs[range(len(before) - 1, len(ids) - 1), ids[len(before) :]]
    return np.array([part.sum() for part in own.split([*map(len, parts)])])


@pytest.fixture(params=["database", "files"])
def files(request):
    return "flows" if request.param == "files" else None


def test_the_context_effect_is_the_fall_without_that_field(db, files, writer):
    run = audit(writer, db, files=files)
    stored, whole = run.to_pandas("answer_spans"), run.to_pandas("sentences")
    for index, row in enumerate(ROWS):
        own, docs = stored.query(f"sentence == {index}"), "\n".join(row["docs"])
        with_context = log_probabilities(writer, f"Read: {docs}\n{row['question']}", own.text)
        falls = with_context - log_probabilities(writer, f"Read: \n{row['question']}", own.text)
        np.testing.assert_allclose(own.context_effect, falls, atol=1e-3)
        np.testing.assert_allclose(np.log(own.probability), with_context, atol=1e-3)
        logs = np.log(whole.answer_probability[index]), whole.answer_log_probability[index]
        np.testing.assert_allclose(logs, with_context.sum(), atol=1e-3)
    assert stored.context_effect.tolist()[-1] == 0 != stored.context_effect[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"context_field": None, "scores": "relevance-flow,relevance"},
        {"preset": "explain", "spans": "fields", "heads": "0,2"},
        {"preset": "abnar", "spans": "sentences", "scores": "solo,leave-one-out,rollout"},
    ],
)
def test_the_view_has_the_citations_that_python_gives(db, files, options, writer):
    run = audit(writer, db, files=files, **options)
    columns = "sentence, head, answer_span, rank, answer_text, span, text, share"
    found = attnflow.sql(f"SELECT {columns} FROM citations ORDER BY 1, 2, 3, 4", db).to_pylist()
    expected = [
        (
            index,
            head,
            n,
            rank,
            each.text,
            source.span,
            source.text,
            pytest.approx(source.share, abs=1e-4),
        )
        for index, analysis in enumerate(map(run.analyze, range(len(ROWS))))
        for head in analysis.heads
        for n, each in enumerate(analysis.citations(head=head))
        for rank, source in enumerate(each.sources)
    ]
    assert [tuple(row.values()) for row in found] == expected and len(expected) > 1
    cited = run.to_pandas("citations")
    assert len(cited) == len(found)
    assert ({*cited.field} == {"docs"}) == ("context_field" not in options)


def test_a_sentence_rests_on_its_context_if_that_raises_it_by_two_nats(writer):
    found = attnflow.analyze("Dogs bark! The mat?", writer, preset="cite", answer="Hi. The cat")
    falls = np.subtract(
        *(
            log_probabilities(writer, p, ["Hi.", "The cat"])
            for p in ("Dogs bark! The mat?", " The mat?")
        )
    )
    assert [each.context_effect for each in found.citations()] == pytest.approx(falls, abs=1e-3)
    listed = json.loads(json.dumps(found.to_dict()))["answer_spans"]
    assert [row["context_effect"] for row in listed] == pytest.approx(falls, abs=1e-3)
    verdicts = [
        found.citations()[0]._replace(context_effect=x).rests_on_context for x in (2.1, 2, None)
    ]
    assert verdicts == [True, False, None]


def test_only_the_context_is_knocked_out_even_if_it_ends_in_no_full_stop(writer):
    rows = [{"docs": "Hi. The cat sat", "question": "Dogs bark?", "reply": "Dogs bark"}]
    run = audit(writer, rows=rows, prompt="{docs} {question}")
    assert run.to_pandas("spans").text.tolist()[:3] == ["Hi.", "The cat sat", "Dogs bark?"]
    run.knockout("spans", top=3)
    assert sorted(run.to_pandas("knockouts").span) == [0, 1]


def test_a_prompt_that_only_asks_has_no_context_effect(writer):
    (cited,) = attnflow.analyze("Dogs bark?", writer, preset="cite", answer="Hi").citations()
    assert cited.context_effect is cited.rests_on_context is None
    assert "does not divide into a context and a question" in cited.describe_chances()


def test_with_no_token_left_the_effect_is_unknown(writer):
    run = attnflow.run(["Dogs bark!"], model=writer, preset="cite", answer="Hi", start_token=False)
    assert select("attnflow.db", "SELECT context_effect, probability > 0 FROM answer_spans") == [
        (None, 1)
    ]
    assert "has no context effect" in run.analyze(0).citations()[0].describe_chances()


@pytest.mark.parametrize(
    ("text", "context"),
    [
        ("Tom flies. Who flies? Ann sings.", "Tom flies.Ann sings."),
        ("Read this:\n\nTom flies.\n\nQ: Who?\n\nAnswer:", "Tom flies."),
        ("谁？他飞。", "他飞。"),
        ("Who?", ""),
    ],
)
def test_without_a_field_the_context_is_all_but_questions_and_headings(text, context):
    letters = [(n, n + 1) for n in range(len(text))]
    pieces = Tokenized(np.zeros(len(text), TOKEN), [*text], letters, [], [], False, None)
    mark_context(Record(text), pieces, None)
    assert "".join(np.array([*text])[pieces.encoding["context"]]) == context


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"context_field": "doc"}, "which has docs, question; not 'doc'"),
        ({"prompt": None}, "field of the --prompt; give one"),
        ({"preset": "explain"}, "--preset cite or --spans"),
    ],
)
def test_a_context_field_that_cannot_apply_is_refused(options, said, writer):
    with pytest.raises(attnflow.SettingsError, match=said):
        audit(writer, **options)
    assert not Path("attnflow.db").exists()


def test_an_older_run_has_citations_and_no_effects(db):
    restore("format-3", db)
    cites = (run for run in attnflow.list_runs(db) if run.settings.get("nodes") == "spans")
    run = next(run for run in cites if run.settings["target"] == "answer")
    scores = run.to_pandas("answer_span_scores").query("method == 'relevance'")
    scores["share"] = scores.score / scores.score.abs().groupby(
        [scores.sentence, scores.answer_span]
    ).transform("sum")
    expected = scores.query("share >= 0.1").dropna(subset="text")
    assert sorted(run.to_pandas("citations").share) == pytest.approx(sorted(expected.share))
    assert run.to_pandas("answer_spans").context_effect.isna().all()
    run.report("old.html")
    assert "did not store the probabilities" in Path("old.html").read_text()


def test_the_list_filters_and_sorts_by_sources_and_effects(db, files, writer):
    run, site = audit(writer, db, files=files), Site(db)
    cited, effects = run.to_pandas("citations"), run.to_pandas("answer_spans")
    first, every = cited.iloc[0], range(len(ROWS))
    middle = effects.context_effect.median()

    def listed(asked):
        return [row[0] for row in site.sections(f"sentences?run=r&{asked}")["sentences"].rows]

    keys = ["sentence", "answer_span"]
    uncited = effects[~effects.set_index(keys).index.isin(cited.set_index(keys).index)]
    low = effects[effects.context_effect <= middle]
    shown = site.sections(f"sentences?run=r&effect_at_most={middle}")["answers"].rows
    assert [row[2] for row in shown] == low.text.tolist()
    for asked, expected in {
        f"effect_at_most={middle}&cited_field=docs": low.merge(cited, on=keys).sentence,
        "text=bark.": [0],  # Only in its answer.
        f"cites={first.text.upper()}": cited[cited.text == first.text].sentence,
        f"cited_field=DOCS {first['item']}": cited[cited["item"] == first["item"]].sentence,
        "cited_field=question": [],
        "cited_field=none": uncited.sentence,
        f"effect_over={middle}": effects[effects.context_effect > middle].sentence,
        f"effect_at_most={middle}": effects[effects.context_effect <= middle].sentence,
    }.items():
        assert listed(asked) == sorted({*expected}), asked
    for sort, key in {
        "context_effect": effects.groupby("sentence").context_effect.sum(),
        "first_share": cited.groupby("sentence").share.max().reindex(every),
        "answer_probability": effects.groupby("sentence").probability.prod(),
    }.items():
        assert listed(f"sort={sort}") == [*key.sort_values(ascending=False, kind="stable").index]
    assert "is a number" in site.text("sentences?run=r&effect_over=1;2", 400)
    section = site.sections("sentences?run=r")["sentences"]
    assert "answer_probability" in section.columns and "probability" not in section.columns
    saved = csv.DictReader(io.StringIO(site.text("sentences?run=r&download=answers.csv")))
    assert [row["text"] for row in saved if row["rank"]] == cited.text.tolist()


def test_a_report_begins_with_the_answers_and_filters_and_sorts_them(browser, writer):
    (run := audit(writer)).report("report.html")
    page = browser.new_page()
    page.goto(Path("report.html").resolve().as_uri())
    assert (
        page.locator("h2").first.inner_text() == "Answers"
        and not page.locator("#answers b").count()
    )
    assert page.inner_text("main").count("contradicts") == 1

    def column(number):
        return page.locator(f"#answers tbody tr:visible td:nth-child({number})").all_inner_texts()

    effects, cited = run.to_pandas("answer_spans"), run.to_pandas("citations")
    assert column(2) == ["The mat", "The mat", "Dogs?", "Birds sing?"]
    assert column(3) == effects.text.tolist()
    assert len(cited) and all(f"“{text}”" in "".join(column(6)) for text in cited.text)
    for ascending in (True, False):
        page.get_by_role("button", name="context effect").click()
        assert column(3) == effects.sort_values("context_effect", ascending=ascending).text.tolist()
    page.get_by_label("Filter").fill("DOGS? cat")
    assert column(3) == ["The cat"]


def test_removals_add_up_and_show_the_chosen_sentence(writer):
    run, site = audit(writer, context_field=None), Site("attnflow.db")
    start = "sentence?run=r&sentence=0&answer_span=1&unread=1&whole=1,0"
    found, sections = run.analyze(0), site.sections(start)
    assert "unread=1&" in sections["cited"].links[0]["test"]
    after = found.knockout([(0, 2, 1)], [(1, 0)], [1, 2]).answer_span_probabilities
    section = site.sections(address := f"{start}&unread=2&edge=0,2,1")["knockout"]
    assert section.columns[1] == "probability of the sentence"
    before = run.to_pandas("answer_spans").probability[1]
    assert np.log([row[1] for row in section.rows]) == pytest.approx(
        np.log([before, after[1]]), abs=1e-3
    )
    assert after != found.knockout([(0, 2, 1)], [(1, 0)], [2]).answer_span_probabilities
    back = dict(section.actions)["Put back span 1 “Dogs bark!”"]
    assert "unread=2" in back and "unread=1" not in back and "whole=1,0" in back
    for name, said in {
        "knockout": "span 1 “Dogs bark!”",
        "routes": "1 “Dogs bark.”",
        "lit": "Birds sing.",
    }.items():
        assert said in site.text(f"{address}&download={name}.csv"), name
        assert said in site.text(f"{address}&download={name}.svg"), name


def test_a_long_documents_picture_has_all_its_words_within_its_edges(writer):
    sentences = [f"The cat {n} sat on the mat{', and dogs bark' * 9}." for n in range(4)]
    audit(writer, rows=[ROWS[0] | {"docs": sentences}])
    svg = ElementTree.fromstring(Site("attnflow.db").text("sentence?run=r&download=lit.svg"))
    picture = svg.find("{*}svg")
    assert " ".join(sentences) in " ".join(" ".join(picture.itertext()).split())
    ends = [float(box.get("x")) + float(box.get("width")) for box in picture.findall("{*}rect")]
    assert 600 < max(ends) <= float(picture.get("width"))
