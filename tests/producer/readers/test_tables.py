import csv
import io
import json
import random

import openpyxl
import pytest

from attnflow import CorpusError
from support.reading import read, records, texts

ROWS = [
    ["007", "Hello, world.", "pos"],
    ["8", 'She said "no"; twice.', "neg"],
    ["9", "Crème brûlée", "pos"],
]
HEADER = ["id", "text", "label"]


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def summary(found):
    return [[record.external_id, record.text, json.loads(record.meta)["label"]] for record in found]


CLEAN = table([HEADER, *ROWS])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.encode("utf-8-sig")),
        ("a.csv", CLEAN.encode("cp1252")),
        ("a.csv", CLEAN.replace("\r\n", "\r")),
        ("a.csv", CLEAN.replace("\r\n", "\n\n,,\n")),
        ("a.csv", CLEAN.replace("\r\n", ",,\n")),
        ("a.csv", "Text\n\nReviews, as exported\n" + CLEAN),
        ("a.csv", "Reviews,,\n,,\n" + CLEAN),
        ("a.csv", table([HEADER, ROWS[0], HEADER, *ROWS[1:]])),
        ("a.csv", table([["ID", " Text ", "label"], *ROWS], quoting=csv.QUOTE_ALL)),
        ("a.csv", table([HEADER, *ROWS], delimiter=";")),
        ("a.csv", "sep=|\n" + table([HEADER, *ROWS], delimiter="|")),
        ("a.csv", table([HEADER, *ROWS], delimiter="\t")),
        ("a.tsv", table([HEADER, *ROWS], delimiter="\t")),
        ("a.tsv", table([HEADER, *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("a.tsv", "".join("\t".join(row) + "\n" for row in [HEADER, *ROWS])),
        ("excel.txt", table([HEADER, *ROWS], delimiter="\t").encode("utf-16")),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(name, data):
    assert summary(read(name, data)) == ROWS


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("seed", range(10))
def test_whatever_a_csv_writer_writes_is_read_back(name, delimiter, seed):
    rng = random.Random(seed)
    marks = ['"', '""', ",", ";", "\n", "\r\n", " ", "|", "word", "é"]
    rows = [
        [str(n), f"a{''.join(rng.choices(marks, k=rng.randrange(8)))}z", "x"] for n in range(40)
    ]
    assert summary(read(name, table([HEADER, *rows], delimiter=delimiter))) == rows


def test_a_tsv_keeps_its_stray_and_spoken_quotes():
    sentences = ['"He left', "Nothing here", 'and she said"', '"Hello."', '"Well," he said', '"']
    for line in ("{n}\t{text}\n", "{text}\t{n}\n"):
        data = line.format(n="id", text="text") + "".join(
            line.format(n=n, text=text) for n, text in enumerate(sentences)
        )
        assert texts(read("a.tsv", data)) == sentences


def test_a_broken_row_fails_alone_with_its_line():
    found = read(
        "a.csv", 'id,text\n1,"two\nlines"\n2,an, unquoted comma\n3,"never closed\n4,\n5,Fine\n'
    )
    assert texts(found) == ["two\nlines", None, None, None, "Fine"]
    assert [record.line for record in found] == [2, 4, 5, 6, 7]


def test_prose_that_begins_like_a_header_is_still_prose():
    lines = ["Text, as they say, matters", "Yes, it does, sir", "Well, no, thanks"]
    assert texts(read("a.txt", "\n".join(lines))) == lines


def test_a_cell_that_says_text_is_no_header():
    with pytest.raises(CorpusError, match="'content', 'kind'"):
        read("a.csv", "content,kind\nHello,audio\nSecond,text\nThird,video\n")


def test_one_column_keeps_its_commas():
    assert texts(read("a.csv", 'Sentence\nOne, two\nThree, four\n"Five, six"\n')) == [
        "One, two",
        "Three, four",
        "Five, six",
    ]
    assert texts(read("a.csv", "utterance\nHello there\n")) == ["Hello there"]


def test_a_field_of_200_kb_is_read_and_one_over_the_limit_is_refused():
    long = "word,\n" * 34_000 + "end"
    assert texts(read("a.csv", table([["id", "text"], [1, long], [2, "next"]]))) == [long, "next"]
    with pytest.raises(CorpusError, match="line 2: a record is longer than the limit"):
        read("a.csv", table([["id", "text"], [1, long * 6]]))


@pytest.mark.parametrize(
    ("name", "data", "flag", "options", "expected"),
    [
        (
            "a.csv",
            "id,label\n1,pos\n",
            "'id', 'label'. Name it with --text-field",
            {"text_field": "LABEL"},
            ["pos"],
        ),
        ("a.csv", "text,sentence\na,b\n", "--text-field", {"text_field": "sentence"}, ["b"]),
        (
            "a.csv",
            "The cat sat.\nDogs bark.\n",
            "--no-header",
            {"header": False},
            ["The cat sat.", "Dogs bark."],
        ),
        (
            "a.txt",
            "1\tThe cat\n0\tA dog\n",
            "--format",
            {"header": False, "text_field": 2},
            ["The cat", "A dog"],
        ),
        ("a.tsv", 'text\n"One\nTwo"\n', "--quoting", {"quoting": "none"}, ['"One', 'Two"']),
        ("a.tsv", 'text\n"One\nTwo"\n', "--quoting", {"quoting": "csv"}, ["One\nTwo"]),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(name, data, flag, options, expected):
    with pytest.raises(CorpusError, match=flag):
        read(name, data)
    assert texts(read(name, data, **options)) == expected


def test_two_text_columns_of_one_name_are_refused():
    for options, advice in (({}, "--text-field"), ({"text_field": "text"}, "Rename one")):
        with pytest.raises(CorpusError, match=advice):
            read("a.csv", "text,text\na,b\n", **options)


def test_a_workbook_gives_what_its_cells_show():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the data"])
    sheet = workbook.create_sheet("data")
    for row in [
        ["Reviews"],
        [],
        ["id", "Text", "stars"],
        [7, "Hello", 4.5],
        [],
        [8, 2004],
        [9, "#NAME?"],
    ]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.save("a.xlsx")
    found = records("a.xlsx")
    assert texts(found) == ["Hello", "2004", None]
    assert [(r.external_id, r.line, r.meta) for r in found[:2]] == [
        ("007", 4, '{"stars":4.5}'),
        ("8", 6, None),
    ]
    workbook.copy_worksheet(sheet)
    workbook.save("a.xlsx")
    with pytest.raises(CorpusError, match="--sheet"):
        records("a.xlsx")
    assert len(records("a.xlsx", sheet="data Copy")) == 3


def test_space_inside_quotes_is_text_as_it_is_in_json():
    rows = [{"text": " Warsaw is ", "note": ' a "b" ', "next": " 5"}]
    table = 'id, text, note, next\n1, " Warsaw is ", " a ""b"" "," 5"\n2,  Bare , " ", x \n'
    for options in ({"label_field": "next"}, {"prompt": "{text}|{note}"}, {"pair_field": "note"}):
        cell, item = read("a.csv", table, **options)[0], records(rows, **options)[0]
        assert (cell.text, cell.meta, cell.label) == (item.text, item.meta, item.label)
        assert cell.text.startswith(" Warsaw is ") and type(cell.text) is str
    assert texts(records("a.csv", prompt="{text}|{note}|{next}"))[1] == "Bare| |x"
    assert texts(read("a.csv", 'text\n" Warsaw"\n Bare \n')) == [" Warsaw", "Bare"]


def test_a_space_that_every_text_begins_with_needs_no_quotes():
    assert texts(read("a.csv", ",text\n0, Warsaw is\n1, Oslo is\n")) == [" Warsaw is", " Oslo is"]
    for padded in ("id, text\n0, Warsaw is\n1, Oslo is\n", "id,text\n0, Warsaw is\n1,Oslo is\n"):
        assert texts(read("a.csv", padded)) == ["Warsaw is", "Oslo is"]


def test_an_id_is_not_taken_for_the_text_that_a_table_lacks():
    with pytest.raises(CorpusError, match="cannot tell which field is the text"):
        read("a.csv", "id,gold\n1,pos\n", label_field="gold")
