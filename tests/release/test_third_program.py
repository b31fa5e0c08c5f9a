"""A program that follows the third release's manual, in all that this release added.

It changes only by an upgrade step of CHANGELOG.md, and it imports nothing private.
"""

import json
import re
from pathlib import Path

import pytest

import attnflow
from support.releases import MODELS, PAIRS, QUESTIONS

BERT, GPT2, CHAT = (str(MODELS / name) for name in ("bert", "gpt2", "chat"))
RELEASED = json.loads(Path(__file__).with_name("third_release.json").read_text())
PROMPT = "{passages}\n\n{question}"


def close_to(name):
    return pytest.approx(RELEASED["numbers"][name], rel=1e-3, abs=1e-6)


def test_every_command_keeps_its_flags(cli):
    for command, flags in RELEASED["flags"].items():
        assert {*flags.split()} <= {*re.findall(r"--([a-z-]+)", cli(command, "--help").out)}


def test_every_view_keeps_its_columns():
    run = attnflow.run(["Dogs bark!"], model=BERT)
    for view, columns in RELEASED["columns"].items():
        assert list(run.to_pandas(view))[: len(columns.split())] == columns.split()


def test_citations():
    text, answer = "Dogs bark! The cat sat.", "Birds sing. Dogs bark!"
    found = attnflow.analyze(text, CHAT, chat=True, preset="cite", answer=answer)
    assert [(span.start, span.end) for span in found.spans[:2]] == [(0, 10), (11, 23)]
    assert [span.name for span in found.spans[2:]] == ["template", "answer"]
    assert [(span.start, span.end) for span in found.answer_spans] == [(0, 11), (12, 22)]
    assert len(found.labels) == found.span_flows.shape[-1] == 4
    cited = found.citations(method="relevance", head=None)
    assert [each.text for each in cited] == ["Birds sing.", "Dogs bark!"]
    assert not any(each.rests_on_context for each in cited)
    assert len(found.routes(most=2, answer_span=0)) == 2
    assert found.knockout(spans=[1]).effect == close_to("span's effect")


def test_the_sources_of_a_models_own_answer():
    found = attnflow.analyze(
        "Dogs bark! The cat sat.", GPT2, preset="cite", generate=1, start_token=True
    )
    (cited,), (scores,) = found.citations(), found.answer_span_scores["relevance"][0]
    first = cited.sources[0]
    assert first.text in found.text and first.score == pytest.approx(scores[first.span])
    assert first.share == pytest.approx(first.score / abs(scores).sum())


def test_a_corpus_of_passages(cli):
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    options = ["--prompt", PROMPT, "--model", CHAT, "--chat", "--answer-field", "answer"]
    assert cli("run", "questions.jsonl", *options, "--preset", "cite", "--name", "rag").status == 0
    query = (
        "SELECT field, item, score FROM answer_span_scores "
        "WHERE sentence = 0 AND method = 'relevance' AND answer_span = 0 ORDER BY span"
    )
    rows = json.loads(cli("sql", query, "--format", "json").out)
    assert [(row["field"], row["item"]) for row in rows[:2]] == [("passages", 0), ("passages", 1)]
    assert [row["score"] for row in rows] == close_to("passages' scores")
    assert cli("knockout", "rag", "--what", "spans", "--top", 1).status == 0
    assert len(attnflow.load("rag").to_pandas("knockouts")) == len(QUESTIONS)
    measuring = ["--spans", "sentences", "--context-field", "passages", "--methods", "relevance"]
    (row,) = json.loads(cli("evaluate", "questions.jsonl", *options, *measuring, "--json").out)
    assert (row["method"], row["sentences"]) == ("relevance", len(QUESTIONS))


def test_patching_one_sentence():
    options = {"preset": "explain", "heads": "joint", "label": "mat", "spans": {"subject": "cat"}}
    found = attnflow.analyze("The cat sat.", GPT2, start_token=True, **options)
    patched = found.patch("The mat sat.", heads=[(1, 0), (0, 1, 2)], mlps=[0], positions=[2, 3])
    assert patched.effect == pytest.approx(found.explained_score - patched.score, abs=1e-5)
    assert [patched.effect, patched.counterfactual_score] == close_to("patch")
    assert 0 < patched.probability <= 1 and patched.prediction
    assert found.layer_head_scores.sum(-1) == pytest.approx(found.layer_head_relevance, abs=1e-6)


def test_patching_a_run(cli):
    options = {"preset": "explain", "heads": "joint", "label": "mat", "spans_field": "parts"}
    run = attnflow.run(PAIRS, model=GPT2, start_token=True, name="pairs", **options)
    found = run.patch("other", steps=2, exact=3, sample=len(PAIRS), seed=1, replace=True)
    assert (found.failures, found.pending, found.scores.shape) == ({}, 0, (2, len(PAIRS)))
    assert -1 <= found.correlation <= 1 and found.notes and hasattr(found, "head_correlation")
    rows = sorted(
        (r["layer"], r["head"], r["estimate"]) for r in found.to_list() if r["part"] == "head"
    )
    assert [row[2] for row in rows] == close_to("heads' estimates")
    command = ["patch", "pairs", "--counterfactual-field", "other", "--steps", 2, "--exact", 3]
    for row in json.loads(cli(*command, "--json").out):
        assert {*row} >= {"part", "layer", "head", "estimate", "estimate_interval", "exact"}
    removed = run.knockout(heads="0.1,1.0").to_list()
    assert {(row["layer"], row["head"]) for row in removed} >= {(0, 1), (1, 0)}
    assert {*run.provenance} >= {"commands", "computed_with", "task"}
    assert run.status().experiments == [] and run.status().limited_by.stage


def test_a_trend_and_a_file_of_answers():
    Path("answers.txt").write_text("Hi\nBirds sing.\n")
    options = {"model": CHAT, "chat": True, "answer_file": "answers.txt", "template_option": "a=1"}
    runs = [
        attnflow.run(["Dogs bark!", "The cat sat."], residual=share, **options)
        for share in (0.1, 0.3, 0.5)
    ]
    assert runs[0].to_pandas("sentences").answer.tolist() == ["Hi", "Birds sing."]
    trend = attnflow.compare(runs)
    assert isinstance(trend, attnflow.Trend) and len(trend.to_pandas("heads"))
    assert {*trend.to_dict()} >= {"overall", "heads", "layers", "real_heads", "words"}
    trend.report("trend.html")
    assert "<svg" in Path("trend.html").read_text()
