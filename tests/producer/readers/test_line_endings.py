"""A lone carriage return ends a line only in a file that ends its lines so."""

import pytest

from attnflow import CorpusError
from attnflow.producer.readers import decoding
from support.corpora import treebank
from support.reading import read, texts


@pytest.mark.parametrize("chunk", [4, 1 << 18])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("broken", [0, 1])
def test_a_lone_cr_does_not_shift_the_lines_after_it(monkeypatch, caplog, chunk, ending, broken):
    monkeypatch.setattr(decoding, "_CHUNK", chunk)
    lines = ["one", "two", "three"]
    lines[broken] += "\rand a half"
    found = read("a.txt", ending.join(lines) + ending)
    assert [(record.line, record.text) for record in found] == list(enumerate(lines, 1))
    assert f"a.txt, line {broken + 1}: a carriage return" in caplog.text


@pytest.mark.parametrize("last", ["", "\r", "\n"])
def test_an_old_mac_file_still_has_its_lines(last):
    assert texts(read("a.txt", f"one\rtwo\rthree{last}")) == ["one", "two", "three"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "id,text\n1,one\rhalf\n2,two\n"),
        ("a.csv", 'id,text\n"1",one\rhalf\n2,two\n'),
        ("a.csv", 'id,text\r\n1,"one\rhalf"\r\n2,two\r\n'),
        ("a.csv", "text\none\rhalf\ntwo\n"),
        ("a.tsv", 'text\tid\n"one\rhalf"\t1\ntwo\t2\n'),
        ("a.tsv", 'text\tid\r\r\n"one\rhalf"\t1\r\r\ntwo\t2\r\r\n'),
        ("a.tsv", "text\tid\none\rhalf\t1\ntwo\t2\n"),
    ],
)
def test_a_lone_cr_stays_in_its_cell(name, data):
    assert [(r.line, r.text, r.error) for r in read(name, data)] == [
        (2, "one\rhalf", None),
        (3, "two", None),
    ]


def test_a_quoted_cell_stays_whole_though_its_halves_look_like_rows():
    assert texts(read("a.csv", 'id,text\n1,"a\rb, c"\n2,two\n')) == ["a\rb, c", "two"]


def test_an_old_mac_table_may_have_more_line_feeds_in_its_cells_than_it_has_rows():
    assert texts(read("a.csv", 'id,text\r1,"a\nb\nc\nd\ne"\r2,two\r')) == ["a\nb\nc\nd\ne", "two"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", 'id,text\n1,one\r2,"two, too"\r3,three\n'),
        ("a.csv", 'text,id\n\rone,1\n\r"two, too",2\n\rthree,3\n\r'),
        ("a.jsonl", '{"text": "one"}\n{"text": "two, too"}\r{"text":"three"}\n'),
        ("a.jsonl", '{"text": "one"}\n{"text":\r"two, too"}\n{"text":"three"}\n'),
    ],
)
def test_whole_records_are_found_among_mixed_line_endings(name, data):
    assert texts(read(name, data)) == ["one", "two, too", "three"]


def test_a_lone_cr_in_a_json_string_fails_one_record():
    found = read("a.jsonl", '{"text": "one"}\n{"text": "a\rb"}\n{"text": "three"}\n')
    assert (texts(found), found[-1].line) == (["one", None, "three"], 3)


def test_a_lone_cr_in_a_treebanks_comment_leaves_its_sentence_whole():
    assert texts(read("a.conllu", treebank("# note = a\rb", "1 Dogs NOUN"))) == ["Dogs"]


def test_a_lone_cr_does_not_hide_that_a_file_has_columns():
    with pytest.raises(CorpusError, match="tabs on every line"):
        read("a.txt", "1\tone\rhalf\n2\ttwo\n3\tthree\n")
