"""Attention that a knockout sets to zero."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

EVERY_HEAD = -1
# The kinds of knockout, each with its default `--top`. A cut is removed whole.
KNOCKOUTS = {"route": 10, "cut": None, "heads": 5, "spans": 1}


class Removal(NamedTuple):
    """Where the nodes are spans, so are an edge's query and key."""

    edges: NDArray[np.int64] = np.empty((0, 4), np.int64)  # rows of layer, head, query, key
    heads: NDArray[np.int64] = np.empty((0, 2), np.int64)  # rows of layer, head
    spans: tuple[int, ...] = ()  # No query reads their tokens, in any layer.
