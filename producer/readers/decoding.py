"""From bytes to lines of text, in bounded memory."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import chardet

from attnflow.errors import CorpusError
from attnflow.producer.options import Reading

RECORD_LIMIT = 1 << 20  # characters
_CHUNK = 1 << 18
# Among all of chardet's encodings, some rare one fits any short text best.
_CANDIDATES = (
    *(
        "utf-8",
        "utf-16",
        "utf-16-le",
        "utf-16-be",
        "utf-32",
        "cp1250",
        "cp1251",
        "cp1252",
        "cp1253",
    ),
    *("cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp850", "cp874", "mac-roman", "koi8-r"),
    *("gb18030", "big5", "shift_jis", "euc-jp", "euc-kr"),
)


def split_lines(pieces: Iterator[str], source: str) -> Iterator[str]:
    """Lines with their endings. Joined files keep each one's byte-order mark, which goes."""
    rest, number = "", 1
    for text in pieces:
        *lines, rest = io.StringIO(rest + text, newline="").readlines() or [""]
        for line in lines:
            check_size(len(line) - 2, source, number)
            yield line.removeprefix("\ufeff")
            number += 1
        check_size(len(rest) - 2, source, number)
    if rest:
        yield rest.removeprefix("\ufeff")


def check_size(size: int, source: str | None, line: int | None) -> None:
    if size > RECORD_LIMIT:
        raise CorpusError(
            f"{source}, line {line}: a record is longer than the limit of {RECORD_LIMIT:,} "
            "characters. Split it, or check the file's quotes and --format."
        )


def decode(stream: BinaryIO, source: str, reading: Reading) -> Iterator[str]:
    """The text, in pieces. Bytes that cannot be decoded become lone surrogates."""
    chunks = iter(lambda: stream.read(_CHUNK), b"")
    for chunk in chunks:
        if not reading.encoding and chunk.isascii() and b"\0" not in chunk:
            yield chunk.decode()  # It tells nothing of the encoding.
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


def _detect(sample: bytes, source: str, reading: Reading) -> str:
    """Unicode, or Windows-1252 if it is about as likely as any. Other guesses are often wrong."""
    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    guesses = chardet.detect_all(
        sample if b"\0" in sample else lines, ignore_threshold=True, include_encodings=_CANDIDATES
    )
    best, bar = str(guesses[0]["encoding"]).lower(), 0.8 * guesses[0]["confidence"]
    if best.startswith(("utf-16", "utf-32")):
        return best
    if 2 * sum(valid := _are_utf8(lines)) >= len(valid):
        return "utf-8"
    readings = (
        lines.decode(g["encoding"], "replace")
        for g in guesses
        if g["encoding"] and g["confidence"] >= bar
    )
    if lines.decode("cp1252", "replace") in readings:
        reading.warn(f"{source} is not UTF-8; reading it as Windows-1252 (see --encoding).")
        return "cp1252"
    kind = f"is not UTF-8, and may be {best}" if guesses[0]["encoding"] else "is not a text file"
    raise CorpusError(f"{source} {kind}; name its --encoding or --format, or save it as UTF-8.")


def _are_utf8(data: bytes) -> list[bool]:
    """For each line beyond ASCII."""
    lines = (line for line in data.splitlines() if not line.isascii())
    return [line.decode(errors="ignore").encode() == line for line in lines]
