"""A preflow: a flow whose nodes may hold more than they send on."""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.flow.jit import entry, kernel
from attnflow.flow.maxflow import bitsets
from attnflow.flow.maxflow.bitsets import WORD, starts
from attnflow.flow.maxflow.search import Search, new_search
from attnflow.flow.simd.rows import add_to, clear, padded
from attnflow.flow.simd.vectors import (
    LANES,
    greatest,
    load,
    load_some,
    maximum,
    splat,
    to_bits,
    total,
    where,
)

# Excess below this part of the value is rounding error.
DUST = 1e-12


class Preflow(NamedTuple):
    """Edge arrays are (L, T, T). Node arrays are (L + 1, W), where W is T in whole vectors."""

    capacity: Floats  # only read
    flow: Floats  # never cleared: an entry counts only while `search.carrying` has its edge
    excess: Floats
    ends: Floats  # 1 for each target in the last level
    # No flow comes back through the last layer, so each tail's edges to the targets count as one.
    outlets: Floats  # their capacity; what has passed is the last level's `excess`
    edges: Ints  # [layer, word, node]: the set that a node has any capacity to
    search: Search
    pushing: Ints  # work space: a set


@entry
def new_preflow(flow: Floats) -> Preflow:
    """Work space for `on_network`, around an edge array that it will overwrite."""
    n_layers, width = len(flow), padded(flow.shape[1])
    search = new_search(n_layers, width)
    excess, edges = np.zeros((n_layers + 1, width)), np.zeros_like(search.roomy)
    ends, outlets = np.zeros(width), np.zeros(width)
    return Preflow(flow, flow, excess, ends, outlets, edges, search, np.zeros_like(search.found))


@entry
def on_network(spare: Preflow, capacity: Floats) -> Preflow:
    """`survey` comes next."""
    return Preflow(capacity, *spare[1:])


@kernel
def survey(state: Preflow, targets: Bools) -> float:
    """Note the edges and ends. Returns the largest capacity: infinity if one is negative or NaN."""
    capacity, _, _, ends, outlets, edges, _, _ = state
    n_layers, n_tokens, _ = capacity.shape
    largest = splat(0.0)
    for layer in range(n_layers):
        for i in range(n_tokens):
            most = splat(0.0)
            for word in range(edges.shape[1]):
                heads = 0
                for j in starts(word, n_tokens):
                    amount = load_some(capacity[layer, i], j, n_tokens - j)
                    heads |= to_bits(amount > 0.0) << (j & 63)
                    most = maximum(most, where(amount >= 0.0, amount, np.inf))
                edges[layer, word, i] = heads
            largest = maximum(largest, most)
    for j in range(n_tokens):
        ends[j] = targets[j]
    for i in range(n_tokens):
        outlet = splat(0.0)
        for j in range(0, n_tokens, LANES):
            outlet += load_some(capacity[-1, i], j, n_tokens - j) * load(ends, j)
        outlets[i] = total(outlet)
    return float(greatest(largest))


@kernel
def flood(state: Preflow) -> None:
    """Start afresh, with all of level 0 fed."""
    empty(state)
    for node in range(state.capacity.shape[1]):
        feed(state, node)


@kernel
def empty(state: Preflow) -> None:
    """Start afresh, with no node fed."""
    search = state.search
    clear(state.excess)
    clear(search.carrying)
    for index in range(state.edges.size):
        search.roomy.flat[index] = state.edges.flat[index]
    for level in range(1, len(search.live)):
        for word in range(search.live.shape[1]):
            search.live[level, word] = ~(-2 << (min(state.flow.shape[1] - word * WORD, WORD) - 1))
    bitsets.above(state.ends, 0.0, search.live[-1], search.live[-1])


@kernel
def feed(state: Preflow, node: int) -> None:
    """Fill the edges from a node of level 0. This opens no path, so stranded nodes stay so."""
    row = state.capacity[0, node]
    if len(state.capacity) == 1:
        state.excess[1, node] = state.outlets[node]
        return
    for j in range(0, len(row), LANES):
        add_to(state.excess[1], j, load_some(row, j, len(row) - j))
