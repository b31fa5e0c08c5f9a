"""From bytes to lines of text, in bounded memory, with no silent misreading."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from attnflow.errors import CorpusError
from attnflow.producer.options import Reading

RECORD_LIMIT = 1 << 20  # characters
_CHUNK = 1 << 18
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Not str.splitlines, which also breaks at form feeds and at U+2028.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_DECODED = re.compile(r"[^\x00-\x7f\udc80-\udcff]")
_OTHER_SCRIPT = r"[\u0370-\u06ff\u0e00-\u0e7f]"  # Greek to Arabic, and Thai
# Curly quotes, dashes, the ellipsis, the euro and the pound: nearly all Windows code pages agree.
_TYPOGRAPHY = bytes([0x80, 0x85, 0x91, 0x92, 0x93, 0x94, 0x96, 0x97, 0xA0, 0xA3])


def split_lines(pieces: Iterator[str], source: str) -> Iterator[str]:
    """Lines with their endings."""
    rest, number = "", 0
    for text in pieces:
        rest += text
        # A carriage return at the very end may be half of a line ending.
        end = max(rest.rfind("\n"), rest.rfind("\r", 0, -1)) + 1
        for line in _LINE.findall(rest, 0, end):
            number += 1
            check_size(len(line) - 2, source, number)
            yield line.removeprefix("\ufeff")  # Joined files keep each one's byte-order mark.
        rest = rest[end:]
        check_size(len(rest) - 2, source, number + 1)
    if rest:
        yield rest.removeprefix("\ufeff")


def check_size(size: int, source: str | None, line: int | None) -> None:
    if size > RECORD_LIMIT:
        raise CorpusError(
            f"{source}, line {line}: a record is longer than the limit of {RECORD_LIMIT:,} "
            "characters. Split it, or check the file's quotes and --format."
        )


def decode(stream: BinaryIO, source: str, reading: Reading) -> Iterator[str]:
    """The text, in at least one piece. Bytes that cannot be decoded become lone surrogates."""
    head = stream.read(_CHUNK)
    chunks = chain([head], iter(lambda: stream.read(_CHUNK), b""))
    encoding = reading.encoding or _evident_encoding(head)
    try:
        pieces = (
            _decode(chunks, encoding) if encoding else _decode_unlabelled(chunks, source, reading)
        )
        first = next(pieces, "").removeprefix("\ufeff")
        _refuse_binary(first, source)
        yield first
        yield from pieces
    except UnicodeError as error:
        raise CorpusError(
            f"{source} is not valid {encoding}; name its encoding with --encoding."
        ) from error


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= max(even, odd) / 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decode(chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    return codecs.iterdecode(chunks, encoding, errors="surrogateescape")


def _decode_unlabelled(chunks: Iterator[bytes], source: str, reading: Reading) -> Iterator[str]:
    """ASCII reads the same in every candidate, so the choice waits for the first other byte."""
    for chunk in chunks:
        if chunk.isascii():
            yield chunk.decode()
            continue
        sample = chunk + next(chunks, b"")
        as_utf8 = sample.decode(errors="surrogateescape")
        _refuse_binary(as_utf8, source)
        if len(_DECODED.findall(as_utf8)) * 4 >= len(_UNDECODED.findall(as_utf8)) and _has_utf8(
            sample
        ):
            yield from _decode(chain([sample], chunks), "utf-8")
        else:
            _require_western(sample, source)
            reading.warn(f"{source} is not UTF-8; reading it as Windows-1252 (see --encoding).")
            yield from (_decode_western(piece, source) for piece in chain([sample], chunks))


def _has_utf8(data: bytes) -> bool:
    """Whether some line is UTF-8 beyond ASCII. Other encodings seldom are so for a whole line."""
    lines = (
        line.decode(errors="surrogateescape") for line in data.splitlines() if not line.isascii()
    )
    return any(not _UNDECODED.search(line) for line in lines)


def _require_western(sample: bytes, source: str) -> None:
    """Refuse text that fits another encoding clearly better than Windows-1252."""
    import chardet

    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    if lines.translate(None, _TYPOGRAPHY).isascii():
        return
    text = lines.decode("cp1252", errors="replace")
    guesses = [
        guess for guess in chardet.detect_all(lines, ignore_threshold=True) if guess["encoding"]
    ]
    guesses = [guess for guess in guesses if not _mixes_scripts(lines, str(guess["encoding"]))]
    for guess in guesses:
        close = guess["confidence"] >= 0.8 * guesses[0]["confidence"]
        if close and lines.decode(str(guess["encoding"]), errors="replace") == text:
            return
    name = str(guesses[0]["encoding"]).lower() if guesses else "latin-1"
    raise CorpusError(
        f"{source} is not UTF-8. As cp1252 it reads {_excerpt(text)!r}, and as {name} "
        f"{_excerpt(lines.decode(name, errors='replace'))!r}. Name its --encoding, or save "
        "it as UTF-8."
    )


def _mixes_scripts(data: bytes, encoding: str) -> bool:
    """On a few accents chardet may guess Greek, and put a lone Greek letter in a Latin word."""
    text = data.decode(encoding, errors="replace")
    strays = re.findall(f"(?<=[A-Za-z]){_OTHER_SCRIPT}|{_OTHER_SCRIPT}(?=[A-Za-z])", text)
    return 2 * len(strays) > len(re.findall(_OTHER_SCRIPT, text))


def _excerpt(text: str) -> str:
    first = next((index for index, character in enumerate(text) if not character.isascii()), 0)
    return text[max(first - 15, 0) : first + 25]


def _decode_western(data: bytes, source: str) -> str:
    if _has_utf8(data):
        raise CorpusError(
            f"{source} mixes UTF-8 with another encoding; convert it, or name one with --encoding."
        )
    return data.decode("cp1252", errors="surrogateescape")


def _refuse_binary(text: str, source: str) -> None:
    sample = text[:8192]
    if sample.startswith("%PDF-") or len(_CONTROLS.findall(sample)) > max(len(sample) / 50, 4):
        raise CorpusError(
            f"{source} is not a text file; give a corpus, or name its --format or --encoding."
        )
