"""Lists the files of a folder, decompresses a file, and calls the reader for its format."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from attnflow.errors import CorpusError, first_line
from attnflow.producer.options import BINARY_FORMATS, Reading
from attnflow.producer.readers.conll import read_conll
from attnflow.producer.readers.conllu import read_conllu
from attnflow.producer.readers.decoding import decode, split_lines
from attnflow.producer.readers.delimited import read_delimited
from attnflow.producer.readers.formats import COMPRESSIONS, format_by_content, format_by_name
from attnflow.producer.readers.image_folders import (
    image_files,
    is_image,
    is_of_images,
    metadata_files,
    refuse_unlisted,
)
from attnflow.producer.readers.json import read_json, read_json_lines
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.saved_datasets import dataset_files, is_saved_dataset
from attnflow.producer.readers.splits import Files, chosen_split, split_names
from attnflow.producer.readers.text import read_text
from attnflow.producer.readers.tmx import declared_encoding, read_tmx

STDIN = Path("-")


def _open_zstandard(stream: BinaryIO) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstandard,
}
_SIGNATURES = {rb"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx", rb"ARROW1\0\0|\xff{4}": "arrow"}
# Beside other files, these often hold the same texts again, as the original of a conversion.
_READ_ALONE = ("arrow", "conll", "tmx")
# Where Spark and Delta Lake keep unfinished files and their logs.
_NOT_DATA = {"_temporary", "_spark_metadata", "_delta_log"}
_PARTITIONED = ("parquet", "arrow", "json", "jsonl", "csv", "tsv")
_NOT_A_CORPUS = re.compile(
    r"(readme|licen[cs]e|changelog)\b|~\$|dataset_info\.json$|cache-\w{16}.*\.arrow$", re.IGNORECASE
)


def list_files(paths: Sequence[Path], reading: Reading) -> Files:
    """Replace each folder with the corpus files in and below it, sorted by name.

    Each file comes with the fields that its folders imply, such as `lang=en/` or a dataset's split.
    """
    files: Files = []
    for path in paths:
        if path == STDIN or not path.is_dir():
            found: Files = [(path, {})]
        elif is_saved_dataset(path, reading):
            found = dataset_files(path)
        else:
            found = _list_folder(path, reading)
        files += chosen_split(found, path, reading)
    by_place: dict[str, tuple[Path, dict[str, Any]]] = {}
    for each in files:
        if by_place.setdefault(os.path.realpath(each[0]), each) is not each:
            reading.warn(f"{each[0]} is named more than once, and is read only the first time.")
    return list(by_place.values())


def _list_folder(folder: Path, reading: Reading) -> Files:
    visible = sorted(path.relative_to(folder) for path in _visible_below(folder, []))
    saved = {path for path in visible if is_saved_dataset(folder / path, reading)}
    # A saved dataset counts as one Arrow file.
    formats = {
        path: "arrow" if path in saved else format_by_name(path)
        for path in visible
        if saved.isdisjoint(path.parents) and (path in saved or (folder / path).is_file())
    }
    chosen = [path for path, named in formats.items() if _is_corpus_file(path, named, reading)]
    images = [path for path in visible if is_image(path) and not (folder / path).is_dir()]
    images = [path for path in images if saved.isdisjoint(path.parents)]
    others = {path: formats[path] for path in chosen}
    unread = {*formats}
    if images and is_of_images(others, reading):
        unread -= {*images}
        chosen = metadata_files(folder, images, others, reading)
        if not chosen:
            _warn_of_skipped(folder, unread, reading)
            return image_files(folder, images, reading)
        refuse_unlisted(folder, images, chosen, reading, read_file)
    alone = [path for path in chosen if formats[path] in _READ_ALONE]
    if not reading.format and 0 < len(alone) < len(chosen):
        other = next(path for path in chosen if path not in alone)
        raise CorpusError(
            f"The folder {folder} has both {alone[0]} and {other}, which may hold the same texts; "
            "name the files to read, or their --format."
        )
    if not chosen:
        raise CorpusError(
            f"The folder {folder} has no corpus files; name the files, or their --format."
        )
    _warn_of_skipped(folder, unread - {*chosen}, reading)
    files: Files = []
    for path, split in zip(chosen, split_names(chosen, reading), strict=True):
        found = (
            dataset_files(folder / path) if path in saved else [(folder / path, _partition(path))]
        )
        files += [(file, {"split": split} | own if split else own) for file, own in found]
    return files


def _visible_below(folder: Path, walked: list[Path]) -> Iterator[Path]:
    """A link to a folder is followed, unless it leads into or above one that is `walked`."""
    real = folder.resolve()
    if any(real.is_relative_to(other) or other.is_relative_to(real) for other in walked):
        return
    walked.append(real)
    for path in sorted(folder.rglob("*")):
        if "/." not in f"/{path.relative_to(folder).as_posix()}":
            yield path
            if path.is_symlink() and path.is_dir():
                yield from _visible_below(path, walked)


def _warn_of_skipped(folder: Path, paths: set[Path], reading: Reading) -> None:
    if skipped := [str(path) for path in sorted(paths)]:
        others = " and others" if len(skipped) > 5 else ""
        reading.warn(f"{folder}: skipping {', '.join(skipped[:5])}{others}.")


def stem(path: Path) -> str:
    if path == STDIN:
        return "stdin"
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSIONS else path.absolute().stem


def source_name(path: Path) -> str:
    return "<stdin>" if path == STDIN else str(path).encode(errors="replace").decode()


def read_file(path: Path, reading: Reading) -> Iterator[Row]:
    if is_image(path):
        yield Row({"image": path})
        return
    source = source_name(path)
    with _decompressed(path) as (stream, can_seek), ExitStack() as stack:
        stream, marked = _match_signature(stream, _SIGNATURES, stack)
        kind = marked or reading.format or format_by_name(path)
        if kind not in BINARY_FORMATS:
            yield from _read_textual(stream, kind, source, reading)
            return
        whole: Any = stream
        if not can_seek:  # These formats are read from their end.
            shutil.copyfileobj(stream, whole := stack.enter_context(tempfile.TemporaryFile()))
        yield from _read_binary(whole, kind, source, reading)


def read_lines(path: Path, reading: Reading) -> Iterator[Row]:
    """A file as plain text, whatever its name and its first lines suggest."""
    source = source_name(path)
    with _decompressed(path) as (stream, _):
        yield from read_text(split_lines(decode(stream, source, reading), source), source, reading)


@contextmanager
def _decompressed(path: Path) -> Iterator[tuple[Any, bool]]:
    """A file's decompressed bytes, and whether that stream is seekable."""
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            stream, opener = _match_signature(file, _OPENERS, stack)
            if opener:
                stream = stack.enter_context(opener(stream))
            yield stream, path != STDIN and path.is_file() and not opener
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        fix = "Check the path, and that the file is whole"
        if "Frame requires too much memory" in cause:
            fix = "Zstandard's window may be 128 MiB at most; unpack it with `zstd -d --long=31`"
        raise CorpusError(f"Cannot read {source_name(path)}: {cause}. {fix}.") from error


def _partition(place: Path) -> dict[str, Any]:
    """The fields of Hive partitioning, which are in the folders' names and not in the files.

    >>> _partition(Path("lang=pt%20BR/year=2020/code=007/part-0.parquet"))
    {'lang': 'pt BR', 'year': 2020, 'code': '007'}
    """
    folders = place.parent.parts if format_by_name(place) in _PARTITIONED else ()
    pairs = (map(unquote, name.split("=", 1)) for name in folders if "=" in name)
    return {
        key: int(value) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) else value
        for key, value in pairs
        if value != "__HIVE_DEFAULT_PARTITION__"
    }


def _is_corpus_file(file: Path, named: str | None, reading: Reading) -> bool:
    vague = (None, "text", "conll")  # Files of several formats have such endings.
    wanted = named in (reading.format, *vague) if reading.format else named is not None
    is_other = is_image(file) or _NOT_A_CORPUS.match(file.name)
    return wanted and not is_other and _NOT_DATA.isdisjoint(file.parts)


def _read_binary(stream: Any, kind: str | None, source: str, reading: Reading) -> Iterator[Row]:
    if kind != "xlsx":
        from attnflow.producer.readers.arrow import read_arrow, read_parquet

        return (read_parquet if kind == "parquet" else read_arrow)(stream, source)
    from attnflow.producer.readers.xlsx import read_xlsx

    return read_xlsx(stream, source, reading)


def _read_textual(stream: Any, kind: str | None, source: str, reading: Reading) -> Iterator[Row]:
    if kind in (None, "text", "tmx") and not (reading.encoding or reading.format == "text"):
        declared = declared_encoding(stream.peek(), source)
        reading = replace(reading, encoding=declared) if declared else reading
    pieces = decode(stream, source, reading)
    head = next(pieces, "").removeprefix("\ufeff")
    pieces = chain([head], pieces)
    lines = split_lines(pieces, source)
    match format_by_content(head, kind, source, reading):
        case "json":
            return read_json(pieces, source, reading)
        case "jsonl":
            return read_json_lines(lines)
        case "conllu":
            return read_conllu(lines, source)
        case "conll":
            return read_conll(lines, source)
        case "tmx":
            return read_tmx(pieces, source)
        case "csv" | "tsv" as table:
            lines = split_lines(pieces, source, table=True)
            return read_delimited(lines, source, reading, "," if table == "csv" else "\t")
    return read_text(lines, source, reading)


def _match_signature(stream: Any, marks: dict[bytes, Any], stack: ExitStack) -> tuple[Any, Any]:
    """The unread stream, and the entry of `marks` that its first bytes match, if any."""
    buffered = io.BufferedReader(stream)  # A pipe's own `peek` may return too few bytes.
    stack.callback(lambda: buffered.closed or buffered.detach())
    head = buffered.peek()
    return buffered, next((what for mark, what in marks.items() if re.match(mark, head)), None)
