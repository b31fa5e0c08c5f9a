import json
from pathlib import Path

import numpy as np
import pytest

import attnflow
from support import oracles
from support.corpora import TREEBANK, treebank
from support.reading import read, texts
from support.results import select


def test_a_treebank_gives_its_own_words_and_tags():
    first, second = read("a.conllu", TREEBANK)
    assert (first.text, first.external_id, first.meta) == (
        "Dogs don't bark.",
        "01",
        '{"genre":"test"}',
    )
    assert [word[:3] for word in first.words] == [
        ("Dogs", 0, 4),
        ("do", 5, 7),
        ("n't", 7, 10),
        ("bark", 11, 15),
        (".", 15, 16),
    ]
    assert json.loads(first.words[0].tags) == {
        "id": 1,
        "upos": "NOUN",
        "feats": {"Number": "Sing"},
        "head": 0,
    }
    assert (second.text, second.line) == ("du 猫坐", 12)
    assert [word[:3] for word in second.words] == [
        ("de", 0, 2),
        ("le", 0, 2),
        ("猫", 3, 4),
        ("坐", 4, 5),
    ]
    assert texts(read("unnamed", TREEBANK.replace("\n", "\r\n"))) == [first.text, second.text]


@pytest.mark.parametrize(
    "broken",
    [
        treebank("# text = Cats", "1 Dogs NOUN"),
        treebank("# text = A b", "1 A X"),
        treebank("1 A X", "1 B X"),
        "1\tA\n",
        "# text = A\n",
    ],
)
def test_a_broken_sentence_of_a_treebank_fails_alone(broken):
    assert texts(read("a.conllu", f"{broken}\n{TREEBANK}")) == [None, "Dogs don't bark.", "du 猫坐"]


def test_word_flows_sum_their_tokens_once_and_join_across_models(db, tiny, model_of):
    Path("a.conllu").write_text(TREEBANK, encoding="utf-8")
    runs = [
        attnflow.run("a.conllu", db, model=model, heads=1) for model in (tiny, model_of("gpt2"))
    ]
    key, amounts = (
        ["sentence", "level", "word_index"],
        ["flow", "attention", "flow_share", "attention_share"],
    )
    for run in runs:
        nodes = run.to_pandas("token_flows").merge(
            run.to_pandas("tokens"), on=["sentence", "position"]
        )
        wordless = nodes[nodes.word_index.isna()].token_x
        assert wordless.isin(["[CLS]", "[SEP]", "<|endoftext|>", " "]).all()
        expected, found = nodes.groupby(key)[amounts].sum(min_count=1), run.to_pandas("word_flows")
        np.testing.assert_allclose(
            found[key + amounts].astype(float), expected.reset_index().astype(float), rtol=1e-6
        )
        assert found.n_tokens.tolist() == nodes.groupby(key).size().tolist()
    words = [run.to_pandas("words").drop(columns=["run", "n_tokens"]) for run in runs]
    assert words[0].equals(words[1])
    by_tag = (
        f"SELECT tags ->> 'upos', count(*) FROM word_flows WHERE run = '{runs[0].name}' AND "
        "level = 0 GROUP BY 1"
    )
    assert dict(select(db, by_tag)) == {
        "NOUN": 2,
        "AUX": 1,
        "PART": 1,
        "VERB": 2,
        "PUNCT": 1,
        "ADP": 1,
    }


def test_wikitexts_unknown_word_is_one_word_with_all_its_tokens(tiny):
    run = attnflow.run(["The <unk> sat<unk><unk>."], model=tiny, heads=0)
    words = run.to_pandas("words")
    assert words.word.tolist() == ["The", "<unk>", "sat", "<unk>", "<unk>", "."]
    assert words.char_start.tolist() == [0, 4, 10, 13, 18, 23]
    assert words.n_tokens.sum() == len(run.to_pandas("tokens")) - 2


def test_each_sentence_has_its_own_target(tiny):
    text = "The cats sat"  # [CLS] The cat ##s sat [SEP]
    targets = [1, "2", [4, 7], "4:12", {"start": 0, "end": 3}, 3, "verb", None, "4:99"]
    run = attnflow.run(
        [{"text": text, "verb": target} for target in targets],
        model=tiny,
        target_field="verb",
        heads=0,
    )
    ends = run.to_pandas("token_flows").query("level == 3 and flow > 0")
    assert ends.groupby("sentence").position.agg(list).tolist() == [
        [2, 3],
        [4],
        [2],
        [2, 3, 4],
        [1],
    ]
    assert [failure.sentence for failure in run.status().failures] == [5, 6, 7, 8]


def test_a_target_that_truncation_cuts_fails_its_sentence(tiny):
    corpus = [{"text": "The cats sat", "at": word} for word in (0, 1, 2)]
    status = attnflow.run(corpus, model=tiny, target_field="at", max_tokens=4).status()
    assert [(failure.sentence, "cut to 4" in failure.error) for failure in status.failures] == [
        (1, True),
        (2, True),
    ]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_pair_is_what_the_model_makes_of_two_sentences(model_of, family):
    corpus = [{"premise": "The cat sat.", "hypothesis": "Dogs bark!"}, {"premise": "Alone"}]
    run = attnflow.run(
        corpus, model=model_of(family), text_field="premise", pair_field="hypothesis", heads=2
    )
    attention = oracles.plain_attention(model_of(family), "The cat sat.", "Dogs bark!")
    assert run.to_pandas().max_flow.tolist() == pytest.approx(
        [oracles.lp_value(attention[:, 2].mT)], rel=1e-5
    )
    text = run.to_pandas("sentences").text[0]
    for token in run.to_pandas("tokens").dropna().itertuples():
        assert text[int(token.char_start) : int(token.char_end)] == token.token
    assert run.to_pandas("words").word.tolist() == ["The", "cat", "sat", ".", "Dogs", "bark", "!"]


@pytest.mark.parametrize("answer", ["4:7", 1])
def test_a_target_may_count_from_the_second_text(cli, tiny, answer):
    Path("a.csv").write_text(f"text,context,ans\nDogs bark?,The cat sat.,{answer}\n")
    command = ["run", "a.csv", "--model", tiny, "--pair-field", "context", "--target-field", "ans"]
    unsaid, second = cli(*command, "--dry-run"), cli(*command, "--dry-run", "--target-in", "second")
    assert "--target-in second" in unsaid.err and unsaid.status == (0 if answer == 1 else 2)
    assert ("target bark\n" in unsaid.out) == (answer == 1)
    assert "target bark\n" in cli(*command, "--dry-run", "--target-in", "first").out
    assert "target cat\n" in second.out and second.err == ""
    run = attnflow.load(cli(*command, "--target-in", "second").out.strip())
    ends = run.to_pandas("token_flows", head=0, level=3)
    assert ends[ends.flow > 0].token.tolist() == ["cat"]
    assert cli(*command[:4], "--target-in", "second").status == 2
