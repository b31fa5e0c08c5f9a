"""Spans through `run`: the views, knockouts, pages and `evaluate`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import attnflow
from attnflow.core.network import spec
from attnflow.core.text.records import Span
from attnflow.core.text.spans import ANSWER, OTHER, TEMPLATE
from support.explorer import Site, assert_sql_gives
from support.results import assert_same_rows

ROWS = [
    {"text": "The cat sat on the mat. Dogs bark! <b>Hi", "reply": "Dogs bark. The cat sat."},
    {"text": "Birds sing.", "reply": "Hi"},
    {"text": "Hi. Hi. The mat sat on the cat. Birds sing.", "reply": "The cat. Hi. Birds sing."},
]


def cited(model, db=None, **options):
    return attnflow.run(ROWS, db, model=model, answer_field="reply", **{"preset": "cite"} | options)


def test_a_run_stores_what_analyze_gives_and_nothing_for_tokens(db, chatter):
    run = cited(chatter, db, chat=True, store="edges")
    for index, row in enumerate(ROWS):
        found = attnflow.analyze(
            row["text"], chatter, preset="cite", chat=True, answer=row["reply"]
        )

        def stored(view, column, index=index, **only):
            rows = run.to_pandas(view).query(f"sentence == {index}")
            return rows.loc[(rows[[*only]] == [*only.values()]).all(axis=1), column].to_numpy()

        close = {"atol": 1e-4, "rtol": 1e-4}
        np.testing.assert_allclose(stored("span_flows", "flow"), found.span_flows.ravel(), **close)
        assert stored("span_edge_flows", "flow").sum() == pytest.approx(
            found.edge_flows.sum(), 1e-4
        )
        for method in found.scores:
            for view in ("span_scores", "answer_span_scores"):
                expected = getattr(found, view)[method].ravel()
                np.testing.assert_allclose(stored(view, "score", method=method), expected, **close)
        sentences = [each.text for each in found.citations()]
        assert " ".join(sentences) == row["reply"]
        assert [*stored("answer_span_scores", "answer_text", span=0, method=method)] == sentences
        assert run.analyze(index).citations()[0].text == sentences[0]
    for view in ("token_flows", "word_flows", "edge_flows", "word_scores", "answer_scores"):
        assert run.to_pandas(view).empty


@pytest.mark.parametrize("options", [{"preset": "explain"}, {"preset": "abnar", "heads": "each"}])
def test_by_span_is_by_token_summed_for_an_encoder_decoder_too(db, translator, options):
    run = cited(translator, db, spans="sentences", **options)
    spans = run.to_pandas("tokens")[["sentence", "position", "span"]]
    steps = run.to_pandas("answer_tokens")[["sentence", "step", "answer_span"]]
    for of_tokens, of_spans, keys, amounts in [
        ("token_flows", "span_flows", ["level"], ["flow", "flow_share", "attention"]),
        ("token_scores", "span_scores", ["method"], ["score"]),
        ("answer_scores", "answer_span_scores", ["method", "answer_span"], ["score"]),
    ]:
        rows, keys = run.to_pandas(of_tokens).merge(spans), ["sentence", "head", *keys, "span"]
        expected = (rows.merge(steps) if "step" in rows else rows).groupby(keys)[amounts].sum()
        found = run.to_pandas(of_spans).groupby(keys)[amounts].sum()
        assert len(expected) > 10
        np.testing.assert_allclose(found, expected.reindex(found.index, fill_value=0), atol=1e-4)


def test_neither_batches_nor_the_place_of_solving_nor_top_scores_change_a_citation(
    writer, monkeypatch
):
    together = cited(writer, heads="joint")
    assert_same_rows(cited(writer, "alone.db", heads="joint", batch_tokens=1), together)
    monkeypatch.setattr(spec, "_ANSWER_BYTES", 0)
    assert_same_rows(cited(writer, "beside.db", heads="joint"), together)
    few = cited(writer, preset="explain", spans="sentences", scores="relevance", top_scores=1)
    assert_same_rows(few, cited(writer, scores="relevance"), ["span_scores", "answer_span_scores"])


def test_a_generated_answer_has_sentences(db, writer):
    run = attnflow.run(ROWS, db, model=writer, preset="cite", generate=4)
    assert run.status().done == 3 and run.to_pandas("tokens").span.notna().all()
    scored = run.to_pandas("answer_span_scores")[["sentence", "answer_span"]].drop_duplicates()
    assert len(scored) == len(run.to_pandas("answer_spans")) >= 3


@pytest.mark.parametrize("options", [{}, {"preset": "explain", "spans": "sentences"}])
def test_a_knockout_removes_the_first_cited_span(writer, options):
    run = cited(writer, **options)
    assert "1 text had no control" in " ".join(run.knockout("spans").notes)
    for row in run.to_pandas("knockouts").itertuples():
        found = run.analyze(row.sentence)
        assert row.span == found.span_scores["relevance"][0, :-2].argmax()
        assert row.effect == pytest.approx(found.knockout(spans=[row.span]).effect, abs=1e-3)
    for what in ("route", "cut", "heads"):
        assert run.knockout(what).to_list()[0]["sentences"] == 3


def test_show_quotes_the_sources_and_gives_no_verdict(cli, writer):
    given = "show", ROWS[0]["text"], "--model", writer, "--preset", "cite", "--answer", "Hi. Hi"
    (head,) = json.loads(cli(*given, "--json").out)["heads"]
    assert len(head["answer_span_scores"]) == 2 * 2 * 5 and head["scores"] == []
    shown = cli(*given, "--plot", "a.png").out
    assert "0. “Hi.”" in shown and "1. “Hi”" in shown
    assert shown.count("Probability") == 2 and shown.count("contradicts") == 1
    assert not re.search("rests on|support", shown)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("db", "options"),
    [
        ("sqlite", {}),
        ("postgres", {}),
        ("sqlite", {"preset": "explain", "spans": "sentences"}),
        ("postgres", {"preset": "explain", "spans": "sentences"}),
        ("sqlite", {"preset": "heads", "nodes": "spans"}),
    ],
    indirect=["db"],
)
def test_every_page_and_export_works_with_spans(db, writer, options):
    run, site = cited(writer, db, name="r", **options), Site(db)
    assert site.crawl("run?run=r") > 15 and site.crawl("sentence?run=r&sentence=0&model=1") > 15
    site.text("try?run=r&text=Hi.+Dogs+bark&answer=Hi.+Hi")
    assert "<b>Hi" not in site.text("sentence?run=r&sentence=0&model=1")
    assert "<b>Hi" not in run.analyze(0)._repr_html_()
    assert_sql_gives(db, site.sections("sentence?run=r&sentence=0")["spans"])
    if run.settings["scores"]:
        lit = site.sections("sentence?run=r&sentence=2&answer_span=1")["lit"]
        expected = run.analyze(2).answer_span_scores["relevance"][0, 1]
        assert [row[2] for row in lit.rows] == pytest.approx(expected, abs=1e-4)
    run.report("a.html"), run.export("a.parquet", "span_flows"), run.export("copy.db")
    assert_same_rows(attnflow.load("r", "copy.db"), run)
    attnflow.compare(run, cited(writer, db, heads="joint", **options))


def test_evaluate_deletes_the_top_spans_from_the_prompt(writer):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network, reader = (
        AutoModelForCausalLM.from_pretrained(writer),
        AutoTokenizer.from_pretrained(writer),
    )

    @torch.no_grad()
    def log_probability(prompt):
        ids = torch.tensor([[reader.bos_token_id, *reader.encode(f"{prompt} cat")]])
        return network(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]].item()

    parts = [" The cat sat.", " Dogs bark!", " Birds sing."]
    falls = [
        log_probability(f"Hi.{''.join(parts)} The")
        - log_probability(f"Hi.{''.join(parts).replace(each, '')} The")
        for each in parts
    ]
    rows = [{"context": [each.strip()], "gold": "Dogs"} for each in ["".join(parts)]]
    options = {"prompt": "Hi. {context} The", "spans": "sentences", "answer": "cat"}
    found = attnflow.evaluate(
        rows, writer, context_field="context", evidence_field="gold", **options
    )
    assert found.names == ("fall_without_1", "fall_without_3", "cited_first")
    best = found.measures["leave-one-out"][0]
    everything = log_probability(f"Hi.{''.join(parts)} The") - log_probability("Hi. The")
    assert best == pytest.approx([max(falls), everything, float(np.argmax(falls) == 1)], abs=1e-3)
    assert len(found.measures) == 6
    assert all(min(abs(each[0, 0] - np.array(falls))) < 1e-3 for each in found.measures.values())


def test_unnamed_text_has_a_share_and_is_never_quoted():
    named = [Span("name", 0, 3), OTHER, TEMPLATE, ANSWER]
    found = attnflow.Citation.of("Here", "Tom is here.", named, np.array([0.5, 8.5, 1, 0]))
    assert not found.sources and "the other text 85%" in found.describe_rest()


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "cite", "heads": "each", "store": "edges"},
        {"preset": "cite", "heads": "joint"},
        {"preset": "abnar", "heads": "each", "spans": "sentences"},
    ],
)
def test_a_dry_run_counts_spans_in_its_estimate_of_the_disk(chatter, options):
    rows = [{"text": "Hi. Dogs bark! " * 10, "reply": "Hi"}] * 20
    options = options | {"model": chatter, "answer_field": "reply"}

    def taken(rows, name):
        attnflow.run(rows, name, **options)
        return sum(path.stat().st_size for path in Path().glob(f"{name}*"))

    growth = taken(rows * 3, "large.db") - taken(rows[:1], "small.db")
    assert 0.65 < attnflow.preview(rows * 3, **options).disk_bytes / growth < 1.5


def test_the_cite_preset_keeps_its_sentences_between_tokens(writer):
    given = {"preset": "cite", "answer": "Hi", "scores": "relevance"}
    by_token = attnflow.analyze(ROWS[0]["text"], writer, nodes="tokens", **given)
    by_span = attnflow.analyze(ROWS[0]["text"], writer, **given)
    assert by_token.spans == by_span.spans
    np.testing.assert_allclose(
        *(a.span_scores["relevance"] for a in (by_token, by_span)), atol=1e-4
    )


def test_a_span_that_is_tested_is_never_a_control(writer):
    run = cited(writer)
    assert "3 texts had no control" in " ".join(run.knockout("spans", top=9).notes)
    assert not run.to_pandas("knockouts").n_control_edges.any()


def test_a_dry_run_refuses_what_the_run_would_and_needs_no_server(writer, closed_port):
    cited(writer, name="rag")
    options = {"model": writer, "answer_field": "reply", "name": "rag", "preset": "cite"}
    assert attnflow.preview(ROWS, **options).total == 3
    with pytest.raises(attnflow.RunConflictError, match="--heads"):
        attnflow.preview(ROWS, heads="joint", **options)
    assert attnflow.preview(ROWS, f"postgresql://127.0.0.1:{closed_port}/a", **options).total == 3
