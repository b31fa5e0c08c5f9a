"""A preflow: a flow whose nodes may hold more than they send on."""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import entry, kernel
from attnflow.flow.maxflow.bitsets import WORD, starts
from attnflow.flow.maxflow.search import Search, new_search
from attnflow.flow.simd.rows import add_to, clear
from attnflow.flow.simd.vectors import LANES, load, store, to_bits

# Excess below this part of the value is rounding error.
DUST = 1e-12


class Preflow(NamedTuple):
    """Edge arrays are (L, W, W) and node arrays (L + 1, W); W is T padded to whole vectors."""

    capacity: Floats
    flow: Floats
    excess: Floats
    search: Search
    # Work space: a number for each column, one for each listed row, and two sets.
    parts: Floats
    amounts: Floats
    pushing: Ints
    emptied: Ints


@entry
def new_preflow(n_layers: int, n_tokens: int) -> Preflow:
    width = -(-n_tokens // LANES) * LANES
    search = new_search(n_layers, width)
    return Preflow(
        np.zeros((n_layers, width, width)),
        np.zeros((n_layers, width, width)),
        np.zeros((n_layers + 1, width)),
        search,
        np.zeros(width),
        np.zeros(width),
        np.zeros_like(search.live[0]),
        np.zeros_like(search.live[0]),
    )


@kernel
def flood(state: Preflow) -> None:
    """Start afresh, with all of level 0 fed."""
    empty(state)
    for node in range(state.capacity.shape[1]):
        feed(state, node)


@kernel
def empty(state: Preflow) -> None:
    """Start afresh, with no node fed."""
    n_layers, width, _ = state.capacity.shape
    search = state.search
    clear(state.excess)
    clear(search.carrying)
    for layer in range(1, n_layers):
        for i in range(width):
            for word in range(search.roomy.shape[1]):
                roomy = 0
                for j in starts(word, width):
                    store(state.flow[layer, i], j, 0.0)
                    roomy |= to_bits(load(state.capacity[layer, i], j) > 0.0) << (j & 63)
                search.roomy[layer, word, i] = roomy
    for level in range(1, n_layers + 1):
        for word in range(search.live.shape[1]):
            search.live[level, word] = ~(-2 << (min(width - word * WORD, WORD) - 1))


@kernel
def feed(state: Preflow, node: int) -> None:
    """Fill the edges from a node of level 0. This opens no path, so stranded nodes stay so."""
    for j in range(0, state.capacity.shape[2], LANES):
        add_to(state.excess[1], j, load(state.capacity[0, node], j))
