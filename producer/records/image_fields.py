"""Finds the images of a file's rows, and names them in the text before the records are built."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from copy import copy
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from PIL import Image

from attnflow.core.images.cells import IMAGE_WORD
from attnflow.core.images.families import IMAGE_MODELS, MATCHING_MODELS, PROMPTS, how_it_sees
from attnflow.core.text.records import Record
from attnflow.errors import CorpusError, SentenceError
from attnflow.helpers.checks import flag
from attnflow.helpers.text import count
from attnflow.producer.fields.nested import ABSENT, look_up, matching
from attnflow.producer.fields.prompt import Prompt
from attnflow.producer.options import Reading
from attnflow.producer.readers.files import source_name
from attnflow.producer.readers.image_folders import images_below
from attnflow.producer.readers.row import Row
from attnflow.producer.records.from_rows import to_records
from attnflow.producer.records.placed_images import Images, has_image_blocks, located

_USUAL = ("image", "images", "file_name", "file_names", "img", "image_path")
_NONE, _SAMPLE_ROWS = ("none",), 100
_ONLY_FOR_TEXT = ("pair_field", "target_field", "spans_field", "shuffle_words")


def records_with_images(
    rows: Iterator[Row], path: Path | None, reading: Reading, shared: Mapping[str, Any]
) -> Iterator[list[Record]]:
    """As `to_records`, which is all that a file without images needs."""
    source = source_name(path) if path else None
    sample = [*map(_with_fields, islice(rows, _SAMPLE_ROWS))]
    contents = [row.content for row in sample if isinstance(row.content, Mapping)]
    fields = _image_fields(contents, reading, source or "The corpus")
    if not reading.image_field:
        sample = [_failed_if_image_unread(row, fields or (), reading) for row in sample]
        rows = (_failed_if_image_unread(row, fields or (), reading) for row in rows)
    if fields is None:
        yield from to_records(chain(sample, rows), source, reading, shared)
        return
    reading.sources_of_images.add(str(path and path.parent))
    placer = _Placer(contents, fields, path.parent if path else Path(), reading)
    placed, again = tee(map(placer.row, chain(sample, map(_with_fields, rows))))
    unlisted = images_below(path.parent) if path and path.stem.lower() == "metadata" else set()
    for records, row in zip(to_records(placed, source, placer.reading, shared), again, strict=True):
        unlisted -= {os.path.normpath(each.path or "") for each in (row.images or {}).values()}
        yield [placer.finish(record, row) for record in records]
    if unlisted:
        reading.warn(
            f"{source} gives no usable row for {count(len(unlisted), 'image')} in its folder, such "
            f"as {min(unlisted)}. Only listed images are read."
        )


def _with_fields(row: Row) -> Row:
    return row._replace(content={"image": row.content}) if _is_loaded(row.content) else row


def _failed_if_image_unread(row: Row, fields: Sequence[str], reading: Reading) -> Row:
    """The first rows decide which field has the images, but a row may have its own elsewhere."""
    if row.error or not isinstance(row.content, Mapping):
        return row
    own = [
        name
        for name, value in row.content.items()
        if str(name).lower() in _USUAL and _is_given(value)
    ]
    if own and {*own}.isdisjoint(fields) and how_it_sees(reading.model_type()):
        return row._replace(
            error=f"its field {own[0]!r} would not be read as an image. Name it with "
            f"--image-field, and have it in one of the first {_SAMPLE_ROWS} rows"
        )
    return row


def _is_given(value: Any) -> bool:
    return not (
        value is None or isinstance(value, float) or (isinstance(value, Sized) and not len(value))
    )


def _is_loaded(value: Any) -> bool:
    return isinstance(value, Image.Image | Path)


def _image_fields(
    contents: Sequence[Mapping[Any, Any]], reading: Reading, label: str
) -> list[str] | None:
    """None if there are no images. There are no fields if the messages hold their own."""
    names = [*dict.fromkeys(str(name) for content in contents for name in content)]
    if reading.image_field == _NONE:
        return None
    for name in reading.image_field:
        if not matching(name, names) and all(look_up(each, name) is ABSENT for each in contents):
            listed = ", ".join(map(repr, names[:40])) or "none"
            raise CorpusError(
                f"{label} has no field {name!r}; its fields are {listed}. Check --image-field."
            )
    if reading.image_field:
        return [next(iter(matching(name, names)), name) for name in reading.image_field]
    usual = [name for each in _USUAL for name in matching(each, names)][:1]
    if names == ["image"] and _is_loaded(contents[0]["image"]):
        return usual
    in_messages = reading.chat and any(has_image_blocks(x) for c in contents for x in c.values())
    return usual if (usual or in_messages) and how_it_sees(reading.model_type()) else None


class _Placer:
    def __init__(
        self, sample: Sequence[Mapping[Any, Any]], fields: list[str], folder: Path, reading: Reading
    ) -> None:
        if given := [name for name in _ONLY_FOR_TEXT if getattr(reading, name)]:
            raise CorpusError(f"{flag(given[0])} is for text alone, and this corpus has images.")
        self._fields, self._folder = fields, folder
        names = [*dict.fromkeys(str(name) for content in sample for name in content)]
        self._mask = reading.evidence_field and next(
            iter(matching(reading.evidence_field, names)), None
        )
        if reading.evidence_field and not self._mask:
            raise CorpusError(
                f"There is no field {reading.evidence_field!r}; check --evidence-field."
            )
        self.reading = copy(reading)  # It shares what is found while reading.
        self.reading.evidence_field, self._texts = None, list[str]()
        if reading.prompt:
            self.reading.prompt = _prompt_with(fields, reading.prompt)
            return
        wanted = reading.text_field
        family = reading.model_type()
        reads_text = family in MATCHING_MODELS or family not in IMAGE_MODELS
        if not wanted and reads_text:
            usual = (*reading.default_names, *["conversations"] * reading.chat)
            wanted = tuple(name for name in usual if matching(name, names))[:1]
        others = [name for name in names if name not in (*fields, self._mask)]
        if others and not wanted and how_it_sees(family) == PROMPTS:
            raise CorpusError(
                f"No field is known to hold the text that goes with each image; the fields are "
                f"{', '.join(others[:40])}. Give --text-field, or a --prompt."
            )
        for name in wanted:
            if not matching(name, names):
                raise CorpusError(
                    f"With images, --text-field is one of {', '.join(names[:40])}; not {name!r}."
                )
        self._texts = [matching(name, names)[0] for name in wanted]
        self.reading.text_field = tuple(self._texts or fields[:1])

    def row(self, row: Row) -> Row:
        if row.error or not isinstance(row.content, Mapping):
            return row
        content, images = dict(row.content), Images(self._folder)
        given = {name: _value(content, name) for name in self._fields}
        for name in self._fields:  # A path stays among the metadata.
            content[name] = given[name] if isinstance(given[name], str) else ""
        try:
            names = {name: images.add(value) for name, value in given.items()}
            every = [*chain.from_iterable(names.values())]
            if self.reading.prompt:
                content |= names
            elif self._texts:
                content |= {name: images.place(content.get(name), every) for name in self._texts}
            else:
                content[self._fields[0]] = "\n".join(every)
            if not (images.by_name or self._texts):
                raise SentenceError("it has no image")
        except SentenceError as fault:
            return row._replace(content=content, image_fault=str(fault))
        return row._replace(content=content, images=images.by_name)

    def finish(self, record: Record, row: Row) -> Record:
        if row.image_fault:
            return record._replace(error=row.image_fault)
        if self._mask and not record.error:
            mask = row.content.get(self._mask)
            if not (mask and isinstance(mask, str)):
                return record._replace(error=f"its {self._mask} is not the path of a mask")
            record = record._replace(evidence=str(self._folder / mask))
        return located(record, row.images or {})


def _value(content: Mapping[str, Any], name: str) -> Any:
    found = content[name] if name in content else look_up(content, name)
    return None if found is ABSENT else found


def _prompt_with(fields: Sequence[str], prompt: str) -> str:
    """Each field that the prompt does not name goes in the place of an `<image>`, or first."""
    named = Prompt(prompt, may_be_fixed=True).fields
    for name in reversed([name for name in fields if not matching(name, named)]):
        before, marker, after = prompt.rpartition(IMAGE_WORD)
        prompt = f"{before}{{{name}}}{after}" if marker else f"{{{name}}}\n{prompt}"
    return prompt
