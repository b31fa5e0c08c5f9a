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
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
# With only a few accented letters chardet favours other scripts, so it is limited to these.
_LATIN = ("cp1250", "cp1252", "cp1254", "cp1257", "cp850", "cp852", "iso8859-2", "mac-roman")
# Curly quotes, dashes, the ellipsis, the euro and the pound: nearly all Windows code pages agree.
_TYPOGRAPHY = b"\x80\x85\x91\x92\x93\x94\x96\x97\xa0\xa3"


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
    for chunk in chunks:
        if not reading.encoding and chunk.isascii() and not _CONTROL.search(chunk):
            yield chunk.decode()  # ASCII says nothing about the encoding.
            continue
        sample = chunk + next(chunks, b"")
        encoding = reading.encoding or _detect(sample, source, reading)
        decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
        try:
            for part in chain([sample], chunks, [b""]):
                if encoding == "cp1252" and not reading.encoding and any(_are_utf8(part)):
                    raise UnicodeError
                yield decoder.decode(part, final=not part)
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
    """A Unicode encoding or Windows-1252. chardet's other guesses are too often wrong to use."""
    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    evidence = sample if _CONTROL.search(sample) else lines
    sparse = evidence is lines and not re.search(rb"[\x80-\xff]{3}|^\xff\xfe|^\xfe\xff", lines)
    guesses = chardet.detect_all(
        evidence, ignore_threshold=True, include_encodings=("utf-8", *_LATIN) if sparse else None
    )
    best, valid = str(guesses[0]["encoding"]).lower(), _are_utf8(lines)
    if best.startswith(("utf-16", "utf-32", "utf-8-sig")):
        return best
    if best == "none" and not (valid and all(valid)):
        raise CorpusError(f"{source} is not a text file; name its --format or --encoding.")
    if best == "utf-8" or 4 * sum(valid) >= len(valid):
        return "utf-8"
    text, bar = lines.decode("cp1252", "replace"), 0.8 * guesses[0]["confidence"]
    likely = (
        lines.decode(str(g["encoding"]), "replace") for g in guesses if g["confidence"] >= bar
    )
    if lines.translate(None, _TYPOGRAPHY).isascii() or text in likely:
        reading.warn(
            f"{source} is not UTF-8; reading it as Windows-1252: {text[:50]!r} (see --encoding)."
        )
        return "cp1252"
    raise CorpusError(
        f"{source} is not UTF-8. As cp1252 it reads {text[:50]!r}, and as {best} "
        f"{lines.decode(best, 'replace')[:50]!r}. Name its --encoding, or save it as UTF-8."
    )


def _are_utf8(data: bytes) -> list[bool]:
    """For each line that is not ASCII, whether it is valid UTF-8."""
    lines = (line for line in data.splitlines() if not line.isascii())
    return [line.decode(errors="ignore").encode() == line for line in lines]
