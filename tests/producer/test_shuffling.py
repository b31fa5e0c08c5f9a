import json
import random

import pytest

import attnflow
from attnflow.core.text.records import Record, Turn
from attnflow.core.text.words import split_words
from attnflow.producer.records.shuffling import shuffled
from support.corpora import TREEBANK, sentences, write_corpus


def originals(record):
    return [json.loads(word.tags)["original_index"] for word in record.words]


def test_every_word_survives_whole_and_knows_where_it_stood():
    rng, bits = (
        random.Random(0),
        ["cat", "don't", "[MASK]", "猫坐", "a,b", "!", " ", "  ", "\n", "é"],
    )
    moved = 0
    for _ in range(300):
        text = "x " + "".join(rng.choices(bits, k=12))
        words, found = split_words(text), shuffled(Record(text), 0)
        assert sorted(found.text) == sorted(text)
        assert sorted(originals(found)) == [*range(len(words))]
        assert [found.text[w.start : w.end] for w in found.words] == [
            words[n].form for n in originals(found)
        ]
        assert found.text.count("[MASK]") == text.count("[MASK]")
        moved += found.text != text
    assert moved > 250


def test_a_target_follows_its_words_and_no_word_leaves_its_half_or_message():
    text = "a b New York c\nd e f g"
    turns = (Turn("system", 0, 14), Turn("user", 15, 22))
    orders = set()
    for seed in range(20):
        by_span = shuffled(Record(text, second=15, target=(4, 12)), seed)
        by_index = shuffled(Record(text, turns=turns, target=6), seed)
        assert by_span.text[slice(*by_span.target)] == "New York"
        assert by_index.words[by_index.target].form == "e"
        assert [sorted(each.text[15:].split()) for each in (by_span, by_index)] == [[*"defg"]] * 2
        orders.add(by_span.text)
    assert len(orders) > 15


def test_a_run_stores_the_shuffled_text_and_keeps_a_treebanks_tags(cli, tiny, tmp_path):
    (tmp_path / "a.conllu").write_text(TREEBANK, encoding="utf-8")
    words = attnflow.run("a.conllu", model=tiny, shuffle_words=True, seed=1).to_pandas("words")
    tags = {row.word: json.loads(row.tags) for row in words.itertuples()}
    assert (tags["bark"]["upos"], tags["bark"]["original_index"]) == ("VERB", 3)

    path = write_corpus(tmp_path / "a.txt", sentences(5))
    names = [cli("run", path, "--model", tiny, *more).out for more in ([], ["--shuffle-words"])]
    plain, mixed = (attnflow.load(name.strip()).to_pandas("sentences").text for name in names)
    assert (plain != mixed).any()
    assert [sorted(text.split()) for text in plain] == [sorted(text.split()) for text in mixed]


@pytest.mark.parametrize("shuffled", [False, True])
def test_shuffled_and_real_sentences_are_never_in_one_run(tiny, shuffled):
    options = {"model": tiny, "name": "r", "append": True}
    run = attnflow.run(
        [{"text": None}, {"text": "The cat sat."}], shuffle_words=shuffled, **options
    )
    with pytest.raises(attnflow.RunConflictError, match="--shuffle-words, or choose another"):
        attnflow.run(["Dogs bark!"], shuffle_words=not shuffled, **options)
    attnflow.run(["Birds sing."], shuffle_words=shuffled, **options)
    assert run.status().total == 3
