"""The options of a sentence's picture: its panels, layers, size and title."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from attnflow.core.options.declaring import option, take
from attnflow.errors import SettingsError
from attnflow.helpers.checks import natural, some_of

PANELS = ("image", "text", "answer", "matrices", "network", "heads", "real-heads")
_MOST_INCHES, _MOST_LAYERS = 100, 1000


def _layers(name: str, value: Any) -> tuple[int, ...]:
    """
    >>> _layers("", "7, 0-2"), _layers("", range(2)), _layers("", 3)
    ((0, 1, 2, 7), (0, 1), (3,))
    """
    parts = value.split(",") if isinstance(value, str) else value
    found: set[int] = set()
    for part in (parts if isinstance(parts, Iterable) else [parts]) or [""]:
        ends: Any = [*map(natural, str(part).split("-", 1))]
        if None in ends or not ends[0] <= ends[-1] < _MOST_LAYERS:
            raise SettingsError(f"--layers is a list such as 0,3,10-12; not {value!r}.")
        found |= {*range(ends[0], ends[-1] + 1)}
    return tuple(sorted(found))


def inches(name: str, value: Any) -> tuple[float, float]:
    try:
        width, height = map(float, re.split("[xX,]", value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        width = height = 0
    if not (1 <= width <= _MOST_INCHES and 1 <= height <= _MOST_INCHES):
        raise SettingsError(
            f"--size is width by height, from 1 to {_MOST_INCHES} inches, as 6.5x4; not {value!r}."
        )
    return width, height


@dataclass(frozen=True)
class Design:
    panels: tuple[str, ...] | None = option(
        None, partial(some_of, choices=PANELS), f"Some of {', '.join(PANELS)}.", metavar="A,B"
    )
    layers: tuple[int, ...] | None = option(
        None,
        _layers,
        "The layers to draw.  [default: all, or six if there are over 12]",
        metavar="0,3,10-12",
    )
    size: tuple[float, float] | None = option(None, inches, "The size in inches.", metavar="WxH")
    title: str | None = option(
        None,
        lambda _, value: str(value),
        "The title. An empty one also removes the headings.",
        metavar="TEXT",
    )

    @classmethod
    def of(cls, **given: Any) -> Self:
        return cls(**take(cls, given))
