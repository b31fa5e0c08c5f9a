"""The value of a maximum flow, by push-relabel (Goldberg and Tarjan 1988) in rounds.

A round groups the nodes by level and by distance to the sink, then lets the groups push, the
farthest first. A node spreads its excess over all its admissible edges in proportion to their
room, so every push is an operation on a whole row. Excess that cannot reach the sink stays where
it is: neither the value nor the cut needs it returned.

A round costs O(L T^2), and real heads take about ten. A node that keeps any excess has used up
its admissible edges and is farther away in the next round, so the rounds always end.
"""

from typing import Any, NamedTuple

import numpy as np

from attnflow.arrays import Floats, Ints
from attnflow.flow import bitsets
from attnflow.flow.bitsets import WORD
from attnflow.flow.jit import entry, kernel
from attnflow.flow.rows import add_to, clear, row_sum
from attnflow.flow.search import AHEAD, BEHIND, LEVEL, Search, find_groups, new_search
from attnflow.flow.simd import LANES, from_bits, load, minimum, some, store, to_bits, where
from attnflow.flow.tiles import (
    by_column,
    by_row,
    column_sums,
    gather,
    load_tile,
    row_sums,
    store_tile,
)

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


@entry
def push_relabel(state: Preflow) -> float:
    """Push on what has been fed until the preflow is a maximum one, and return its value."""
    if _has_sets_of_one_word(state):  # LLVM compiles this branch with no loops over words.
        return _push_in_rounds(state)
    return _push_in_rounds(state)


@kernel
def _has_sets_of_one_word(state: Preflow) -> bool:
    roomy, carrying, live, _, members, unseen, _, found, _ = state.search
    return (
        roomy.shape[1] == 1
        and carrying.shape[1] == 1
        and live.shape[1] == 1
        and members.shape[1] == 1
        and unseen.shape[1] == 1
        and len(found) == 1
        and len(state.pushing) == 1
        and len(state.emptied) == 1
    )


@kernel
def _push_in_rounds(state: Preflow) -> float:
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
    n_layers, width, _ = state.capacity.shape
    search = state.search
    clear(state.excess)
    clear(search.carrying)
    for layer in range(1, n_layers):
        for i in range(width):
            for word in range(search.roomy.shape[1]):
                roomy = 0
                for j in range(word * WORD, min(width, (word + 1) * WORD), LANES):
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
def _list_rows(state: Preflow, sets: Ints, nodes: Ints, among: Ints) -> int:
    """List those of `among` whose set overlaps `nodes`, and return their number.

    The list is filled up to whole tiles with repeats of its last node.
    """
    listed = state.search.listed
    if not bitsets.meeting(sets, nodes, among, state.search.found):
        return 0
    count = bitsets.list_nodes(state.search.found, listed)
    for extra in range(LANES - 1):
        listed[count + extra] = listed[count - 1]
    return count


@kernel
def _tile_of(state: Preflow, index: int, count: int) -> Any:
    """Four listed rows, and a vector that is 0 for the repeats among them and else 1."""
    listed = state.search.listed
    rows = (listed[index], listed[index + 1], listed[index + 2], listed[index + 3])
    return rows, where(from_bits(~(-1 << min(count - index, LANES))), 1.0, 0.0)


@kernel
def _push_forward(state: Preflow, level: int, heads: Ints) -> None:
    """Push excess to a group of the next level."""
    search, excess, gained = state.search, state.excess[level], state.excess[level + 1]
    capacity, flow, chosen = state.capacity[level], state.flow[level], state.parts
    count = _list_rows(state, search.roomy[level], heads, state.pushing)
    start, stop = bitsets.span(heads)
    for j in range(start, stop, LANES):
        store(chosen, j, where(bitsets.has(heads, j), 1.0, 0.0))
    for index in range(0, count, LANES):
        (rows, real), rooms = _tile_of(state, index, count), by_row(0.0)
        for j in range(start, stop, LANES):
            room = load_tile(capacity, rows, j) - load_tile(flow, rows, j)
            rooms += room * by_column(load(chosen, j))
        store(state.amounts, index, row_sums(rooms))
        part = by_row(minimum(gather(excess, rows) / row_sums(rooms), 1.0) * real)
        for j in range(start, stop, LANES):
            limit, old = load_tile(capacity, rows, j), load_tile(flow, rows, j)
            pushed = (limit - old) * by_column(load(chosen, j)) * part
            store_tile(flow, rows, j, minimum(old + pushed, limit))
            add_to(gained, j, column_sums(pushed))
    for index in range(count):
        i = search.listed[index]
        filled = -int(excess[i] >= state.amounts[index])
        excess[i] = max(excess[i] - state.amounts[index], 0.0)
        for word in range(len(heads)):
            search.carrying[level, word, i] |= search.roomy[level, word, i] & heads[word]
            search.roomy[level, word, i] &= ~(heads[word] & filled)


@kernel
def _push_back(state: Preflow, level: int, tails: Ints) -> None:
    """Return excess to a group of the level before, from all the pushing nodes at once."""
    search, excess, parts = state.search, state.excess[level], state.parts
    flow, roomy, carrying = (
        state.flow[level - 1],
        search.roomy[level - 1],
        search.carrying[level - 1],
    )
    count = _list_rows(state, carrying, state.pushing, tails)
    start, stop = bitsets.span(state.pushing)
    for j in range(start, stop, LANES):
        store(parts, j, 0.0)
    for index in range(0, count, LANES):
        rows, real = _tile_of(state, index, count)
        for j in range(start, stop, LANES):
            add_to(parts, j, column_sums(load_tile(flow, rows, j) * by_row(real)))
    clear(state.emptied)
    for j in range(start, stop, LANES):
        pushing, held, received = bitsets.has(state.pushing, j), load(excess, j), load(parts, j)
        part = where(pushing, where(held < received, held / received, 1.0), 0.0)
        store(parts, j, part)
        store(excess, j, held - where(pushing, minimum(held, received), 0.0))
        bitsets.add(state.emptied, j, part == 1.0)
    for index in range(0, count, LANES):
        (rows, _), gained = _tile_of(state, index, count), by_row(0.0)
        for j in range(start, stop, LANES):
            old = load_tile(flow, rows, j)
            returned = old * by_column(load(parts, j))
            store_tile(flow, rows, j, old - returned)
            gained += returned
        store(state.amounts, index, row_sums(gained))
    for index in range(count):
        i = search.listed[index]
        state.excess[level - 1, i] += state.amounts[index]
        for word in range(len(tails)):
            roomy[word, i] |= carrying[word, i] & state.pushing[word]
            carrying[word, i] &= ~state.emptied[word]
