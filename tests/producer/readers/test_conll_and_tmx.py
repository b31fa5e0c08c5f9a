import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

import attnflow
from attnflow import CorpusError
from attnflow.producer.readers import decoding
from support.corpora import TREEBANK
from support.reading import read, records, texts
from support.results import select

SENTENCES = """\
Dogs NNS B-NP B-MISC
don't VBP B-VP O
. . O O

# # B-NP O
1 CD I-NP O
"""
DOCUMENT = "-DOCSTART- -X- -X- O\n\n"
TEXTS = ["Dogs don't .", "# 1"]


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "eng.testa"])
@pytest.mark.parametrize(
    "data",
    [
        DOCUMENT + SENTENCES,
        DOCUMENT.rstrip() + "\n" + SENTENCES,
        SENTENCES,
        SENTENCES.replace(" ", "\t"),
        SENTENCES.replace(" ", "   ").replace("\n", " \r\n"),
        "# id = 1\n# a plain remark on it\n" + SENTENCES.rstrip(),
    ],
    ids=range(6),
)
def test_conll_gives_its_words_and_tags_however_it_was_saved(name, data):
    found = read(name, data)
    assert texts(found) == texts(records(name, text_field="text")) == TEXTS
    assert [word[:3] for word in found[0].words] == [
        ("Dogs", 0, 4),
        ("don't", 5, 10),
        (".", 11, 12),
    ]
    assert json.loads(found[0].words[0].tags) == {"pos": "NNS", "chunk": "B-NP", "ner": "B-MISC"}


def test_docstart_numbers_the_documents():
    found = read("a.txt", f"{DOCUMENT}{SENTENCES}\n{DOCUMENT}{SENTENCES}")
    assert [(r.line, json.loads(r.meta)["document"]) for r in found] == [
        (3, 1),
        (7, 1),
        (12, 2),
        (16, 2),
    ]


@pytest.mark.parametrize(
    ("data", "tags"),
    [
        ("Ada\tB-person\nsang\tO\n", {"tag": "B-person"}),
        ("Ada N B-PER\nsang V O\n", {"column_2": "N", "column_3": "B-PER"}),
        ("1\tAda\tB-PER\n2\tsang\tO\n", {"column_1": "1", "tag": "B-PER"}),
    ],
)
def test_other_columns_are_read_too(data, tags):
    (record,) = read("a.txt", data)
    assert (record.text, json.loads(record.words[0].tags)) == ("Ada sang", tags)


def test_a_line_of_another_width_fails_its_sentence_alone():
    found = read("a.conll", f"New York NNP B-NP B-LOC\n\n{SENTENCES}")
    assert texts(found) == [None, *TEXTS] and "5 columns" in found[0].error


def test_what_only_resembles_conll_is_read_as_it_was(caplog):
    prose = ["I like B-movies", "We sent E-mail"]
    assert texts(read("a.txt", "\n".join(prose))) == prose
    assert texts(read("a.conll", TREEBANK)) == ["Dogs don't bark.", "du 猫坐"]
    assert (
        texts(read("a.txt", "word\ttag\n" + "Ada\tB-PER\nsang\tO\n" * 9, text_field="word"))[0]
        == "Ada"
    )
    for lines in (["Line 1", "Line 2", "Line 3"], ["Кошка спит"] * 3, ["STOP IT", "NO", "GO ON"]):
        assert texts(read("a.txt", "\n".join(lines))) == lines
    assert not caplog.text
    with pytest.raises(CorpusError, match="Give --format conll"):
        read("a.txt", "The DT\ncat NN\n. .\n")
    assert texts(records("a.txt", format="conll")) == ["The cat ."]
    assert texts(records("a.txt", format="text")) == ["The DT", "cat NN", ". ."]
    assert texts(records("a.txt", format="conll")) == ["The cat ."]


def test_sql_groups_flows_by_a_conll_tag(tiny):
    Path("a.txt").write_text(SENTENCES)
    attnflow.run("a.txt", model=tiny, heads=0)
    query = "SELECT tags ->> 'ner', count(*) FROM word_flows WHERE level = 0 GROUP BY 1"
    assert dict(select("attnflow.db", query)) == {"B-MISC": 1, "O": 4}


def tmx(units, prolog='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    return (
        f'<?xml version="1.0"?>\n{prolog}\n<tmx version="1.4"><header><note>Not a text</note>'
        f"</header><body>\n{units}</body></tmx>\n"
    )


UNITS = """\
<tu tuid="007"><prop type="domain">pets</prop>
  <tuv xml:lang="en-US"><note>Skip</note>
    <seg>Cats <bpt i="1">&lt;b></bpt>&amp;<ept i="1">&lt;/b></ept> <hi>dogs</hi></seg>
  </tuv>
  <tuv xml:lang="id"><seg>
    Kucing café
  </seg></tuv>
</tu>
<tu><tuv lang="EN-US"><seg><![CDATA[a < b]]></seg></tuv><tuv lang="ID"><seg>a</seg></tuv></tu>
<tu><tuv xml:lang="en-US"><seg>Alone</seg></tuv></tu>
<tu><tuv xml:lang="en-US"><seg>a&nbsp;b</seg></tuv><tuv xml:lang="id"><seg>a</seg></tuv></tu>
"""


@pytest.mark.parametrize("chunk", [256, 1 << 18])
@pytest.mark.parametrize(
    ("name", "encoding"), [("a.tmx", "utf-8"), ("a.txt", "utf-16"), ("a.xml", "utf-8-sig")]
)
def test_tmx_has_a_field_for_each_language(monkeypatch, name, encoding, chunk):
    monkeypatch.setattr(decoding, "_CHUNK", chunk)
    found = read(name, tmx(UNITS).encode(encoding), text_field="en-US", answer_field="id")
    assert texts(found) == ["Cats & dogs", "a < b", None, None]
    assert (found[0].answer, found[0].external_id, found[0].line) == ("Kucing café", "007", 4)
    assert found[0].meta == '{"prop_domain":"pets"}' and "&nbsp;" in found[3].error


def test_two_translations_into_one_language_are_a_list():
    unit = (
        "<tu>" + "".join(f'<tuv xml:lang="de"><seg>{text}</seg></tuv>' for text in "ab") + "</tu>"
    )
    assert texts(read("a.tmx", tmx(unit), text_field="de")) == [None]
    assert texts(records("a.tmx", text_field="de[1]")) == ["b"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tmx", tmx(UNITS), "its fields are .*'en-us', 'id'. Name it with --text-field"),
        ("a.tmx", tmx("<tu>"), "line 4: not valid XML"),
        ("a.tmx", tmx(UNITS, '<!DOCTYPE tmx [<!ENTITY a "b">]>'), "declares the XML entity"),
        ("a.txt", tmx(UNITS, '<!DOCTYPE tmx [<!ENTITY a SYSTEM "b.txt">]>'), "declares the XML"),
        ("a.tmx", "<xliff/>", "not TMX"),
        ("a.xml", '<?xml version="1.0"?>\n<xliff/>', "only TMX can be read"),
    ],
    ids=range(6),
)
def test_xml_that_cannot_be_read_is_refused(name, data, message):
    with pytest.raises(CorpusError, match=message):
        read(name, data)


@pytest.mark.parametrize("start", [b"<tmx><tu><tuv lang='en'><seg>", b"<tmx><tu tuid='"])
def test_an_endless_unit_is_refused_in_bounded_memory(start):
    Path("a.tmx.gz").write_bytes(gzip.compress(start) + gzip.compress(b"a" * 2**22) * 50)
    tracemalloc.start()
    try:
        with pytest.raises(CorpusError, match="longer than the limit"):
            records("a.tmx.gz")
        assert tracemalloc.get_traced_memory()[1] < 24 * decoding.RECORD_LIMIT
    finally:
        tracemalloc.stop()


def one_unit(segment, declaration=""):
    unit = f'<tu><tuv xml:lang="en"><seg>{segment}</seg></tuv></tu>'
    return f"{declaration}<tmx><body>{unit}</body></tmx>"


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ("house<ph>&lt;br/&gt;</ph>is", "house is"),
        ('house<ph x="1"/><ph>{1}</ph>is<ph>{2}</ph>.', "house is."),
        ("house <ph>&lt;br/&gt;</ph>is", "house is"),
        ("Hi.<ept>&lt;/p&gt;</ept><bpt>&lt;p&gt;</bpt>Yo", "Hi. Yo"),
        ("<bpt>&lt;b&gt;</bpt>H<ept>&lt;/b&gt;</ept>ou<ph>&amp;shy;</ph>se", "House"),
        ("房子<ph>&lt;br/&gt;</ph>很大", "房子很大"),
    ],
)
def test_a_code_that_separates_words_leaves_a_space(segment, text):
    assert texts(read("a.tmx", one_unit(segment))) == [text]


@pytest.mark.parametrize(
    ("declared", "actual", "text"),
    [
        ("ISO-8859-2", "iso8859-2", "Łódź"),
        ("ISO-8859-15", "iso8859-15", "5 €"),
        ("Shift_JIS", "shift_jis", "猫"),
        ("UTF-16", "utf-16", "猫"),
        ("UTF-16", "utf-8", "Łódź"),
    ],
)
def test_a_translation_memory_is_read_in_its_declared_encoding(declared, actual, text):
    data = one_unit(text, f"<?xml version='1.0' encoding='{declared}'?>").encode(actual)
    assert texts(read("a.tmx", data)) == texts(read("a.xml", data)) == [text]


def test_an_encoding_that_is_given_beats_the_declared_one():
    data = one_unit("Łódź", '<?xml version="1.0" encoding="Klingon"?>')
    with pytest.raises(CorpusError, match="unknown encoding 'Klingon'"):
        read("a.tmx", data)
    assert texts(records("a.tmx", encoding="utf-8")) == ["Łódź"]
