"""Comparisons, beside what pandas and SciPy make of the views."""

import json
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import stats

import attnflow
from attnflow.comparison import corpora, gather
from attnflow.db.read import texts
from support.corpora import TREEBANK, sentences
from support.models import TEXTS, save_model

CORPUS = sentences(24, longest=9)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tuned"), seed=1)


def values_of(run, part, measure):
    """By sentence, and the part's keys."""
    heads = run.to_pandas("head_flows").eval("flow_per_token = max_flow / n_tokens")
    rows, keys = {
        "overall": lambda: (heads, []),
        "heads": lambda: (heads, ["head"]),
        "layers": lambda: (run.to_pandas("layer_flows"), ["layer"]),
        "real_heads": lambda: (
            run.to_pandas("layer_head_flows")
            .merge(heads[["sentence", "max_flow"]])
            .eval("flow_share = flow / max_flow"),
            ["layer", "head"],
        ),
        "words": lambda: (
            run.to_pandas("word_flows", level=0)
            if measure == "flow_share"
            else run.to_pandas("word_scores")
            .query(f"method == '{measure}'")
            .rename(columns={"score": measure}),
            ["word"],
        ),
    }[part]()
    return rows.groupby([*keys, "sentence"])[measure].mean(), keys


def assert_as_scipy_finds(found, runs, choose=lambda values: values):
    """`choose` makes the two samples of both runs' values by sentence. Returns the rows checked."""
    checked = 0
    for part in ("overall", "heads", "layers", "real_heads", "words"):
        for measure in {row["measure"] for row in getattr(found, part)}:
            (left, keys), (right, _) = (values_of(run, part, measure) for run in runs)
            for row in (row for row in getattr(found, part) if row["measure"] == measure):
                place = tuple(row[key] for key in keys)
                a, b = choose([side.loc[place] if keys else side for side in (left, right)])
                if found.paired:
                    a, b = a.align(b, join="inner")
                assert (row["n_a"], row["n_b"]) == (len(a), len(b))
                means = [a.mean(), b.mean(), b.mean() - a.mean()]
                assert [row["a"], row["b"], row["difference"]] == pytest.approx(means, abs=1e-7)
                if min(a.std(), b.std(), (b - a).std() if found.paired else 1) > 1e-6:
                    test = (
                        stats.ttest_rel(b, a)
                        if found.paired
                        else stats.ttest_ind(b, a, equal_var=False)
                    )
                    assert row["difference_interval"] == pytest.approx(
                        test.confidence_interval(), abs=1e-6
                    )
                    checked += 1
    return checked


@pytest.mark.parametrize("options", [{"scores": "solo"}, {"heads": "joint"}])
@pytest.mark.slow
def test_two_runs_differ_as_paired_tests_say(db, tiny, tuned, options, monkeypatch):
    monkeypatch.setattr(gather, "_AT_ONCE", 7)
    runs = [attnflow.run([*CORPUS, ""], db, model=model, **options) for model in (tiny, tuned)]
    found = attnflow.compare(runs[0].name, runs[1].name, db)
    assert (found.n, len(found.heads), len(found.real_heads)) in [(24, 4, 0), (24, 0, 24)]
    assert assert_as_scipy_finds(found, runs) > 25
    assert sum("1 failed or pending" in note for note in found.notes) == 2

    a, b = (
        run.to_pandas("word_flows", level=0).groupby(["sentence", "word_index"]).flow_share.mean()
        for run in runs
    )
    moved = (a / a.groupby("sentence").sum() - b / b.groupby("sentence").sum()).abs()
    expected = (moved.groupby("sentence").sum() / 2).to_dict()
    changes = {row["sentence_a"]: row["change"] for row in found.sentences}
    assert changes == pytest.approx(expected, abs=1e-6)
    assert [*changes.values()] == sorted(changes.values(), reverse=True)
    together = [a[n].corr(b[n]) for n in range(24) if len(a[n]) > 2]
    assert found.agreement[0]["agreement"] == pytest.approx(np.mean(together), abs=1e-5)


def test_different_tokenizers_and_depths_meet_at_words_even_across_databases(tiny, tmp_path):
    other = save_model(tmp_path / "gpt2", "gpt2", num_hidden_layers=2)
    runs = [attnflow.run(CORPUS, model=tiny), attnflow.run(CORPUS[:20], "other.db", model=other)]
    found = attnflow.compare(*runs)
    assert (found.n, found.heads, found.layers) == (20, [], [])
    assert assert_as_scipy_finds(found, runs) > 10
    assert all(
        any(part in note for note in found.notes)
        for part in ("24 and 20", "no head or layer", "--shuffle-words")
    )


def test_a_treebanks_words_meet_the_plain_texts_where_they_are_the_same(tiny):
    Path("a.conllu").write_text((TREEBANK.split("\n\n")[0] + "\n\n") * 2, encoding="utf-8")
    runs = (
        attnflow.run("a.conllu", model=tiny),
        attnflow.run(["Dogs don't bark."] * 2, model=tiny),
    )
    words = {row["word"]: row["difference"] for row in attnflow.compare(*runs).words}
    assert words == pytest.approx(dict.fromkeys(["Dogs", "bark", "."], 0), abs=1e-6)


@pytest.mark.parametrize(
    ("family", "erased", "texts", "same"),
    [
        ("gpt2", "wte", ["猫坐好天地人山"[:n] for n in range(4, 8)], "positions"),
        ("bert", "embeddings.position_embeddings", CORPUS, "words"),
    ],
)
def test_the_baseline_tells_a_model_that_sees_only_positions_from_one_that_sees_only_words(
    tmp_path, family, erased, texts, same
):
    model = save_model(tmp_path, family, edit=lambda m, _: m.get_submodule(erased).weight.zero_())
    runs = [attnflow.run(texts, model=model, shuffle_words=on) for on in (False, True)]
    agreement = {row["of"]: row["agreement"] for row in attnflow.compare(*runs).agreement}
    assert agreement.pop(same) == pytest.approx(1, abs=1e-4)
    assert agreement.popitem()[1] < 0.6


def test_groups_differ_as_welchs_test_says_or_as_pairs(db, tiny):
    rows = [
        {"text": text, "Good": n % 2 == 0, "item": n // 2, "size": n % 3}
        for n, text in enumerate(
            text + ending for text in CORPUS[:12] for ending in (" sat", " bark")
        )
    ]
    run = attnflow.run(rows[:-1], db, model=tiny)

    def halves(values):
        return [values[0][values[0].index % 2 == odd] for odd in (1, 0)]

    found = attnflow.compare(run, by="good")
    assert (found.a, found.b, found.paired, found.n, found.sentences) == (
        "false",
        "true",
        False,
        23,
        [],
    )
    assert assert_as_scipy_finds(found, [run, run], halves) > 15

    paired = attnflow.compare(run, by="good", groups=[False, True], pair_by="item")
    (ending,) = (row for row in paired.words if "→" in row["word"])
    last = (
        run.to_pandas("word_flows", level=0).groupby(["sentence", "word_index"]).flow_share.mean()
    )
    last = last.groupby("sentence").last().to_numpy()[:22]
    assert (ending["word"], ending["n_a"]) == ("bark → sat", 11)
    assert ending["difference"] == pytest.approx((last[::2] - last[1::2]).mean())
    assert "1 sentence with no finished partner" in paired.notes[0]
    paired.words.clear()
    by_item = lambda values: [each.rename(lambda n: n // 2) for each in halves(values)]  # noqa: E731
    assert assert_as_scipy_finds(paired, [run, run], by_item) > 8
    assert attnflow.compare(run, by="size", groups="2, 0", sample=3).overall[0]["n_b"] == 3


def test_two_fields_of_a_record_are_a_pair_though_the_metadata_has_a_field_too(tiny):
    rows = [{"good": f"{t} sat", "bad": f"{t} bark", "field": "syntax"} for t in CORPUS[:5]]
    found = attnflow.compare(attnflow.run(rows, model=tiny, text_field=["good", "bad"]), by="field")
    assert (found.a, found.b, found.paired, found.n) == ("bad", "good", True, 5)


def test_the_command_prints_tables_or_json_and_writes_a_page(cli, reviewer):
    corpus = [*CORPUS[:9], "<script>\x1b[2J cat"]
    for label in ("good", "bad"):
        attnflow.run(corpus, model=reviewer, preset="explain", label=label, name=label)
    status, out, _ = cli("compare", "good", "bad", "-o", "a.html")
    assert status == 0 and "\x1b" not in out and "By word: relevance" in out
    assert "In 10 pairs the sides explain different labels" in out and "flows in 10 texts" in out
    page = Path("a.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("<svg") == 2
    printed = json.loads(cli("compare", "good", "bad", "--json", "--sample", 3, "--seed", 1).out)
    assert printed == attnflow.compare("good", "bad", sample=3, seed=1).to_dict()
    assert (printed["n"], printed["changed_by"]) == (3, "relevance")


def test_truncated_texts_are_counted_for_each_side(tiny):
    for name, most in (("whole", None), ("cut", 4)):
        attnflow.run(["Dogs bark at the cat!", "Hi"], model=tiny, name=name, max_tokens=most)
    assert "Truncated: 0 in A, and 1 in B." in str(attnflow.compare("whole", "cut"))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_sample_does_not_hide_a_sentence_that_differs(db, tiny, monkeypatch, shuffled):
    monkeypatch.setattr(corpora, "_AT_ONCE", 7)
    start = "A long start that both of the texts share, and then a letter "
    a = attnflow.run([*CORPUS[:20], f"{start}from", *CORPUS[20:]], db, model=tiny)
    edited = [*CORPUS[:20], f"{start}form", *CORPUS[20:]]
    b = attnflow.run(edited, "other.db", model=tiny, shuffle_words=shuffled)
    for seed, runs in enumerate([(a, b), (b, a)] * 2):
        with pytest.raises(attnflow.ComparisonError, match="corpora: sentence 20") as refusal:
            attnflow.compare(*runs, sample=3, seed=seed)
    assert shuffled or ("letter form'" in str(refusal.value) and "from'" in str(refusal.value))


def test_the_same_words_in_another_order_differ_unless_a_run_shuffled_them(tiny):
    runs = [
        attnflow.run([*CORPUS, last], model=tiny) for last in ("dogs bite men", "men bite dogs")
    ]
    with pytest.raises(attnflow.ComparisonError, match="corpora: sentence 24"):
        attnflow.compare(*runs, sample=1)


def test_the_same_texts_are_accepted_shuffled_or_from_another_file_or_with_other_metadata(db, tiny):
    corpus = [*CORPUS, "猫坐 cat猫sat坐, dogs!", "Café  au\u00a0lait ?"]
    Path("a.txt").write_text("\n".join(corpus), encoding="utf-8")
    plain = attnflow.run("a.txt", db, model=tiny)
    others = [
        attnflow.run([{"text": text, "kind": 1} for text in corpus], db, model=tiny),
        attnflow.run([*corpus[:5], "", *corpus[6:]], db, model=tiny),
        *(attnflow.run(corpus, db, model=tiny, shuffle_words=True, seed=n) for n in (0, 1)),
    ]
    for runs in [*((plain, other) for other in others), others[-2:]]:
        assert attnflow.compare(*runs, sample=3).n == 3


def test_texts_are_read_only_if_the_corpora_may_differ_and_again_only_if_one_grows(
    tiny, tuned, monkeypatch
):
    monkeypatch.setattr(texts, "read_texts", reading := Mock(wraps=texts.read_texts))
    a, same = (attnflow.run(CORPUS, model=model) for model in (tiny, tuned))
    attnflow.compare(a, same, sample=3)
    assert reading.call_count == 0
    shorter = attnflow.run(CORPUS[:20], model=tiny, name="shorter")
    for _ in range(2):
        attnflow.compare(a, shorter, sample=3)
    assert reading.call_count == 2
    attnflow.run(["Something else"], model=tiny, name="shorter", append=True)
    with pytest.raises(attnflow.ComparisonError, match="corpora: sentence 20"):
        attnflow.compare(a, shorter, sample=3)


def notes_on_tokens(*runs):
    return [note for note in attnflow.compare(*runs).notes if "different tokens" in note]


@pytest.mark.parametrize("shuffled", [False, True])
def test_different_tokenizers_get_a_note_with_the_lengths(db, tiny, model_of, shuffled):
    runs = [
        attnflow.run(TEXTS, db, model=tiny),
        attnflow.run(TEXTS, db, model=model_of("roberta"), shuffle_words=shuffled),
    ]
    (note,) = notes_on_tokens(*runs)
    lengths = (run.to_pandas("sentences").n_tokens.mean() for run in runs)
    assert "6 of 6 pairs" in note and "{:.1f} tokens in A and {:.1f} in B".format(*lengths) in note


@pytest.mark.parametrize("shuffled", [False, True])
def test_one_more_token_in_the_vocabulary_is_noticed_where_it_occurs(tiny, tmp_path, shuffled):
    def add_a_token(model, tokenizer):
        tokenizer.add_tokens(["zebra"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    corpus = ["The cat sat.", "a zebra b zebra c zebra d", "Dogs bark!"]
    other = save_model(tmp_path / "more", edit=add_a_token)
    runs = (
        attnflow.run(corpus, model=tiny),
        attnflow.run(corpus, model=other, shuffle_words=shuffled),
    )
    (note,) = notes_on_tokens(*runs)
    assert "1 of 3 pairs" in note


@pytest.mark.parametrize("family", ["bert", "gpt2", "xlm-roberta"])
def test_one_tokenizer_gets_no_note_in_another_model_or_shuffled_or_truncated(
    model_of, tmp_path, family
):
    corpus, model = [*TEXTS, *CORPUS, "猫坐好天地\nthe cat  the cat"], model_of(family)
    plain = attnflow.run(corpus, model=model)
    for options in (
        {"model": save_model(tmp_path / "tuned", family, seed=1)},
        {"model": model, "shuffle_words": True},
        {"model": model, "max_tokens": 5},
    ):
        assert notes_on_tokens(plain, attnflow.run(corpus, **options)) == [], options


def test_different_answers_are_not_taken_for_different_tokenizers(writer):
    runs = [
        attnflow.run(TEXTS, model=writer, preset="explain", **answer)
        for answer in ({"generate": 3}, {"answer": "Dogs bark<|endoftext|>"}, {"answer": "No"})
    ]
    assert notes_on_tokens(*runs[:2]) == notes_on_tokens(*runs[1:]) == []


def test_what_cannot_be_compared_is_refused_with_the_reason(cli, tiny):
    rows = [{"text": text, "kind": n % 3, "half": n % 2} for n, text in enumerate(CORPUS[:6])]
    attnflow.run(rows, model=tiny, name="a")
    attnflow.run(rows, model=tiny, name="turned", preset="paper")
    attnflow.run([*CORPUS[:4], "Hi", "Hi"], model=tiny, name="edited")
    attnflow.run(CORPUS[6:12], model=tiny, name="mixed", shuffle_words=True)
    attnflow.run(rows, model=tiny, name="failed", target="mask")
    for arguments, reason in {
        "a a": "Both runs are a",
        "a": "two runs, or one run with --by",
        "a nope": "no run 'nope'",
        "a turned": "--direction key-to-query, and turned query-to-key",
        "a edited": "different corpora: sentence 4",
        "a mixed": "different corpora: sentence 0",
        "a failed": "No sentence is finished in both",
        "a edited --pair-by kind": "for one run with --by",
        "a --by colour": "its metadata has 'kind', 'half'",
        "a --by kind": "name two with --groups",
        "a --by kind --groups 0,7": "never '7'",
        "a --by kind --groups 0": "two different values",
        "a --by kind --groups 0,1 --pair-by source": "No value of 'source' is in both",
        "a --by half --pair-by half": "more than once",
        "a edited -o a.txt": "must end in .html",
        "a edited --sample 0": "from 1",
    }.items():
        status, out, err = cli("compare", *arguments.split())
        assert (status, out, reason in err) == (2, "", True), err


def test_a_chain_is_never_called_a_head(tiny):
    texts = ["The cat sat.", "Dogs bark!", "Birds sing."]
    runs = [attnflow.run(texts, model=tiny, residual=share) for share in (0, 0.2, 0.4)]
    for found in (attnflow.compare(*runs[:2]), attnflow.compare(runs)):
        found.report("a.html")
        page, printed = Path("a.html").read_text(), str(found)
        for shown in (page, printed):
            assert "By chain of heads: flow per token" in shown and "is not one head" in shown
        assert "chain 1<" in page and not re.search(r"[> ]head( \d+)?<", page)
        assert re.search(r"(?m)^chain ", printed) and not re.search(r"(?m)^head ", printed)
