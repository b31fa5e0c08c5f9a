"""An image of a corpus: where it is, how to tell that it is still the same, and its pixels.

Every function here raises `SentenceError` with the reason why an image cannot be used.
"""

import hashlib
import io
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, TypeGuard

import numpy as np

from attnflow.errors import SentenceError, first_line

if TYPE_CHECKING:  # Text alone needs no Pillow.
    from PIL import Image

# Most of a camera's raw files open as a TIFF, which gives only their small preview.
_RAW = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef")
# Files of the last three lines cannot be read. They are still images, so each fails with a reason.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".psd", ".tga", ".exr", ".dcm"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
    *_RAW,
)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
MOST_PIXELS, MOST_BYTES = 80_000_000, 200 << 20
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # As Python keeps a byte that it cannot decode.
_ORIENTATION = 0x0112  # Its EXIF tag.
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


class Picture(NamedTuple):
    path: str | None  # Absolute. None if the corpus held the image itself.
    digest: str  # The SHA-256 of its bytes.
    width: int  # Upright, after any EXIF rotation.
    height: int
    content: bytes | None = None  # Only where there is no `path`.
    char_start: int = 0  # Where its name stands in its record's text.
    char_end: int = 0

    @classmethod
    def of(cls, source: Path | bytes) -> Self:
        """Its pixels are not decoded yet."""
        path = str(source.absolute()) if isinstance(source, Path) else None
        data = _read(source) if isinstance(source, Path) else source
        with _opened(data, path) as image:
            turned = image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
            # Pillow gives a TIFF its upright size already.
            size = image.size[::-1] if turned and image.format != "TIFF" else image.size
        return cls(path, hashlib.sha256(data).hexdigest(), size[0], size[1], None if path else data)

    @property
    def key(self) -> int:
        """The `id` of its tokens. It is never 0, which stands for a made-up image."""
        return int(self.digest[:8], 16) >> 1 or 1

    def pixels(self, at_least: int | None = None) -> "Image.Image":
        """Upright, in 8-bit RGB. With `at_least`, a large JPEG is decoded at a smaller size."""
        from PIL import ImageOps

        data = self.content or _read(Path(self.path or ""))
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise SentenceError(
                f"{_named(self.path)} has changed since the run read it; restore it, or start a "
                "new run"
            )
        with _opened(data, self.path) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            return as_rgb(ImageOps.exif_transpose(image))


def is_pil_image(value: object) -> "TypeGuard[Image.Image]":
    """Without importing Pillow: whoever made such an image has done so."""
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_rgb(image: "Image.Image") -> "Image.Image":
    """Pillow's own conversion would clip 16 bits to white, and show what transparency hides."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not from 0 to {white}; scale it to 8 or 16 bits")
        if image.mode == "I" and values.max() <= 255:
            raise ValueError("its 32-bit values may be of 8 bits or of 16; save it in either")
        image = Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        white_page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_page, image.convert("RGBA"))
    return image.convert("RGB")


def as_png(image: "Image.Image") -> bytes:
    from PIL import ImageOps

    if image.width * image.height > MOST_PIXELS:
        raise SentenceError(f"its image has over {MOST_PIXELS:,} pixels; shrink it")
    try:
        as_rgb(ImageOps.exif_transpose(image)).save(out := io.BytesIO(), "png", compress_level=1)
    except (OSError, ValueError, SyntaxError) as error:
        raise SentenceError(f"its image cannot be decoded: {first_line(error)}") from None
    return out.getvalue()


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # A pipe could block for ever.
            raise SentenceError(f"{_named(str(path))} is missing")
        if _SURROGATE.search(str(path.absolute())):  # No database could store its path.
            raise SentenceError(f"{_named(str(path))} has a path that is not UTF-8; rename it")
        if path.suffix.lower() in _RAW:
            raise SentenceError(f"{_named(str(path))} is a camera's raw file; export it as a JPEG")
        if path.stat().st_size > MOST_BYTES:
            raise SentenceError(f"{_named(str(path))} is over {MOST_BYTES >> 20} MiB; shrink it")
        return path.read_bytes()
    except OSError as error:
        raise SentenceError(f"{_named(str(path))} cannot be read: {error.strerror}") from None


@contextmanager
def _opened(data: bytes, path: str | None) -> Iterator["Image.Image"]:
    from PIL import Image, UnidentifiedImageError

    name, too_large = _named(path), f"has over {MOST_PIXELS:,} pixels; shrink it"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise SentenceError(f"{name} {too_large}")
        if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: with a preview.
            raise SentenceError(f"{name} has several frames or pages; save the one that is meant")
        yield image
    except Image.DecompressionBombError:
        raise SentenceError(f"{name} {too_large}") from None
    except UnidentifiedImageError:
        raise SentenceError(
            f"{name} is damaged, or not one of {', '.join(_FORMATS)}; save it as one of those"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise SentenceError(f"{name} cannot be decoded: {first_line(error)}") from None


def _named(path: str | None) -> str:
    return f"its image {_SURROGATE.sub('?', path)}" if path else "its image"


class Shown(NamedTuple):
    pictures: Mapping[int, Picture]  # By key.
    options: tuple[str, ...]  # For the model's processor.


SHOWN: ContextVar[Shown] = ContextVar("shown", default=Shown({}, ()))  # noqa: B039


@contextmanager
def showing(pictures: Iterable[Picture], options: Sequence[str]) -> Iterator[None]:
    """Within the block, a model finds the image behind each of these pictures' tokens.

    Tokens hold only a key, so pixels stay out of batches, and out of the broker.
    """
    by_key: dict[int, Picture] = {}
    for picture in pictures:
        if by_key.setdefault(picture.key, picture).digest != picture.digest:
            raise SentenceError("two of its images have the same short hash; save either again")
    token = SHOWN.set(Shown(by_key, tuple(options)))
    try:
        yield
    finally:
        SHOWN.reset(token)
