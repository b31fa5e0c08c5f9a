"""From bytes to lines of text, in bounded memory."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import chardet

from attnflow.errors import CorpusError
from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import printable
from attnflow.producer.options import Reading

RECORD_LIMIT = 1 << 20  # characters
_CHUNK = 1 << 18
_SAMPLE = 1 << 16  # The characters that show how a file ends its lines.


def split_lines(pieces: Iterator[str], source: str, *, table: bool = False) -> Iterator[str]:
    """Lines with their endings, without the byte-order marks that concatenated files contain.

    A lone carriage return (CR) ends a line only in a file that ends its lines so, as old Macs did.
    Elsewhere it is part of the line, as it is for `wc -l` and for editors.
    """
    head = ""
    while len(head) < _SAMPLE and (piece := next(pieces, None)) is not None:
        head += piece
    newline = "" if ends_lines_with_cr(head, table=table) else "\n"
    rest, number = "", 1
    for text in chain([head], pieces):
        *lines, rest = io.StringIO(rest + text, newline=newline).readlines() or [""]
        for line in lines:
            check_size(len(line) - 2, source, number)
            yield line.removeprefix("\ufeff")
            number += 1
        check_size(len(rest) - 2, source, number)
    if rest:
        yield rest.removeprefix("\ufeff")


def ends_lines_with_cr(head: str, *, table: bool = False) -> bool:
    """Whether the first line of a text, and most others, end in a lone CR.

    In a table the first line decides, since the cells below it may hold many line feeds.
    """
    if "\r" not in head.partition("\n")[0].rstrip("\r"):
        return "\n" not in head
    lone = sum(line.rstrip("\r").count("\r") for line in head.split("\n"))
    return table or lone > head.count("\n")


def check_size(size: int, source: str | None, line: int | None) -> None:
    if size > RECORD_LIMIT:
        raise CorpusError(
            f"{source}, line {line}: a record is longer than the limit of {RECORD_LIMIT:,} "
            "characters. Split it, or check the file's quotes and --format."
        )


def decode(stream: BinaryIO, source: str, reading: Reading) -> Iterator[str]:
    """The text, in pieces. Bytes that cannot be decoded become lone surrogates."""
    chunks = _chunks(stream, source, reading)
    encoding = reading.encoding
    if not encoding:
        for chunk in chunks:
            if not chunk.isascii() or b"\0" in chunk:
                break
            yield chunk.decode("ascii")  # It says nothing about the encoding, however long it is.
        else:
            return
        sample = chunk + next(chunks, b"")
        encoding, chunks = _detect(sample, source, reading), chain([sample], chunks)
        if encoding == "cp1252":
            chunks = _refusing_utf8(chunks, source)
    try:
        yield from codecs.iterdecode(chunks, encoding, "surrogateescape")
    except UnicodeError as error:
        raise CorpusError(
            f"{source} is not all {encoding}; convert it, or name its --encoding."
        ) from error


def _chunks(stream: BinaryIO, source: str, reading: Reading) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_CHUNK):
        size += len(chunk)
        reading.on_progress(f"Reading {printable(source)}: {format_size(size)} so far")
        yield chunk


def _detect(sample: bytes, source: str, reading: Reading) -> str:
    """Unicode or Windows-1252, if chardet finds one of them plausible.

    Its single answer would give users wrong text. It takes "A café in Zürich." for Greek, and when
    it is limited to those encodings, it read 132 of 133 samples in others as Windows-1252.
    """
    guesses = chardet.detect_all(
        re.sub(rb"^[!-~]", b" ", sample),  # To chardet, what begins with "BMW" is a bitmap.
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(sample),
    )
    names = [codecs.lookup(guess["encoding"]).name for guess in guesses if guess["encoding"]]
    if not names:
        raise CorpusError(f"{source} is not a text file; name its --format or --encoding.")
    if names[0] == "ascii":
        return "utf-8"
    if names[0].startswith("utf"):
        return names[0]
    if "cp1252" not in names:
        raise CorpusError(
            f"{source} is not UTF-8, UTF-16 or Windows-1252. Name its --encoding, which may be "
            f"{names[0]}, or save it as UTF-8."
        )
    example = next((line for line in sample.splitlines() if not line.isascii()), sample)
    reading.warn(
        f"{source} is not UTF-8; reading it as Windows-1252: "
        f"{example.decode('cp1252', 'replace')[:50]!r} (see --encoding)."
    )
    return "cp1252"


def _refusing_utf8(chunks: Iterator[bytes], source: str) -> Iterator[bytes]:
    """Windows-1252 decodes nearly any bytes, so it raises no error of its own. Without this check,
    one stray byte in a UTF-8 file turns every "é" of that file into "Ã©".
    """
    for chunk in chunks:
        for line in chunk.splitlines():
            if not line.isascii() and line.decode("utf-8", "ignore").encode() == line:
                raise CorpusError(
                    f"{source} seems to be only partly UTF-8. Convert it, or give --encoding "
                    "utf-8, with which each line that is not UTF-8 fails alone. If it is all "
                    "Windows-1252, give --encoding cp1252."
                )
        yield chunk
