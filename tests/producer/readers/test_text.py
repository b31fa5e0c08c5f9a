import codecs
import gzip
import io
import itertools

import pytest

from attnflow import CorpusError
from attnflow.producer.corpus import open_corpus
from attnflow.producer.options import Reading
from attnflow.producer.readers import decoding

LINES = ["A café in Zürich serves crème brûlée.", "“Why not?” she said – twice.", "The end."]
TEXT = "\n".join(LINES) + "\n"


def read(tmp_path, data, **options):
    path = tmp_path / "corpus.txt"
    path.write_bytes(data)
    with open_corpus(path, Reading(**options)) as corpus:
        return list(corpus.records())


@pytest.mark.parametrize("chunk", [64, 1 << 18])
@pytest.mark.parametrize(
    "data",
    [
        TEXT.rstrip().encode(),
        *(
            TEXT.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \t\n\n  ").encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, data, chunk):
    monkeypatch.setattr(decoding, "_CHUNK", chunk)
    assert [(record.text, record.error) for record in read(tmp_path, data)] == [
        (line, None) for line in LINES
    ]


def test_lines_end_only_at_line_endings_even_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK", 4)
    records = read(tmp_path, "one\r\n\r\ntwo\u2028half\x0cway\r\nthree".encode())
    assert [(r.line, r.text) for r in records] == [
        (1, "one"),
        (3, "two\u2028half\x0cway"),
        (4, "three"),
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Кошка сидела на коврике весь день.", "cp1251"),
        ("猫坐在垫子上，看着窗外的小鸟。", "gbk"),
        (
            "Żółta łódź płynęła wzdłuż brzegu rzeki, a dzieci bawiły się na łące, która należy do "
            "ich dziadka. Nie można było znaleźć drogi powrotnej, ponieważ zrobiło się ciemno.",
            "cp1250",
        ),
    ],
)
def test_another_encoding_must_be_named(tmp_path, text, encoding):
    with pytest.raises(CorpusError, match="--encoding"):
        read(tmp_path, text.encode(encoding))
    assert read(tmp_path, text.encode(encoding), encoding=encoding)[0].text == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "A café in Zürich.",
        "It’s £5",
        "café “naïve” ok",
        "Un café",
        "BMW’s cars",
        "25 °C",
        "%PDF-1.4 é",
    ],
)
def test_a_short_western_text_is_not_taken_for_greek_or_a_picture(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding))[0].text == text


def test_a_note_quotes_what_is_read_as_windows_1252(tmp_path, caplog):
    read(tmp_path, f"Hi\n{TEXT}".encode("cp1252"))
    assert f"reading it as Windows-1252: {LINES[0]!r} (see --encoding)" in caplog.text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("offset", [-1, 0, 250_000])
def test_the_first_accent_may_come_late_and_at_the_edge_of_a_chunk(
    tmp_path, encoding, pack, offset
):
    plain = ("word " * 999 + "end.\n") * 300
    text = plain[: 3 * decoding._CHUNK + offset] + "é. Voilà."
    assert read(tmp_path, pack(text.encode(encoding)))[-1].text.endswith("é. Voilà.")


def test_a_nul_does_not_decide_the_encoding_of_what_follows(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK", 64)
    records = read(tmp_path, ("nul\0here\n" + "The end.\n" * 30 + TEXT).encode())
    assert [record.text for record in records[-3:]] == LINES


@pytest.mark.parametrize("n_before", [1, 10_000])
def test_utf8_after_windows_1252_is_not_garbled(tmp_path, n_before):
    with pytest.raises(CorpusError, match=r"only partly UTF-8.*--encoding utf-8"):
        read(tmp_path, TEXT.encode("cp1252") * n_before + "Un café.\n".encode())


def test_a_stray_byte_or_nul_fails_its_line_alone_once_the_encoding_is_known(tmp_path):
    data = TEXT.encode() + b"caf\xe9\nnul\0here\n"
    with pytest.raises(CorpusError, match="--encoding"):
        read(tmp_path, data)
    named, late = (
        read(tmp_path, data, encoding="utf-8"),
        read(tmp_path, TEXT.encode() * 7000 + data),
    )
    for records in (named, late[-5:]):
        assert [record.text for record in records] == [*LINES, "caf\ufffd", "nul\ufffdhere"]
        assert [bool(record.error) for record in records] == [False] * 3 + [True] * 2
        assert "--encoding" in records[3].error


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b" \n\r\n", "empty"), (bytes(range(256)) * 9, "not a text file")],
)
def test_a_file_without_sentences_is_refused(tmp_path, data, message):
    with pytest.raises(CorpusError, match=message):
        read(tmp_path, data)


def test_an_endless_line_is_refused_after_a_bounded_read():
    reads = itertools.count()

    class Endless(io.RawIOBase):
        def read(self, size):
            assert next(reads) * size < 2 * decoding.RECORD_LIMIT
            return b"a" * size

    with pytest.raises(CorpusError, match="line 1: a record is longer than the limit"):
        list(decoding.split_lines(decoding.decode(Endless(), "endless", Reading()), "endless"))
