"""A prediction is explained from all that the model can read, and any cut shows in every output."""

import json
import re
from pathlib import Path

import pytest
import torch

import attnflow
from attnflow.api import analysis
from support.explorer import Site
from support.models import save_model, unsettle

CLASSES, CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
REVIEW = "The cat sat on the mat. Dogs bark! Birds sing."  # The classifier reads up to "Dogs".
UNREAD, NOTE = "bark! Birds sing.", "the model did not read 5 tokens"
STRUCK = re.compile(r"<del [^>]*>(.*?)</del>")


@pytest.fixture(scope="module")
def short_reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    return save_model(folder, task=CLASSES, edit=unsettle, max_position_embeddings=10)


def test_a_decoder_explains_the_word_after_all_of_a_long_text(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sizes = {"max_position_embeddings": 1024, "num_hidden_layers": 1}
    model, text = save_model(tmp_path, "gpt2", task=CAUSAL, **sizes), "The" + " cat sat" * 300
    found = attnflow.analyze(text, model, preset="explain")
    ids = AutoTokenizer.from_pretrained(model).encode(f"<|endoftext|>{text}")
    logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([ids])).logits[0, -1]
    assert (len(found.tokens), found.truncated, found.n_unread_tokens) == (602, False, 0)
    assert found.probability == pytest.approx(logits.softmax(0).max().item(), rel=1e-4)


def test_a_text_that_only_max_tokens_would_cut_fails_and_names_what_it_needs(
    reviewer, short_reader
):
    with pytest.raises(attnflow.SentenceError, match=r"has 15 tokens, .* give --max-tokens 15\.$"):
        attnflow.analyze(REVIEW, reviewer, preset="explain", max_tokens=8)
    assert not attnflow.analyze(REVIEW, reviewer, preset="explain", max_tokens=15).truncated
    run = attnflow.run([REVIEW, "Hi"], model=short_reader, preset="signed", max_tokens=8)
    rows = run.to_pandas("sentences")
    assert rows.state.tolist() == ["failed", "done"]
    assert re.search("the model can read 10, .* give --max-tokens 10$", rows.error[0])


def test_no_next_word_is_explained_from_the_middle_of_a_text(writer):
    text = "The" + " cat sat" * 60
    with pytest.raises(attnflow.SentenceError, match=r"the 96 tokens that .* shorten it"):
        attnflow.analyze(text, writer, preset="explain")
    assert attnflow.analyze(text, writer, preset="explain", target=5).n_unread_tokens == 26
    with pytest.raises(attnflow.SentenceError, match="shorten it"):
        attnflow.run([text], model=writer, heads=0).knockout()


def test_no_experiment_tests_a_prediction_from_a_text_that_max_tokens_cut(reviewer, short_reader):
    rows = [{"text": text, "other": text.replace("cat", "mat")} for text in (REVIEW, "The cat")]
    run = attnflow.run(rows, model=reviewer, max_tokens=8)
    for found in (run.knockout(), run.patch("other")):
        assert [*found.failures] == [0] and "--max-tokens 15" in found.failures[0]
    cut = run.analyze(0)
    for experiment in (lambda: cut.knockout(heads=[(0, 0)]), lambda: cut.patch(REVIEW, mlps=[0])):
        with pytest.raises(attnflow.SentenceError, match="--max-tokens 15"):
            experiment()
    at_its_limit = attnflow.run(rows, model=short_reader)
    assert not at_its_limit.knockout().failures and not at_its_limit.patch("other").failures


@pytest.mark.parametrize("options", [{"preset": "explain"}, {"preset": "cite"}, {}])
def test_one_text_shows_what_was_not_read(cli, short_reader, options):
    found = attnflow.analyze(REVIEW, short_reader, **options)
    assert (found.n_unread_tokens, [REVIEW[a:b] for a, b in found.unread]) == (5, [UNREAD])
    assert NOTE in found._repr_html_() and STRUCK.findall(found._repr_html_()) == [UNREAD]
    assert NOTE in found.plot().get_suptitle()
    command = [
        "show",
        REVIEW,
        "--model",
        short_reader,
        *(f"--preset={x}" for x in options.values()),
    ]
    printed = cli(*command).out
    assert NOTE in printed and (f"[not read: {UNREAD}]" in printed) == bool(options)
    assert bool(re.search(r"Birds sing\. +not read", printed)) == bool(found.spans)
    assert json.loads(cli(*command, "--json").out)["n_unread_tokens"] == 5


def test_both_texts_of_a_pair_may_lose_their_ends(short_reader):
    found = attnflow.analyze("The cat sat on the mat", short_reader, pair="Dogs bark! Birds sing")
    assert [found.text[a:b] for a, b in found.unread] == ["the mat", "Birds sing"]
    assert found.n_unread_tokens == 4


def test_a_run_shows_what_was_not_read(cli, db, short_reader):
    options = {"model": short_reader, "preset": "explain", "spans": "sentences"}
    run = attnflow.run([REVIEW, "Hi"], db, name="r", **options)
    assert run.to_pandas("sentences").n_unread_tokens.tolist() == [5, 0]
    assert run.analyze(0).n_unread_tokens == 5
    assert run.to_pandas("word_scores").attrs["attnflow"]["truncated"] == 1
    for command in (["status", "r"], ["export", "r", "-o", "a.csv"]):
        assert "1 sentence truncated" in "".join(cli(*command, "--db", db)[1:])
    run.report("a.html")
    report = Path("a.html").read_text()
    assert NOTE in report and STRUCK.findall(report) == [UNREAD]
    site = Site(db)
    for page in ("sentence?run=r&sentence=0", f"try?run=r&text={REVIEW}"):
        for name in ("text", "spans"):
            assert STRUCK.findall(site.sections(page)[name].html) == [UNREAD]
    assert not STRUCK.search(site.sections("sentence?run=r&sentence=1")["text"].html)


def test_a_text_whose_networks_would_fill_the_memory_is_refused_at_once(cli, writer, monkeypatch):
    monkeypatch.setattr(analysis, "usable_memory", lambda: 100_000)
    options = "--model", writer, "--preset", "cite", "--answer", "Hi"
    refused = cli("show", "Hi\n" * 30, *options)
    assert refused.status == 2 and "32 spans" in refused.err and "--spans paragraphs" in refused.err
    assert cli("show", "Hi\n" * 30, *options, "--spans", "paragraphs").status == 0
