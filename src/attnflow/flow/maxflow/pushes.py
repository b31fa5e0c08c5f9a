"""Moving a group's excess on, or back, four rows at a time."""

from typing import Any

from attnflow.core.arrays import Ints
from attnflow.flow.jit import kernel
from attnflow.flow.maxflow import bitsets
from attnflow.flow.maxflow.preflow import Preflow
from attnflow.flow.simd.rows import add_to, clear
from attnflow.flow.simd.tiles import (
    by_column,
    by_row,
    column_sums,
    gather,
    load_tile,
    row_sums,
    store_tile,
)
from attnflow.flow.simd.vectors import LANES, from_bits, load, minimum, store, where


@kernel
def find_pushing(state: Preflow, level: int, group: int) -> bool:
    """Set `state.pushing` to a group's nodes with excess. Returns whether there are any."""
    return bitsets.above(state.excess[level], 0.0, state.search.members[group], state.pushing)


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
def push_forward(state: Preflow, level: int, heads: Ints) -> None:
    """Push excess to a group of the next level."""
    search, excess, gained = state.search, state.excess[level], state.excess[level + 1]
    capacity, flow, chosen = state.capacity[level], state.flow[level], state.parts
    count = _list_rows(state, search.roomy[level], heads, state.pushing)
    if count == 0:
        return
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
def push_back(state: Preflow, level: int, tails: Ints) -> None:
    """Return excess to a group of the level before, from all the pushing nodes at once."""
    search, excess, parts = state.search, state.excess[level], state.parts
    flow, roomy, carrying = (
        state.flow[level - 1],
        search.roomy[level - 1],
        search.carrying[level - 1],
    )
    count = _list_rows(state, carrying, state.pushing, tails)
    if count == 0:
        return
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
