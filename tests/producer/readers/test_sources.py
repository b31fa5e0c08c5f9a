import bz2
import datetime
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from attnflow import CorpusError, SettingsError
from attnflow.figures.terminal import progress
from attnflow.producer.readers import decoding
from support.reading import read, records, texts

ROWS = [{"id": "007", "text": "Hello", "label": 1}, {"id": "8", "text": "Crème", "label": 0}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def as_rows(found):
    return [
        {"id": record.external_id, "text": record.text, **json.loads(record.meta)}
        for record in found
    ]


def saved(method):
    getattr(pd.DataFrame(ROWS), method)(buffer := io.BytesIO(), index=False)
    return buffer.getvalue()


def zstandard(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


FILES = {
    "a.jsonl": LINES.encode(),
    "lines.json": LINES.encode(),
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "by": {"a": []}}, indent=1).encode(),
    "joined.json": "".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.parquet": saved("to_parquet"),
    "a.xlsx": saved("to_excel"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("", bytes),
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", zstandard),
    ],
)
def test_every_format_reads_the_same_plain_or_compressed(name, suffix, pack):
    assert as_rows(read(name + suffix, pack(FILES[name]))) == ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.xlsx"])
def test_standard_input_is_known_by_its_content(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(FILES[name]))))
    found = records("-")
    assert (as_rows(found), found[0].source) == (ROWS, "<stdin>")


def test_a_json_list_longer_than_the_window_is_streamed_with_its_lines():
    rows = [f"sentence {n} " + "x" * 200 for n in range(12_000)]
    found = read("a.json", json.dumps(rows, indent=0))
    assert (texts(found), found[-1].line) == (rows, 12_001)


def test_broken_records_fail_alone_with_their_place():
    lines = [
        '{"label": 1}',
        '{"text": "Fine"}',
        "{oops",
        r'{"text": "a\u0000b"}',
        r'{"text": "\ud800"}',
    ]
    lines += [
        '{"text": 5}',
        r'{"text": "ok", "note": "\u0000"}',
        "[" * 5000,
        '{"text": "Fine", "x": NaN}',
    ]
    found = read("a.jsonl", "\n".join(lines))
    assert texts(found) == [None, "Fine", *[None] * 6, "Fine"]
    assert [(record.source, record.line, record.meta) for record in found[1:]] == [
        ("a.jsonl", n, None) for n in range(2, 10)
    ]
    assert "".join(record.text for record in found).encode().count(0) == 0


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", '[{"text": "a"},\n{"text": oops}]', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}', "not valid JSON"),
        ("a.json", '{"train": ["a"], "test": ["b"]}', "several lists"),
        ("a.json", '{"text": {"0": "a"}}', "orient='records'"),
        ("a.jsonl", "just\nwords\n", "--format"),
        ("a.parquet", "just words", "as Parquet"),
        ("a.xlsx", "just words", "as an xlsx"),
        ("a.txt.gz", gzip.compress(b"cut short\n" * 999)[:-9], "the file is whole"),
        ("a.txt.zst", zstandard(b"cut short\n" * 999)[:-3], "the file is whole"),
        ("a.dat", b"\x89PNG\r\n\x1a\n" + np.random.default_rng(0).bytes(4000), "not a text file"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_is_refused(name, data, message):
    with pytest.raises(CorpusError, match=message):
        read(name, data)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.txt.gz", b""),
        ("a.csv.gz", b'id,text\n1,"'),
        ("a.json.gz", b'["'),
        ("a.conllu.gz", b"# "),
    ],
)
def test_a_compressed_endless_line_is_refused_in_bounded_memory(name, start):
    Path(name).write_bytes(gzip.compress(start) + gzip.compress(b"a" * 2**22) * 500)
    tracemalloc.start()
    try:
        with pytest.raises(CorpusError, match="longer than the limit"):
            records(name)
        assert tracemalloc.get_traced_memory()[1] < 16 * decoding.RECORD_LIMIT
    finally:
        tracemalloc.stop()


def test_a_folder_gives_its_corpus_files_in_order_and_repeats_keep_their_rows():
    Path("all/sub/.git").mkdir(parents=True)
    files = {"b.txt": "Hi\nHi\n", "a.csv": "Sentence,n\nOne,1\n", "sub/c.jsonl": '"Last"\n'}
    for name, data in (
        files | dict.fromkeys(["README.txt", "x.png", "sub/.git/d.txt"], "No")
    ).items():
        Path("all", name).write_text(data)
    found = records("all")
    assert [(record.record, record.source, record.text) for record in found] == [
        (0, "all/a.csv", "One"),
        (1, "all/b.txt", "Hi"),
        (2, "all/b.txt", "Hi"),
        (3, "all/sub/c.jsonl", "Last"),
    ]
    assert texts(records(["all/b.txt", Path("all/a.csv")])) == ["Hi", "Hi", "One"]


def test_python_objects():
    class Dataset:  # All that attnflow uses of a Hugging Face dataset.
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(ROWS)

    for corpus in (
        ROWS,
        iter(ROWS),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).set_index("id"),
        Dataset(),
    ):
        assert as_rows(records(corpus)) == ROWS
    for corpus in (
        ("a", "b"),
        pd.Series(["a", "b"]),
        np.array(["a", "b"]),
        io.StringIO("a\n\nb\n"),
        ["a\n", "b\n"],
    ):
        assert texts(records(corpus)) == ["a", "b"]
    assert texts(records(["See notes.txt", None, 3, float("nan")])) == [
        "See notes.txt",
        None,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ({"train": []}, "pass one split"),
        ([], "empty"),
        (7, "not int"),
        ("The cat sat.", "in a list"),
        (["gone.txt"], "No such file"),
    ],
)
def test_what_is_no_corpus_is_refused(corpus, message):
    with pytest.raises(CorpusError, match=message):
        records(corpus)


def test_meta_keeps_json_types_and_drops_what_json_lacks():
    fields = {
        "n": np.int64(3),
        "ok": True,
        "when": datetime.date(2020, 1, 2),
        "list": np.array([0.5, np.inf]),
    }
    (record,) = records(
        [{"text": "a", "id": 7.0, "gap": pd.NA, "blob": b"x", "thing": object(), **fields}]
    )
    assert (record.external_id, json.loads(record.meta)) == (
        "7",
        {"n": 3, "ok": True, "when": "2020-01-02", "list": [0.5, None]},
    )


def test_several_text_fields_share_a_record_and_stay_together_in_a_pilot():
    pairs = [{"good": f"g{n}", "bad": f"b{n}", "key": n} for n in range(50)]
    options = {"text_field": ["good", "bad"], "id_field": "key"}
    found = records(pairs, limit=2, **options)
    assert [(r.record, r.field, r.text, r.external_id) for r in found] == [
        (0, "good", "g0", "0"),
        (0, "bad", "b0", "0"),
        (1, "good", "g1", "1"),
        (1, "bad", "b1", "1"),
    ]
    sample = records(iter(pairs), sample=5, seed=1, **options)
    assert (
        sample == records(pairs, sample=5, seed=1, **options) != records(pairs, sample=5, **options)
    )
    assert texts(sample) == [
        f"{kind}{n}" for n in sorted({r.record for r in sample}) for kind in "gb"
    ]
    assert len(sample) == 10


def test_a_sample_is_uniform_and_a_limit_ends_an_endless_stream():
    drawn = Counter(
        r.text for seed in range(600) for r in records(list("abcdef"), sample=2, seed=seed)
    )
    assert all(160 < drawn[letter] < 240 for letter in "abcdef")
    assert len(records(iter(lambda: "again", None), limit=3)) == 3


@pytest.mark.parametrize(
    "options",
    [{"limit": 0}, {"seed": 1}, {"format": "docx"}, {"delimiter": "ab"}, {"encoding": "zip"}],
)
def test_bad_reading_options_are_refused(options):
    with pytest.raises(SettingsError, match=f"--{next(iter(options))}"):
        records(["a"], **options)


def test_a_partitioned_parquet_folder_keeps_its_partitions():
    rows = [
        {"words": "Oi", "lang": "pt BR", "year": 2020},
        {"words": "Hi", "lang": "en", "year": 7},
    ]
    pd.DataFrame(rows).to_parquet("all", partition_cols=["lang", "year"])
    found = records("all")
    assert [{"words": r.text, **json.loads(r.meta)} for r in found] == rows[::-1]
    assert [r.external_id for r in records("all", id_field="lang")] == ["en", "pt BR"]


def test_nanoseconds_read_the_same_without_pandas():
    moment = pyarrow.timestamp("ns", "UTC")
    nested = pyarrow.list_(pyarrow.struct([("at", pyarrow.timestamp("ns"))]))
    columns = {
        "text": ["a", "b"],
        "when": pyarrow.array([1_600_000_000_000_000_001, 0], moment),
        "nested": pyarrow.array([[{"at": -1}], None], nested),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    script = """if True:
        import sys
        class NoPandas:
            def find_spec(name, *rest):
                if name == "pandas":
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, NoPandas)
        from attnflow.producer.corpus import open_corpus
        with open_corpus("a.parquet") as corpus:
            print(*(record.meta for record in corpus.records()), sep="\\n")
    """
    metas = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert metas == [record.meta for record in records("a.parquet")]
    assert json.loads(metas[0]) == {
        "when": "2020-09-13T12:26:40.000000001+00:00",
        "nested": [{"at": "1969-12-31T23:59:59.999999999"}],
    }


def test_text_in_a_binary_column_is_text():
    table = pyarrow.table({"text": ["Crème".encode(), b"Cr\xe8me"], "reply": [b"Oui", b"Non"]})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert texts(found := records("a.parquet", pair_field="reply")) == ["Crème\nOui", None]
    assert "--encoding" in found[1].error
    assert texts(records("a.parquet", encoding="cp1252"))[1] == "Crème"


def test_a_binary_id_is_kept_and_other_binary_fields_are_named(caplog):
    columns = {"text": [b"a", b"b"], "id": [b"s1", b"\xff\x00"], "label": [b"x", b"y"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert [(r.external_id, r.meta) for r in records("a.parquet")] == [("s1", None), ("ff00", None)]
    assert caplog.text.count("leaving out the binary field 'label'") == 1


def test_a_date_that_python_cannot_hold_is_left_out():
    when = pyarrow.array([2**62, 0], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"], "when": when}), "a.parquet")
    assert [r.meta for r in records("a.parquet")] == [None, '{"when":"1970-01-01T00:00:00"}']


def test_sparks_folders_give_their_partitions_and_not_their_unfinished_files(caplog):
    parts = {
        "lang=en/a.jsonl": '{"text": "one"}',
        "lang=fr/a.csv": "text\ndeux",
        "lang=it/bare.jsonl": '"tre"',
        "_temporary/0/a.jsonl": '{"text": "unfinished"}',
    }
    for name, content in parts.items():
        Path("all", name).parent.mkdir(parents=True)
        Path("all", name).write_text(content)
    found = [(r.text, r.meta) for r in records("all")]
    assert found == [("one", '{"lang":"en"}'), ("deux", '{"lang":"fr"}'), ("tre", None)]
    assert "skipping _temporary/0/a.jsonl" in caplog.text


def test_too_wide_a_zstandard_window_is_not_called_damage():
    window_of_2_gib, one_letter = b"\x28\xb5\x2f\xfd\x00\xa8", b"\x09\x00\x00a"
    Path("a.txt.zst").write_bytes(window_of_2_gib + one_letter)
    with pytest.raises(CorpusError, match="zstd -d --long=31"):
        records("a.txt.zst")


def test_fields_that_are_nested_too_deeply_are_flagged(caplog):
    (record,) = read("a.jsonl", f'{{"text": "a", "tree": {"[" * 60}1{"]" * 60}}}')
    assert "<nested too deeply>" in record.meta and "a.jsonl nests fields" in caplog.text


def test_a_file_that_gives_no_sentence_for_long_shows_how_far_it_is_read(cli, monkeypatch, tiny):
    Path("a.txt.gz").write_bytes(gzip.compress(b"\n" * (1 << 20)))
    clock = iter(range(0, 10**6, 4))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert "Reading a.txt.gz: 1 MiB so far" in cli("run", "a.txt.gz", "--model", tiny).err


@pytest.mark.parametrize(
    ("note", "sound"), [("a\0", False), ("\\\0", False), ("\ud800", False), ("\\u0000", True)]
)
def test_a_nul_in_another_field_is_told_from_text_that_spells_one(note, sound):
    (record,) = records([{"text": "Hi", "notes": [{"first": note}]}])
    assert (record.error is None) == sound
