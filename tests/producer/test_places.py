"""Targets, named spans and evidence: how they are written, and what their numbers count from."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from attnflow import CorpusError, SettingsError
from attnflow.producer.corpus import open_corpus
from attnflow.producer.options import Reading
from support.reading import read, records

TEXT = "Ida Berg lives in Oslo."
PERSON, PLACE = {"start": 0, "end": 8}, {"start": 18, "end": 22}
RESULTS = [
    {"type": "labels", "value": PERSON | {"text": "Ida Berg", "labels": ["PER"]}},
    {"type": "labels", "value": PLACE | {"text": "Oslo", "labels": ["LOC"]}},
    {"type": "choices", "value": {"choices": ["Fine"]}},
    {"type": "relation", "from_id": "a", "to_id": "b"},
]
WRITTEN = {
    "pandas": {"PER": [0.0, 8.0], "LOC": [18.0, 22.0]},
    "Label Studio": [{"result": [], "was_cancelled": True}, {"id": 1, "result": RESULTS}],
    "one annotation": {"id": 1, "result": RESULTS},
    "its results": RESULTS,
    "its JSON-MIN": [each["value"] for each in RESULTS[:2]],
    "spaCy's ents": [PERSON | {"label": "PER"}, PLACE | {"label": "LOC"}],
    "spaCy's groups": {"sc": [PERSON | {"label": "PER"}, PLACE | {"label": "LOC"}]},
    "spaCy's attributes": [
        {"start": 0, "end": 2, "start_char": 0, "end_char": 8, "label_": "PER", "label": 380},
        {"start": 4, "end": 5, "start_char": 18, "end_char": 22, "label_": "LOC", "label": 385},
    ],
    "spaCy's training data": {"entities": [(0, 8, "PER"), (18, 22, "LOC")]},
    "a pipeline": [
        PERSON | {"entity_group": "PER", "score": np.float32(0.9), "word": "ida berg"},
        PLACE | {"entity": "LOC", "score": np.float32(0.9), "index": 5},
    ],
}


def pointed(source, **options):
    """For each record, its error, or the words that its fields point at."""
    evidence = options.pop("evidence_field", None)
    copied = {name: options.pop(name, False) for name in ("chat",)}
    reading = Reading.take_from(options)
    reading.evidence_field, reading.chat = evidence, copied["chat"]
    with open_corpus(source, reading) as corpus:
        return [record.error or _pointed(record) for record in corpus.records()]


def _pointed(record):
    found = {span.name: record.text[span.start : span.end] for span in record.ranges or ()}
    places = {"target": record.target, "evidence": json.loads(record.evidence or "null")}
    return found | {name: record.text[slice(*at)] for name, at in places.items() if at}


@pytest.mark.parametrize("tool", WRITTEN)
def test_spans_are_read_as_their_tools_write_them(tool):
    frame = pd.DataFrame([{"text": TEXT, "parts": WRITTEN[tool]}])
    frame.to_csv("a.csv", index=False), frame.to_json("a.json", orient="records")
    for corpus in (frame, "a.csv", "a.json"):
        assert pointed(corpus, spans_field="parts") == [{"PER": "Ida Berg", "LOC": "Oslo"}]


def test_spacys_training_examples_and_an_extracted_answer_are_spans():
    assert pointed([(TEXT, {"entities": [(0, 3, "PER")]})], spans_field="entities") == [
        {"PER": "Ida"}
    ]
    for answer in (
        PLACE | {"answer": "Oslo", "score": 0.9},
        [{"text": "Oslo", "answer_start": 18}],
    ):
        assert pointed([{"text": TEXT, "a": answer}], spans_field="a") == [
            {"marked answer": "Oslo"}
        ]


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ([{"result": RESULTS}, {"result": []}], "has 2 annotations; name one"),
        (
            [PLACE | {"text": "slo.", "labels": ["LOC"]}],
            "quotes 'slo.', but its offsets give 'Oslo'",
        ),
        ({"a": [0.5, 3.0]}, "is not a word's index"),
        ({"a": [0.0, None]}, "is not a word's index"),
        ({"start": 0, "end": 3}, "is not named spans"),
    ],
)
def test_spans_that_may_mean_other_words_fail(given, fault):
    assert fault in pointed([{"text": TEXT, "parts": given}], spans_field="parts")[0]


@pytest.mark.parametrize(
    "cell", ["[4.0, 8.0]", "[4. 8.]", "[4 8]", "(4, 8)", "{'start': 4.0, 'end': 8.0}"]
)
def test_offsets_that_became_floats_are_still_offsets(cell):
    Path("a.csv").write_text(f'text,at\n{TEXT},"{cell}"\n')
    assert pointed("a.csv", target_field="at", evidence_field="at") == [
        {"target": "Berg", "evidence": "Berg"}
    ]


def test_offsets_count_the_space_in_front_of_a_cell_with_or_without_quotes():
    Path("a.csv").write_text('text,at\n  The cat,"[6, 9]"\n"  The cat","[6, 9]"\n  The cat,6:9\n')
    expected = [{"target": "cat", "evidence": "cat"}] * 3
    assert pointed("a.csv", target_field="at", evidence_field="at") == expected
    for prompt, more in (("{text}!", {}), ("Say {text}", {"offsets_in": "text"})):
        found = pointed("a.csv", target_field="at", evidence_field="at", prompt=prompt, **more)
        assert found == expected


def test_in_a_column_of_words_a_number_is_a_word():
    found = read("a.csv", "text,at\nI saw two cats,two\nI own 1 cat,1\n", target_field="at")
    assert [record.text[slice(*record.target)] for record in found] == ["two", "1"]
    assert read("a.csv", "text,at\nI own 1 cat,1\n", target_field="at")[0].target == 1


ROW = {"q": "Who is in Oslo?", "c": TEXT, "at": [4, 8], "parts": {"x": [4, 8]}}
PROMPT = "Q: {q}\nC:{c}"


@pytest.mark.parametrize(
    ("field", "name"), [("target", "target"), ("spans", "x"), ("evidence", "evidence")]
)
def test_offsets_are_refused_until_it_is_known_what_they_count_from(field, name):
    options = {f"{field}_field": "parts" if field == "spans" else "at"}
    chat = [{"role": "system", "content": "Hi."}, {"role": "user", "content": TEXT}]
    rows, pair = [ROW | {"messages": chat}], {"text_field": "q", "pair_field": "c"}
    for layout, fix, words in [
        ({"prompt": PROMPT}, {"offsets_in": "C"}, "Berg"),
        ({"prompt": PROMPT}, {"offsets_in": "whole"}, "ho i"),
        (pair, {"target_in": "second"}, "Berg"),
        (pair, {"target_in": "first"}, "is i"),
        ({"chat": True}, {"offsets_in": "whole"}, "Ida "),
    ]:
        with pytest.raises(CorpusError, match="--" + next(iter(fix)).replace("_", "-")):
            pointed(rows, **options, **layout)
        assert pointed(rows, **options, **layout, **fix) == [{name: words}]


def test_words_need_no_origin_and_a_named_field_bounds_words_and_numbers():
    options = {"prompt": PROMPT, "target_field": "at"}
    assert pointed([ROW | {"at": "Berg"}], **options) == [{"target": "Berg"}]
    rows = [ROW | {"at": at} for at in (0, [0, 16], 5)]
    first, *others = pointed(rows, offsets_in="q", **options)
    assert first == {"target": "Who"} and "within its text" in others[0] and "past" in others[1]
    assert records([ROW | {"at": "Oslo"}], offsets_in="c", **options)[0].target == (39, 43)
    with pytest.raises(SettingsError, match="a field of the --prompt; not 'd'"):
        records([ROW], offsets_in="d", **options)
