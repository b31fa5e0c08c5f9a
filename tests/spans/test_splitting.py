"""Which parts a text is divided into, and which tokens belong to them."""

import json
from pathlib import Path

import pytest

import attnflow
from attnflow.core.text import spans
from attnflow.core.text.records import Record
from attnflow.core.text.spans import split_text

CHAT = [{"role": "system", "content": "Hi. Dogs bark!"}, {"role": "user", "content": "The cat"}]


def listed(run, *columns):
    return run.to_pandas("spans")[[*columns]].astype(object).fillna("").to_numpy().tolist()


@pytest.mark.parametrize(
    "marked",
    [
        "Mr. Li saw Prof. J. Roe of the U.S. Army at 5 p.m. on Jan. 3.| He paid $4.50, e.g. here.",
        "今天天气很好。|你去哪儿？|他说：“我不知道。”|好的！",
        "A title|\nThis line is\nwrapped.|\n\n1. First item|\n2. Second item",
        "She said “Go.| Now.”| 😀 Then left?!| Yes…",
        'Given the note "Ida is a baker.| She lives in Bergen."| where does Ida live?',
        '"Go!" she said.| "Who?", he asked (it was approx. noon).| He didn\'t.| Nobody did.',
        'A 5" nail fell.| It rang.| A 7" nail did not.| (One aside.)| [A stray bracket.| The end.',
        pytest.param('"' + "| ".join(["It rains."] * 200) + '"', id="a long quotation"),
        "**One.**| **Two.**| _Three!_| Call `a. B` or torch.Tensor.[1]| See [it](http://a.B/c?D).",
        "# A heading|\nsome text.\n\n---|\n\n- an item|\n- another|\n\n> Quoted and\n> wrapped.",
        "The treaty was signed in Lisbon by\nPresident Roe and the envoy, Anna"
        "\nLind, at noon on the third of May"
        "\n1999.| It held until the war with\nSpain.|\nA short line|\nEnds here.",
        "The first headline of this morning|\nThe second headline of this morning|\nA third one",
        "It has rained.| The road is wet and so is everything|\nQuestion: Why?",
        "今天的天气非常好，我们一起去公园\n里散步。|2007年他搬到了北京，从此\n再也没有回来。",
        '**一。**|**二。**|他说"三。|四。"|五。',
        "  no end  ",
        "We met\u00a0J.\u2028R. Roe.|\u00a0He left.",
    ],
)
def test_sentences_end_where_a_reader_would_end_them(marked):
    text = marked.replace("|", "")
    found = [text[span.start : span.end] for span in split_text(Record(text), "sentences")]
    assert found == [part.strip() for part in marked.split("|")]


def test_spans_are_the_same_for_every_model_and_hold_every_token(tiny, writer, translator):
    text = "The cat sat. Dogs bark!\r\n\r\nBirds sing 猫. Hi"
    for kind, texts in {
        "sentences": ["The cat sat.", "Dogs bark!", "Birds sing 猫.", "Hi"],
        "paragraphs": ["The cat sat. Dogs bark!", "Birds sing 猫. Hi"],
    }.items():
        for model in (tiny, writer, translator):
            run = attnflow.run([text], model=model, spans=kind, heads=0)
            own = [[n, kind[:-1], each] for n, each in enumerate(texts)]
            assert listed(run, "span", "name", "text") == [*own, [len(own), "template", ""]]
            tokens = run.to_pandas("tokens")
            assert tokens.span.eq(len(own)).equals(tokens.is_special.astype(bool))
            words = tokens[~tokens.is_special.astype(bool)].groupby("span").token.sum()
            assert "bark" in words[(kind == "sentences" and 1) or 0]


def test_messages_are_spans_and_sentences_know_their_role(chatter):
    options = {"model": chatter, "chat": True, "answer": "Hi", "heads": 0}
    run = attnflow.run([{"messages": CHAT}], spans="messages", **options)
    others = [["template", ""], ["answer", ""]]
    assert listed(run, "name", "text") == [
        ["system", "Hi. Dogs bark!"],
        ["user", "The cat"],
        *others,
    ]
    run = attnflow.run([{"messages": CHAT}], spans="sentences", **options)
    assert listed(run, "role") == [["system"], ["system"], ["user"], [""], [""]]


def test_a_prompts_fields_and_a_lists_items_are_spans(writer):
    rows = [{"docs": ["the cat sat", "", "dogs bark. Hi"], "q": "The mat"}]
    options = {"model": writer, "prompt": "Read {docs}\nQ: {q}", "heads": 0}
    run = attnflow.run(rows, spans="fields", **options)
    assert listed(run, "name", "item", "text") == [
        ["docs", 0, "the cat sat"],
        ["docs", 2, "dogs bark. Hi"],
        ["q", 0, "The mat"],
        ["template", "", ""],
    ]
    tokens = run.to_pandas("tokens")
    assert "".join(tokens.token[tokens.span == 3]).replace(" ", "") == "<|endoftext|>Read\n\n\nQ:"
    run = attnflow.run(rows, spans="sentences", **options)
    assert listed(run, "field", "item")[:4] == [["docs", 0], ["docs", 2], ["docs", 2], ["q", 0]]


@pytest.mark.parametrize(
    "given",
    [
        {"place": "mat", "subject": [4, 7], "none": None},
        {"subject": 1, "place": "19:22"},
        {"subject": [[4, 7]], "place": {"start": 19, "end": 22}},
        [{"name": "subject", "start": 4, "end": 7}, {"label": "place", "start": 19, "end": 22}],
        [[19, 22, "place"], [4, 7, "subject"]],
        {"subject": [4.0, 7.0], "place": ["19", "22"]},
    ],
)
def test_named_ranges_may_be_written_in_several_ways(tiny, given):
    cell = json.dumps(given).replace('"', '""')
    Path("a.csv").write_text(f'Text;Parts\nThe cat sat on the mat.;"{cell}"\n')
    for corpus in ([{"text": "The cat sat on the mat.", "parts": given}], "a.csv"):
        run = attnflow.run(corpus, model=tiny, spans_field="parts", heads=0)
        expected = [["subject", "cat"], ["place", "mat"], ["other", ""], ["template", ""]]
        assert listed(run, "name", "text") == expected
        assert run.to_pandas("tokens").span.tolist() == [3, 2, 0, 2, 2, 2, 1, 2, 3]


def test_a_bad_range_fails_its_own_sentence_with_the_cause(tiny):
    faults = {
        "which overlap": {"a": [0, 7], "b": "cat"},
        "2 times": {"a": "at"},
        "within its text": {"a": [0, 99]},
        "past its last word": {"a": 40},
        "is missing": None,
        "is not named spans": "cat",
    }
    rows = [{"text": "The cat at at", "parts": each} for each in [{}, *faults.values()]]
    errors = attnflow.run(rows, model=tiny, spans_field="parts").to_pandas("sentences").error
    assert errors.isna().tolist() == [True] + [False] * len(faults)
    assert all(fault in error for fault, error in zip(faults, errors[1:], strict=True))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"spans": "messages"}, "add --chat"),
        ({"spans": "fields"}, "fields of a --prompt"),
        ({"spans": "sentences", "spans_field": "a"}, "not both"),
        ({"spans_field": "a", "shuffle_words": True}, "out of their fields"),
        ({"nodes": "spans", "preset": "signed"}, "attention or relevance"),
        ({"nodes": "spans", "scores": "rollout-corrected"}, "--nodes tokens"),
        ({"preset": "cite", "generate": 2}, "no network of spans"),
    ],
)
def test_what_has_no_meaning_is_refused_before_any_work(translator, options, reason):
    with pytest.raises(attnflow.SettingsError, match=reason):
        attnflow.run([{"text": "Hi", "a": {}}], model=translator, **options)
    assert not Path("attnflow.db").exists()


def test_a_number_that_stands_in_the_text_is_no_position(tiny):
    text = "Tom has 3 red apples at 10:30 and sells them all on the mat"
    found = attnflow.analyze(text, tiny, spans={"n": "3", "time": "10:30", "word": 4})
    assert [text[span.start : span.end] for span in found.spans[:3]] == ["3", "apples", "10:30"]


def test_no_sentence_joins_two_fields_lines_and_a_repeated_list_keeps_its_items(writer):
    rows = [{"a": ["the cat", "the mat"], "q": "dogs bark"}]
    run = attnflow.run(rows, model=writer, prompt="{a}\n{q}\n{a}", spans="sentences", heads=0)
    assert listed(run, "field", "item")[:5] == [["a", 0], ["a", 1], ["q", 0], ["a", 0], ["a", 1]]


def test_a_line_break_in_a_prompts_own_words_ends_a_sentence(writer):
    rows = [{"q": "the cat sat. Dogs bark at it"}]
    run = attnflow.run(rows, model=writer, prompt="Read\n{q}\nso", spans="sentences", heads=0)
    assert listed(run, "text")[:4] == [["Read"], ["the cat sat."], ["Dogs bark at it"], ["so"]]


def test_a_stored_answer_keeps_the_sentences_that_its_scores_are_for(writer, monkeypatch):
    found = attnflow.analyze("Hi", writer, answer="Dogs bark! The cat sat.", preset="cite")
    monkeypatch.setattr(spans, "sentence_starts", lambda text: [0])
    assert [each.text for each in found.citations()] == ["Dogs bark!", "The cat sat."]
