"""Drawing a chart only once, while a reader moves between the pages that show it.

A chart takes 0.05 to 0.3 s. Its links carry the page's choices, so they change with every click
even where the picture does not. It is therefore kept with numbers in place of its addresses.
"""

import pickle
import re
from functools import lru_cache

from markupsafe import Markup

from attnflow.figures.charts.chart import Chart
from attnflow.figures.charts.on_page import as_svg
from attnflow.figures.svg.elements import WHOLE_LABELS, escaped

_KEPT = 64
# No label can hold this, since its quotation marks would be escaped.
_NUMBERED_LINK = re.compile(r'<a href="(\d+)"')


def recent_svg(chart: Chart) -> Markup:
    """What `as_svg` gives."""
    addresses: list[str] = []

    def numbered(address: str | None) -> str | None:
        if not address:
            return None
        addresses.append(address)
        return str(len(addresses) - 1)

    def addressed(link: re.Match[str]) -> str:
        return f'<a href="{escaped(addresses[int(link[1])])}"'

    # A chart holds lists and arrays, so it cannot be a key until it is pickled.
    drawn = _draw(pickle.dumps(chart.relinked(numbered)), WHOLE_LABELS.get())
    return Markup(_NUMBERED_LINK.sub(addressed, drawn))


@lru_cache(maxsize=_KEPT)
def _draw(pickled: bytes, whole_labels: bool) -> str:
    """`whole_labels` is only a part of the key: the drawing reads it from the context."""
    return str(as_svg(pickle.loads(pickled)))
