"""The value of a maximum flow, by push-relabel (Goldberg and Tarjan 1988) in rounds.

A round groups the nodes by level and by distance to the sink, then lets the groups push, the
farthest first. A node spreads its excess over all its admissible edges in proportion to their
room, so every push is an operation on a whole row. Excess that cannot reach the sink stays where
it is: neither the value nor the cut needs it returned.

A round costs O(L T^2), and real heads take about ten. A node that keeps any excess has used up
its admissible edges and is farther away in the next round, so the rounds always end.
"""

from typing import NamedTuple

import numpy as np

from attnflow.arrays import Floats, Ints
from attnflow.flow import bitsets
from attnflow.flow.jit import entry, kernel
from attnflow.flow.rows import clear, row_sum
from attnflow.flow.search import AHEAD, BEHIND, LEVEL, Search, find_groups, new_search
from attnflow.flow.simd import LANES, load, minimum, some, splat, store, total, where

# Excess below this part of the value is rounding error.
DUST = 1e-12


class Preflow(NamedTuple):
    """Edge arrays are (L, T, W) and node arrays (L + 1, W); W is T padded to whole vectors."""

    capacity: Floats
    flow: Floats
    excess: Floats
    search: Search
    # Work space: one row, and two sets.
    parts: Floats
    pushing: Ints
    emptied: Ints


@entry
def new_preflow(n_layers: int, n_tokens: int) -> Preflow:
    width = -(-n_tokens // LANES) * LANES
    search = new_search(n_layers, n_tokens)
    return Preflow(
        np.zeros((n_layers, n_tokens, width)),
        np.zeros((n_layers, n_tokens, width)),
        np.zeros((n_layers + 1, width)),
        search,
        np.zeros(width),
        np.zeros_like(search.live[0]),
        np.zeros_like(search.live[0]),
    )


@entry
def push_relabel(state: Preflow) -> float:
    """Push on what has been fed until the preflow is a maximum one, and return its value."""
    while True:
        n_groups = find_groups(state.search)
        value = row_sum(state.excess[-1])
        if not _any_active(state, DUST * value):
            return value
        for group in range(n_groups - 1, 0, -1):
            level = state.search.groups[group, LEVEL]
            ahead, behind = state.search.groups[group, AHEAD], state.search.groups[group, BEHIND]
            if ahead >= 0 and _find_pushing(state, level, group):
                _push_forward(state, level, state.search.members[ahead])
            if behind >= 0 and _find_pushing(state, level, group):
                _push_back(state, level, state.search.members[behind])


@kernel
def flood(state: Preflow) -> None:
    """Start afresh, with all of level 0 fed."""
    empty(state)
    for node in range(state.capacity.shape[1]):
        feed(state, node)


@kernel
def empty(state: Preflow) -> None:
    """Start afresh, with no node fed."""
    n_layers, n_tokens, width = state.capacity.shape
    search = state.search
    clear(state.excess)
    clear(search.roomy)
    clear(search.carrying)
    for layer in range(1, n_layers):
        for i in range(n_tokens):
            for j in range(0, width, LANES):
                store(state.flow[layer, i], j, 0.0)
                bitsets.add(search.roomy[layer, i], j, load(state.capacity[layer, i], j) > 0.0)
    for level in range(1, n_layers + 1):
        for i in range(n_tokens):
            bitsets.add_one(search.live[level], i)


@kernel
def feed(state: Preflow, node: int) -> None:
    """Fill the edges from a node of level 0. This opens no path, so stranded nodes stay so."""
    for j in range(0, state.capacity.shape[2], LANES):
        store(state.excess[1], j, load(state.excess[1], j) + load(state.capacity[0, node], j))


@kernel
def _any_active(state: Preflow, dust: float) -> bool:
    for level in range(1, len(state.capacity)):
        excess, live = state.excess[level], state.search.live[level]
        for j in range(0, len(excess), LANES):
            if some(bitsets.has(live, j) & (load(excess, j) > dust)):
                return True
    return False


@kernel
def _find_pushing(state: Preflow, level: int, group: int) -> bool:
    """Set `state.pushing` to a group's nodes with excess. Returns whether there are any."""
    excess, members = state.excess[level], state.search.members[group]
    clear(state.pushing)
    for j in range(0, len(excess), LANES):
        bitsets.add(state.pushing, j, bitsets.has(members, j) & (load(excess, j) > 0.0))
    return bitsets.overlap(state.pushing, members)


@kernel
def _push_forward(state: Preflow, level: int, heads: Ints) -> None:
    """Push excess to a group of the next level."""
    search, excess, gained = state.search, state.excess[level], state.excess[level + 1]
    start, stop = bitsets.span(heads)
    chosen = state.parts
    for j in range(start, stop, LANES):
        store(chosen, j, where(bitsets.has(heads, j), 1.0, 0.0))
    for index in range(bitsets.list_nodes(state.pushing, search.listed)):
        i = search.listed[index]
        roomy, carrying = search.roomy[level, i], search.carrying[level, i]
        if not bitsets.overlap(roomy, heads):
            continue
        capacity, flow, rooms = state.capacity[level, i], state.flow[level, i], splat(0.0)
        for j in range(start, stop, LANES):
            rooms += (load(capacity, j) - load(flow, j)) * load(chosen, j)
        room = total(rooms)
        part = min(excess[i] / room, 1.0)
        for j in range(start, stop, LANES):
            limit, old = load(capacity, j), load(flow, j)
            pushed = (limit - old) * load(chosen, j) * part
            store(flow, j, minimum(old + pushed, limit))
            store(gained, j, load(gained, j) + pushed)
        excess[i] = max(excess[i] - room, 0.0)
        for word in range(len(heads)):
            carrying[word] |= roomy[word] & heads[word]
            roomy[word] &= ~heads[word] if part == 1 else -1


@kernel
def _push_back(state: Preflow, level: int, tails: Ints) -> None:
    """Return excess to a group of the level before, from all the pushing nodes at once."""
    search, excess, parts = state.search, state.excess[level], state.parts
    flows, roomy, carrying = (
        state.flow[level - 1],
        search.roomy[level - 1],
        search.carrying[level - 1],
    )
    start, stop = bitsets.span(state.pushing)
    count = 0
    for index in range(bitsets.list_nodes(tails, search.listed)):
        search.listed[count] = search.listed[index]
        count += bitsets.overlap(carrying[search.listed[index]], state.pushing)
    clear(state.emptied)
    for j in range(start, stop, LANES):
        received = splat(0.0)
        for index in range(count):
            received += load(flows[search.listed[index]], j)
        pushing, held = bitsets.has(state.pushing, j), load(excess, j)
        part = where(pushing, where(held < received, held / received, 1.0), 0.0)
        store(parts, j, part)
        store(excess, j, held - where(pushing, minimum(held, received), 0.0))
        bitsets.add(state.emptied, j, part == 1.0)
    for index in range(count):
        i, gained = search.listed[index], splat(0.0)
        for j in range(start, stop, LANES):
            returned = load(flows[i], j) * load(parts, j)
            store(flows[i], j, load(flows[i], j) - returned)
            gained += returned
        state.excess[level - 1, i] += total(gained)
        for word in range(len(tails)):
            roomy[i, word] |= carrying[i, word] & state.pushing[word]
            carrying[i, word] &= ~state.emptied[word]
