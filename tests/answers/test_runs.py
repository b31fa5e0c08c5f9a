"""Answers in a database, and in every command that reads one."""

import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import attnflow
from attnflow.attention.explaining.model import GradientModel
from attnflow.workers.kinds import flows
from support.corpora import sentences
from support.models import TEXTS
from support.results import assert_same_rows, select

VIEWS = ("answer_scores", "answer_word_scores")
ROWS = [
    {"text": TEXTS[0], "reply": "Dogs purr, cat"},
    {"text": TEXTS[5], "reply": "Hi"},
    {"text": "Hi", "reply": 1984},
]


def rows_for(model):
    """The tiny translator has no token for a digit."""
    return [*ROWS[:2], {"text": "Hi", "reply": "Birds"}] if model == "translator" else ROWS


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("writer", {"preset": "explain", "generate": 5}),
        ("writer", {"preset": "abnar", "heads": "0,2", "answer_field": "reply"}),
        ("translator", {"preset": "explain", "heads": "joint", "answer_field": "reply"}),
    ],
)
@pytest.mark.slow
def test_a_run_stores_what_analyze_finds(request, db, model, options):
    rows, model = rows_for(model), request.getfixturevalue(model)
    run = attnflow.run(rows, db, model=model, **options)
    stored = {view: run.to_pandas(view) for view in ("sentences", "answer_tokens", *VIEWS)}
    for index, row in enumerate(rows):
        asked = {k: v for k, v in options.items() if k != "answer_field"}
        asked["answer"] = None if "generate" in asked else str(row["reply"])
        found = attnflow.analyze(row["text"], model, **asked).to_dict()
        assert run.analyze(index).to_dict()["answer_tokens"] == found["answer_tokens"]
        assert stored["sentences"].answer[index] == found["answer"]
        assert stored["sentences"].n_tokens[index] == len(found["tokens"])
        expected = {"answer_tokens": pd.DataFrame(found["answer_tokens"])} | {
            view: pd.DataFrame([row for head in found["heads"] for row in head[view]])
            for view in VIEWS
        }
        for view, frame in expected.items():
            rows = stored[view].query(f"sentence == {index}")[frame.columns].reset_index(drop=True)
            pd.testing.assert_frame_equal(rows, frame, check_dtype=False, atol=1e-4)
    assert select(db, "SELECT tokens_left FROM attnflow_runs") == [(0,)]
    run.export("copy.db")
    assert_same_rows(attnflow.load(run.name, "copy.db"), run)
    run.delete()
    assert select(db, "SELECT count(*) FROM attnflow_answer_tokens") == [(0,)]


def test_top_scores_keeps_the_largest_and_words_stay_whole(writer):
    options = {"model": writer, "preset": "explain", "answer_field": "reply"}
    whole, top = (attnflow.run(ROWS, **options, top_scores=most) for most in (None, 2))
    for view, key in zip(VIEWS, ("step", "answer_word_index"), strict=True):
        rows = whole.to_pandas(view).drop(columns="run")
        ranks = rows.score.abs().groupby([rows.sentence, rows.method, rows[key]])
        expected = rows[ranks.rank(method="first", ascending=False) <= 2].reset_index(drop=True)
        assert len(expected) < len(rows)
        pd.testing.assert_frame_equal(top.to_pandas(view).drop(columns="run"), expected)


@pytest.mark.slow
def test_an_answer_is_written_once_whatever_fails_after_it(writer, db, monkeypatch):
    options = {"model": writer, "preset": "explain", "generate": 3}
    reference = attnflow.run(TEXTS, "reference.db", **options)
    written, write = [], GradientModel.generate

    def counted(model, prompts, settings):
        written.extend(prompts)
        return write(model, prompts, settings)

    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(GradientModel, "generate", counted)
    with monkeypatch.context() as patch:
        patch.setattr(flows, "on_cpu", fail)
        run = attnflow.run(TEXTS, db, **options)
    assert run.status().failed == 6 and run.to_pandas("answer_scores").empty
    run.retry()
    assert_same_rows(attnflow.run(TEXTS, db, **options), reference)
    assert len(written) == 6


def test_a_prompt_that_cannot_be_answered_fails_alone(writer, monkeypatch):
    write = GradientModel.generate

    def picky(model, prompts, settings):
        if len(["<|endoftext|>", "Hi"]) in map(len, prompts):
            raise MemoryError
        return write(model, prompts, settings)

    monkeypatch.setattr(GradientModel, "generate", picky)
    stored = attnflow.run(TEXTS, model=writer, generate=2, heads=0).to_pandas("sentences")
    assert stored.answer.isna().tolist() == (stored.state == "failed").tolist()
    assert stored.text[stored.state == "failed"].tolist() == ["Hi"]


@pytest.mark.parametrize("top_scores", [None, 3])
def test_a_dry_run_counts_the_scores(writer, top_scores):
    rows = [{"text": " ".join(TEXTS[:3]), "reply": f"{TEXTS[2]} {n}"} for n in sentences(40, 4)]
    options = {"model": writer, "preset": "abnar", "store": "heads", "top_scores": top_scores}
    attnflow.run(["Hi"], "a.db", model=writer)
    before = Path("a.db").stat().st_size
    attnflow.run(rows, "a.db", answer_field="reply", **options)
    taken = sum(path.stat().st_size for path in Path().glob("a.db*")) - before
    assert 0.7 < attnflow.preview(rows, answer_field="reply", **options).disk_bytes / taken < 1.4


@pytest.mark.parametrize("model", ["chatter", "translator"])
@pytest.mark.slow
def test_every_command_takes_answers(request, cli, model):
    chosen = ["--model", request.getfixturevalue(model), *["--chat"] * (model == "chatter")]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows_for(model))))
    given = ["a.jsonl", *chosen, "--answer-field", "reply"]
    assert cli("run", *given, "--preset", "explain", "--name", "a").status == 0
    found = attnflow.load("a").analyze(0)
    best = found.words[found.answer_word_scores["relevance"][0, 0].argmax()].form
    shown = cli("show", "--run", "a", "--sentence", 0).out
    assert "Answer: Dogs purr, cat" in shown and re.search(
        rf"Dogs  \[.*\] ← {re.escape(best)} ", shown
    )
    for what in ("route", "cut", "heads"):
        (means, *_) = json.loads(cli("knockout", "a", "--what", what, "--json").out)
        assert means["sentences"] == 3 and means["effect"] and means["control"]
    assert cli("export", "a", "-o", "a.parquet", "--view", "answer_word_scores").status == 0
    assert set(pd.read_parquet("a.parquet").answer_word) == {
        "Dogs",
        "purr",
        ",",
        "cat",
        "Hi",
        str(rows_for(model)[2]["reply"]),
    }
    assert cli("report", "a", "-o", "a.html").status == 0
    assert "Answer: Dogs purr, cat" in Path("a.html").read_text(encoding="utf-8")
    rows = json.loads(cli("evaluate", *given, "--limit", 2, "--json").out)
    correlations = {row["method"]: row["correlation"] for row in rows}
    assert correlations["occlusion"] == pytest.approx(1) and "relevance" in correlations
    assert ("alti" in correlations) == (model == "chatter")


def test_evaluate_hides_the_prompt_and_keeps_the_answer(writer):
    found = attnflow.evaluate(["Dogs bark"], writer, generate=3, methods=["occlusion"])
    analysis = attnflow.analyze("Dogs bark", writer, generate=3, drop="none")
    with analysis.origin.experiments(
        analysis.flows.encodings[0], analysis.objective, analysis.settings
    ) as experiments:
        scores, confidences = experiments.hiding(1 - np.eye(6)[[1, 2, 5]])
    assert confidences[2] == pytest.approx(
        analysis.answer_probabilities.prod() ** (1 / 3), rel=1e-4
    )
    fall = confidences[2] - confidences[scores[:2].argmin()]
    assert found.measures["occlusion"][0, 0] == pytest.approx(fall, rel=1e-4)


def test_sixty_words_on_either_axis_are_all_named_apart(translator, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    words = ("sentence cat several bark " * 15).split()
    text = " ".join(words)
    found = attnflow.analyze(text, translator, answer=text, preset="abnar", scores="rollout")
    found.plot("a.png")
    (figure,) = figures
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        assert [label.get_text() for label in labels] == words
        boxes = [label.get_window_extent() for label in labels]
        assert not any(a.overlaps(b) for a, b in pairwise(boxes))
        assert all(
            figure.bbox.contains(*box.min) and label.get_size() >= 8
            for box, label in zip(boxes, labels, strict=True)
        )
