"""Folders of images. A metadata file lists them, or else each subfolder is a label."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

from attnflow.core.images.families import PATCHES, how_it_sees
from attnflow.core.images.picture import SUFFIXES
from attnflow.errors import CorpusError, SentenceError
from attnflow.helpers.text import count
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.options import NO_IMAGES, Reading
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.splits import Files, split_names

_MAY_HOLD_IMAGES = ("parquet", "arrow")


def is_image(path: Path | str) -> bool:
    return str(path).lower().endswith(SUFFIXES)


def typed_path(typed: str, folder: Path) -> Path:
    """The file that a field names.

    Windows writes backslashes, and macOS may write an accent as a character of its own.
    """
    typed = os.path.expanduser(typed.strip().removeprefix("file://"))  # noqa: PTH111
    slashed = typed.replace("\\", "/")
    spellings = (typed, slashed, normalize("NFC", slashed), normalize("NFD", slashed))
    paths = (folder / spelling for spelling in spellings)
    return next(filter(os.path.lexists, paths), folder / typed)


def is_of_images(others: Mapping[Path, str | None], reading: Reading) -> bool:
    """Whether a folder's images are to be read, given its other corpus files and their formats."""
    if reading.image_field == NO_IMAGES:
        return False
    return not others or bool(how_it_sees(reading.model_type()))


def metadata_files(
    folder: Path, images: Sequence[Path], others: Mapping[Path, str | None], reading: Reading
) -> list[Path]:
    """Those of `others` that list the images. Without any, the others must be mere notes."""
    tables = [path for path, kind in others.items() if kind != "text"]
    if listing := [path for path in tables if path.name.lower().startswith("metadata.")]:
        return listing
    if not others:
        return []
    if how_it_sees(reading.model_type()) == PATCHES and not reading.image_field:
        rivals = [path for path in tables if others[path] in _MAY_HOLD_IMAGES]
    else:  # As many texts as images may be their captions.
        rivals = tables if len(others) < len(images) else [*tables, *others]
    if rivals:
        raise CorpusError(
            f"The folder {folder} has both images, such as {images[0]}, and {rivals[0]}, and "
            f"either may be the corpus. Name the files to read, such as {folder / rivals[0]}; or, "
            "to read the images, move the other files out of the folder."
        )
    return []


def image_files(folder: Path, images: Sequence[Path], reading: Reading) -> Files:
    """`images` are relative to the folder."""
    files: Files = []
    for path, split in zip(images, _splits(images, reading), strict=True):
        subfolders = [name for name in path.parent.parts if name.lower() != split]
        fields = {"split": split, "label": "/".join(subfolders)}
        files.append((folder / path, {name: value for name, value in fields.items() if value}))
    return files


def refuse_unlisted(
    folder: Path,
    images: Sequence[Path],
    listing: Sequence[Path],
    reading: Reading,
    read: Callable[[Path, Reading], Iterator[Row]],
) -> None:
    """Each image must be named in a metadata file. Any field will do, since some name masks."""
    if reading.split:
        splits = zip(images, _splits(images, reading), strict=True)
        images = [path for path, split in splits if split in (None, reading.split)]
    listed, broken_rows = set[tuple[int, int] | None](), list[str]()
    for table in (folder / path for path in listing):
        for row in read(table, reading):
            if row.error:  # It will fail with its own reason.
                broken_rows.append(str(row.content))
            names = (text for text in _texts_in(row.content) if is_image(text.strip()))
            listed.update(_identity(typed_path(name, table.parent)) for name in names)
    unlisted = [
        path
        for path in images
        if _identity(folder / path) not in listed
        if not any(path.name in row for row in broken_rows)
    ]
    if unlisted:
        raise CorpusError(
            f"The folder {folder} has {count(len(unlisted), 'image')} that no metadata file lists, "
            f"such as {', '.join(map(str, unlisted[:5]))}. Give each a row, with its path from the "
            "metadata file's folder, or move it away; or, to read only the listed ones, name "
            f"{folder / listing[0]} as the corpus."
        )


def _splits(images: Sequence[Path], reading: Reading) -> list[str | None]:
    """By their folders alone: `test.jpg` is in no split."""
    return split_names([path.parent / "_" for path in images], reading)


def _texts_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        with suppress(SentenceError):
            value = parse_cell(value)
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every spelling of a file's path. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
