"""Images for a page: as SVG whose cells can be chosen, and as a gallery of small ones."""

import io
from base64 import b64encode
from collections.abc import Callable, Iterable
from typing import NamedTuple

from markupsafe import Markup
from PIL import Image

from attnflow.core.images.cells import corners, describe_cell
from attnflow.figures.images.overlay import ImageMap
from attnflow.figures.svg.elements import box, element, link, picture
from attnflow.helpers.text import printable

_LARGE, _SMALL, _GAP = 480, 168, 12  # In pixels.


def as_svg(shown: ImageMap, address_of: Callable[[int], str | None] = lambda cell: None) -> Markup:
    """Side by side. Pointing at a cell tells its place and score."""
    parts, left, height = [], 0, 0
    for number, original in enumerate(shown.pictures):
        drawn = shown.draw(number, _LARGE)
        size = {"width": drawn.width, "height": drawn.height}
        parts.append(element("image", x=left, y=0, href=_data_address(drawn), **size))  # type: ignore[arg-type]
        boxes = corners(shown.cells) * drawn.width / original.width
        # An overview of the whole image follows its tiles, and must not cover them.
        for cell in reversed((shown.cells["image"] == number).nonzero()[0].tolist()):
            x0, y0, x1, y1 = boxes[cell].tolist()
            score = "" if shown.scores is None else f": {shown.scores[cell]:.3g}"
            area = box(left + x0, y0, x1 - x0, y1 - y0, "transparent")
            tip = describe_cell(shown.cells[cell]) + score
            parts.append(link(address_of(cell), area, tip=tip, tabbed=False))
        left, height = left + drawn.width + _GAP, max(height, drawn.height)
    return picture(left - _GAP, height, "The image", parts)


def thumbnails(shown: ImageMap, longest: int) -> Markup:
    addresses = (_data_address(shown.draw(n, longest)) for n in range(len(shown.pictures)))
    return Markup().join(map(Markup('<img alt="" src="{}">').format, addresses))


class Exhibit(NamedTuple):
    """One sentence of a gallery."""

    shown: ImageMap
    name: str
    explained: str
    address: str  # Empty in a saved page.


def gallery(exhibits: Iterable[Exhibit]) -> Markup:
    """The style sheet shortens a long caption, and pointing at it shows it whole."""
    figures = []
    for shown, name, explained, address in exhibits:
        caption = Markup().join(
            Markup('<bdi title="{0}">{0}</bdi>').format(printable(line))
            for line in (name, explained)
            if line
        )
        images = thumbnails(shown, _SMALL)
        inner = Markup("<div>{}</div><figcaption>{}</figcaption>").format(images, caption)
        inner = Markup('<a href="{}">{}</a>').format(address, inner) if address else inner
        figures.append(Markup("<figure>{}</figure>").format(inner))
    return Markup('<div class="gallery">{}</div>').format(Markup().join(figures))


def _data_address(image: Image.Image) -> str:
    image.save(out := io.BytesIO(), "jpeg", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{b64encode(out.getvalue()).decode()}"
