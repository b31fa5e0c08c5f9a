"""What the `datasets` library writes: Arrow files, saved folders, and the names of classes."""

import gzip
import io
import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import attnflow
from attnflow import CorpusError, SettingsError
from support.reading import read, records, texts
from support.results import select

ROWS = [{"text": "Dogs bark!", "label": 1}, {"text": "Hi", "label": 0}]


def classes(*names):
    return {"names": names, "_type": "ClassLabel"}


def table(rows=ROWS, **features):
    features = {"text": {"dtype": "string", "_type": "Value"}} | features
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pyarrow.Table.from_pylist(rows, metadata=metadata)


def as_arrow(data, writer=pyarrow.ipc.new_stream):
    with writer(sink := io.BytesIO(), data.schema) as file:
        file.write_table(data, max_chunksize=300)
    return sink.getvalue()


def save_to_disk(folder, *shards):
    Path(folder).mkdir(parents=True)
    names = [f"data-{n:05}-of-{len(shards):05}.arrow" for n in range(len(shards))]
    for name, shard in zip(names, shards, strict=True):
        Path(folder, name).write_bytes(as_arrow(shard))
    Path(folder, "indices.arrow").write_bytes(as_arrow(table([{"text": "Not listed"}])))
    state = {"_data_files": [{"filename": name} for name in names], "_split": None}
    Path(folder, "state.json").write_text(json.dumps(state))
    Path(folder, "dataset_info.json").write_text("{}")
    return folder


def parquet(data, name="a.parquet"):
    pyarrow.parquet.write_table(data, name)
    return name


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_both_forms_of_arrow_are_read_under_any_name(monkeypatch, writer):
    rows = [{"text": f"Row {n}"} for n in range(700)]
    data = as_arrow(table(rows), writer)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for found in (read("a.arrow", data), read("a.gz", gzip.compress(data)), records("-")):
        assert [(r.line, r.text) for r in found] == [(n + 1, f"Row {n}") for n in range(700)]
    for broken in (data[:-100], b"just words"):
        with pytest.raises(CorpusError, match=r"Cannot read a\.arrow"):
            read("a.arrow", broken)


def test_a_saved_dataset_gives_the_files_that_it_lists():
    save_to_disk("all/reviews", table(ROWS[:1]), table(ROWS[1:]))
    assert texts(records("all/reviews")) == texts(records("all")) == ["Dogs bark!", "Hi"]
    Path("all/reviews/state.json").write_text("{")
    with pytest.raises(CorpusError, match="Save it again"):
        records("all/reviews")


def test_a_dataset_dict_gives_its_splits_in_their_order(caplog):
    save_to_disk("all/train", table(ROWS[:1])), save_to_disk("all/test", table(ROWS[1:]))
    save_to_disk("all/empty")
    Path("all/dataset_dict.json").write_text('{"splits": ["train", "empty", "test"]}')
    found = [(r.text, json.loads(r.meta)["split"]) for r in records("all")]
    assert found == [("Dogs bark!", "train"), ("Hi", "test")]
    assert "reading them all" in caplog.text
    assert texts(records("all/test")) == texts(records("all", split="test")) == ["Hi"]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001-5f2a.parquet"),
        ("train-0.parquet", "test-0.parquet"),
        ("reviews_train.parquet", "Test.parquet"),
        ("train/data-00000-of-00001.parquet", "test/0000.parquet"),
        ("split=train/a.parquet", "split=test/a.parquet"),
    ],
)
def test_a_hub_folders_files_know_their_split(train, test):
    for name, row in zip((train, test), ROWS, strict=True):
        Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
        parquet(table([row]), f"hub/{name}")
    found = {r.text: json.loads(r.meta)["split"] for r in records("hub")}
    assert found == {"Dogs bark!": "train", "Hi": "test"}
    (only,) = records("hub", split="test")
    assert (only.text, only.record, json.loads(only.meta)["split"]) == ("Hi", 0, "test")
    with pytest.raises(
        CorpusError, match=r"no split 'dev'; its splits are (test, train|train, te)"
    ):
        records("hub", split="dev")


def test_a_split_has_the_hubs_whole_name_and_other_folders_have_none():
    Path("hub").mkdir(), Path("plain").mkdir()
    parquet(table(), "hub/validation_matched-00000-of-00001.parquet")
    assert json.loads(records("hub")[0].meta)["split"] == "validation_matched"
    Path("plain/my-test.txt").write_text("Hi"), Path("plain/latest.txt").write_text("Yo")
    assert [record.meta for record in records("plain")] == [None, None]
    assert texts(records({"train": ["Hi"], "test": ["Yo"]}, split="test")) == ["Yo"]
    for corpus in ("plain/my-test.txt", ["Hi there"]):
        with pytest.raises(CorpusError, match="has no split 'test'"):
            records(corpus, split="test")


def test_a_file_that_is_named_twice_is_read_once():
    Path("all").mkdir()
    Path("all/a.txt").write_text("Hi")
    assert texts(records(["all/a.txt", "all"])) == ["Hi"]


def test_a_folder_of_arrow_files_and_others_needs_a_format():
    Path("all").mkdir()
    Path("all/a.csv").write_text("text\nFrom the table\n")
    Path("all/a.arrow").write_bytes(as_arrow(table()))
    with pytest.raises(CorpusError, match=r"both a\.arrow and a\.csv"):
        records("all")
    assert texts(records("all", format="csv")) == ["From the table"]
    assert texts(records("all", format="arrow")) == ["Dogs bark!", "Hi"]


class Dataset(list):
    """All that attnflow uses of a dataset in memory."""

    class Features(dict):
        def to_dict(self):
            return dict(self)

    features = Features(label=classes("neg", "pos"))


@pytest.mark.parametrize("kind", ["parquet", "folder", "memory"])
def test_a_class_keeps_its_number_and_gains_its_name(kind):
    rows = [*ROWS, {"text": "Hidden", "label": -1}]
    data = table(rows, label=classes("neg", "pos"))
    corpus = {"parquet": parquet(data), "folder": save_to_disk("a", data), "memory": Dataset(rows)}
    found = records(corpus[kind])
    assert [json.loads(record.meta) for record in found] == [
        {"label": 1, "label_name": "pos"},
        {"label": 0, "label_name": "neg"},
        {"label": -1},
    ]
    for options in ({}, {"label_field": "label"}, {"id_field": "label"}):
        named, unnamed = records(corpus[kind], **options), records(rows, **options)
        assert [r.fingerprint for r in named] == [r.fingerprint for r in unnamed]
    assert [r.label for r in records(corpus[kind], label_field="label_name")] == [
        "pos",
        "neg",
        None,
    ]


def test_classes_are_named_inside_lists_and_objects():
    tags = {"feature": classes("O", "B"), "_type": "List"}
    row = {"text": "a", "tags": [1, 0], "spans": [{"kind": 1, "at": 0}]}
    corpus = parquet(table([row], tags=tags, spans=[{"kind": classes("x", "y")}]))
    (record,) = records(corpus, label_field="spans_name[0].kind")
    meta = json.loads(record.meta)
    assert (meta["tags_name"], meta["spans_name"], record.label) == (
        ["B", "O"],
        [{"kind": "y"}],
        "y",
    )


def test_the_added_field_takes_the_place_of_none_of_the_corpuss_own():
    corpus = parquet(table([{"text": "a", "label": 0, "Label_Name": "mine"}], label=classes("neg")))
    assert records(corpus)[0].meta == '{"label":0,"Label_Name":"mine"}'
    corpus = parquet(table([{"review": "a", "label": 0}], label=classes("neg")))
    for field in ("label", "label_name"):
        assert texts(records(corpus, label_field=field)) == ["a"]


def test_a_run_that_was_begun_without_the_names_is_resumed(tiny):
    begun = attnflow.run(parquet(table()), model=tiny, heads=0)
    named = parquet(table(label=classes("neg", "pos")))
    assert attnflow.run(named, model=tiny, heads=0).name == begun.name
    attnflow.run(named, "new.db", model=tiny, heads=0)
    query = "SELECT meta ->> 'label', meta ->> 'label_name' FROM sentences ORDER BY sentence"
    assert select("new.db", query) == [(1, "pos"), (0, "neg")]


def explained(model, names, field, **options):
    corpus = parquet(table(label=classes(*names)))
    run = attnflow.run(corpus, model=model, preset="explain", label_field=field, **options)
    return run.to_pandas("sentences").explained.tolist()


def test_numbers_that_mean_other_classes_to_the_model_are_refused(reviewer):
    reversed_names = ("Good", "so-so", "Bad")
    with pytest.raises(SettingsError, match="give --label-field label_name"):
        explained(reviewer, reversed_names, "label")
    with pytest.raises(SettingsError, match="give --versus-field label_name"):
        attnflow.evaluate("a.parquet", reviewer, versus_field="label")
    assert explained(reviewer, reversed_names, "label_name") == ["so-so", "good"]


def test_numbers_whose_names_the_model_lacks_are_refused_until_they_are_vouched_for(
    reviewer, writer
):
    assert explained(reviewer, ("bad", "so-so", "good"), "label") == ["so-so", "bad"]
    names = ("neg", "neu", "pos")
    with pytest.raises(SettingsError, match=r"0 = neg, 1 = neu.*0 = bad.*--literal-labels"):
        explained(reviewer, names, "label")
    assert explained(reviewer, names, "label", literal_labels=True) == ["so-so", "bad"]
    with pytest.raises(SettingsError, match="would mean another class"):
        explained(reviewer, ("good", "neu", "pos"), "label", literal_labels=True)
    with pytest.raises(SettingsError, match="--label-field label_name"):
        explained(writer, names, "label", label_ids=True)


def test_names_that_would_pass_for_other_numbers_are_refused(reviewer):
    with pytest.raises(SettingsError, match="The name 1 would be taken for a number"):
        explained(reviewer, ("1", "2", "3"), "label_name")
