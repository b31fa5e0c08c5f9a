"""Reads the images of a file's rows, and names them in the text before the records are built."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from attnflow.core.images.cells import IMAGE_WORD
from attnflow.core.images.families import how_it_sees
from attnflow.core.text.records import Record
from attnflow.errors import CorpusError, SentenceError
from attnflow.helpers.checks import flag
from attnflow.producer.fields.nested import ABSENT, look_up, matching
from attnflow.producer.fields.prompt import Prompt
from attnflow.producer.options import Reading
from attnflow.producer.readers.files import source_name
from attnflow.producer.readers.image_folders import typed_path
from attnflow.producer.readers.row import Row
from attnflow.producer.records.from_rows import SAMPLE_ROWS, to_records
from attnflow.producer.records.image_fields import (
    ImageFields,
    choose_fields,
    failed_if_image_unread,
    with_fields,
)
from attnflow.producer.records.placed_images import Images, located

_ONLY_FOR_TEXT = ("pair_field", "target_field", "spans_field", "shuffle_words")


def records_with_images(
    rows: Iterator[Row], path: Path | None, reading: Reading, shared: Mapping[str, Any]
) -> Iterator[list[Record]]:
    """As `to_records`, which is all that a file without images needs."""
    source = source_name(path) if path else None
    sample = [*map(with_fields, islice(rows, SAMPLE_ROWS))]
    contents = [row.content for row in sample if isinstance(row.content, Mapping)]
    fields = choose_fields(contents, reading, source or "The corpus")
    rows = chain(sample, map(with_fields, rows) if fields else rows)
    # Unless the sample has images, only rows after it can have unread ones.
    may_miss_images = fields or (contents and len(sample) == SAMPLE_ROWS)
    if may_miss_images and not reading.image_field and how_it_sees(reading.model_type()):
        rows = (failed_if_image_unread(row, fields.images if fields else ()) for row in rows)
    if fields is None:
        yield from to_records(rows, source, reading, shared)
        return
    reading.sources_of_images.add(str(path and path.parent))
    placer = _Placer(fields, path.parent if path else Path(), reading)
    placed, again = tee(map(placer.row, rows))
    for records, row in zip(to_records(placed, source, placer.reading, shared), again, strict=True):
        yield [placer.finish(record, row) for record in records]


class _Placer:
    def __init__(self, fields: ImageFields, folder: Path, reading: Reading) -> None:
        if given := [name for name in _ONLY_FOR_TEXT if getattr(reading, name)]:
            raise CorpusError(f"{flag(given[0])} is for text alone, and this corpus has images.")
        self._fields, self._texts, self._mask = fields
        self._folder = folder
        self.reading = copy(reading)  # It shares what is found while reading.
        self.reading.evidence_field = None
        if reading.prompt:
            self.reading.prompt = _prompt_with(fields.images, reading.prompt)
        else:
            self.reading.text_field = tuple(fields.texts or fields.images[:1])

    def row(self, row: Row) -> Row:
        if row.error or not isinstance(row.content, Mapping):
            return row
        content, images = dict(row.content), Images(self._folder)
        given = {name: _value(content, name) for name in self._fields}
        for name in self._fields:  # A path stays among the metadata.
            content[name] = given[name] if isinstance(given[name], str) else None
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
            record = record._replace(evidence=str(typed_path(mask, self._folder)))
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
