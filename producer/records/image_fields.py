"""Chooses, from a file's first rows, the fields that hold its images and the texts about them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attnflow.core.images.families import IMAGE_MODELS, MATCHING_MODELS, PROMPTS, how_it_sees
from attnflow.core.images.picture import is_pil_image
from attnflow.errors import CorpusError
from attnflow.producer.fields.nested import ABSENT, look_up, matching
from attnflow.producer.options import IMAGE_FIELDS, NO_IMAGES, Reading, plain_name
from attnflow.producer.readers.image_folders import is_image
from attnflow.producer.readers.row import Row
from attnflow.producer.records.from_rows import SAMPLE_ROWS
from attnflow.producer.records.placed_images import has_image_blocks

Sample = Sequence[Mapping[Any, Any]]
_LISTED = 40


class ImageFields(NamedTuple):
    images: list[str]  # Empty if the messages hold their own.
    texts: list[str]  # Empty under a --prompt, and for an image alone.
    mask: str | None


def choose_fields(sample: Sample, reading: Reading, label: str) -> ImageFields | None:
    """None if there are no images."""
    if reading.image_field == NO_IMAGES:
        return None
    names = [*dict.fromkeys(str(name) for content in sample for name in content)]
    if reading.image_field:
        images = [_named_field(name, names, sample, label) for name in reading.image_field]
    elif _has_usual_images(names, sample, reading):
        images = _usual_fields(names)[:1]
    else:
        _refuse_images_elsewhere(sample, reading, label)
        return None
    mask = _mask_field(names, reading)
    others = [name for name in names if name not in (*images, mask)]
    return ImageFields(images, [] if reading.prompt else _text_fields(names, others, reading), mask)


def with_fields(row: Row) -> Row:
    """A bare image becomes the field `image`."""
    return row._replace(content={"image": row.content}) if _is_loaded(row.content) else row


def failed_if_image_unread(row: Row, fields: Sequence[str]) -> Row:
    """The first rows decide which field has the images, but a row may have its own elsewhere."""
    if row.error or not isinstance(row.content, Mapping):
        return row
    own = [
        name
        for name, value in row.content.items()
        if plain_name(name) in IMAGE_FIELDS and _is_given(value)
    ]
    if own and {*own}.isdisjoint(fields):
        return row._replace(
            error=f"its field {own[0]!r} would not be read as an image. Name it with "
            f"--image-field, and have it in one of the first {SAMPLE_ROWS} rows"
        )
    return row


def _named_field(name: str, names: Sequence[str], sample: Sample, label: str) -> str:
    if matches := matching(name, names):
        return matches[0]
    if all(look_up(content, name) is ABSENT for content in sample):
        listed = ", ".join(map(repr, names[:_LISTED])) or "none"
        raise CorpusError(
            f"{label} has no field {name!r}; its fields are {listed}. Check --image-field."
        )
    return name


def _usual_fields(names: Sequence[str]) -> list[str]:
    return [name for usual in IMAGE_FIELDS for name in names if plain_name(name) == usual]


def _has_usual_images(names: Sequence[str], sample: Sample, reading: Reading) -> bool:
    """Bare images count for any model, so that one which cannot read them says so."""
    if names == ["image"] and _is_loaded(sample[0].get("image")):
        return True
    values = (value for content in sample for value in content.values())
    has_any = _usual_fields(names) or (reading.chat and any(map(has_image_blocks, values)))
    return bool(has_any and how_it_sees(reading.model_type()))


def _refuse_images_elsewhere(sample: Sample, reading: Reading, label: str) -> None:
    """A vision-language model would otherwise answer without them."""
    for name in dict.fromkeys(name for content in sample for name in content):
        given = [content[name] for content in sample if _is_given(content.get(name))]
        if given and all(map(_looks_like_image, given)) and how_it_sees(reading.model_type()):
            raise CorpusError(
                f"{label} seems to have images in its field {name!r}. Give --image-field "
                f"{str(name).strip()!r} to read them, or --image-field none to leave them out."
            )


def _mask_field(names: Sequence[str], reading: Reading) -> str | None:
    if not reading.evidence_field:
        return None
    if matches := matching(reading.evidence_field, names):
        return matches[0]
    raise CorpusError(f"There is no field {reading.evidence_field!r}; check --evidence-field.")


def _text_fields(names: Sequence[str], others: Sequence[str], reading: Reading) -> list[str]:
    """`others` are the fields that hold no image."""
    wanted, family = reading.text_field, reading.model_type()
    reads_text = family in MATCHING_MODELS or family not in IMAGE_MODELS
    if reads_text and not wanted:
        usual = (*reading.default_names, "conversations") if reading.chat else reading.default_names
        wanted = tuple(name for name in usual if matching(name, names))[:1]
    if others and not wanted and how_it_sees(family) == PROMPTS:
        raise CorpusError(
            f"No field is known to hold the text that goes with each image; the fields are "
            f"{', '.join(others[:_LISTED])}. Give --text-field, or a --prompt."
        )
    for name in wanted:
        if not matching(name, names):
            raise CorpusError(
                f"With images, --text-field is one of {', '.join(names[:_LISTED])}; not {name!r}."
            )
    return [matching(name, names)[0] for name in wanted]


def _is_given(value: Any) -> bool:
    if isinstance(value, str | bytes | list | tuple | dict):
        return bool(value)
    if isinstance(value, np.ndarray):
        return value.size > 0
    return not (value is None or isinstance(value, float))  # pandas has NaN for an empty cell.


def _is_loaded(value: Any) -> bool:
    return isinstance(value, Path) or is_pil_image(value)


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, Mapping):  # As Hugging Face's data sets hold one.
        is_file = value.keys() == {"bytes", "path"}
        return is_file and (not value["path"] or is_image(value["path"]))
    if isinstance(value, str | Path):
        return is_image(str(value).strip())
    return is_pil_image(value)
