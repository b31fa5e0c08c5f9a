"""The parts of a model that a knockout removes, or a patch replaces."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnflow.errors import SettingsError

EVERY_HEAD = -1
MLP = EVERY_POSITION = -1  # In a patch: in the place of a head, and of a position.
# The kinds of knockout, each with its default `--top`. A cut is removed whole.
KNOCKOUTS = {"route": 10, "cut": None, "heads": 5, "spans": 1}
CHOSEN_HEADS = "chosen-heads"  # The kind that removes the same heads in every sentence.


class Removal(NamedTuple):
    """Where the nodes are spans, so are an edge's query and key."""

    edges: NDArray[np.int64] = np.empty((0, 4), np.int64)  # rows of layer, head, query, key
    heads: NDArray[np.int64] = np.empty((0, 2), np.int64)  # rows of layer, head
    spans: tuple[int, ...] = ()  # No query reads their tokens, in any layer.


def parse_heads(given: Any, n_layers: int, n_heads: int) -> list[tuple[int, int]]:
    """Real heads, typed as LAYER.HEAD or given as pairs.

    >>> parse_heads("10.10, L9H9,10.1", 12, 12), parse_heads([(1, 0), "0.1"], 2, 2)
    ([(9, 9), (10, 1), (10, 10)], [(0, 1), (1, 0)])
    """
    found = set()
    listed = re.findall(r"[^,;\s]+", given) if isinstance(given, str) else given
    for each in (listed if isinstance(listed, Iterable) else [listed]) or [""]:
        # A float is no head: 9.10 would be 9.1.
        typed = ".".join(map(str, each)) if isinstance(each, tuple | list) else each
        match = isinstance(typed, str) and re.fullmatch(r"(?i)l?(\d{1,4})[.h](\d{1,4})", typed)
        if not (match and int(match[1]) < n_layers and int(match[2]) < n_heads):
            raise SettingsError(
                f"--heads lists LAYER.HEAD, from '0.0' to '{n_layers - 1}.{n_heads - 1}'; "
                f"not {each!r}."
            )
        found.add((int(match[1]), int(match[2])))
    return sorted(found)
