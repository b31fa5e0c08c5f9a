"""The robust fallback for the closest flow's potentials: a primal-dual interior-point method.

Each free edge's fill (flow / capacity) stays strictly between 0 and 1, with a dual price on each
bound. A step moves every product of capacity, slack and price towards one barrier level, which then
falls. This takes 30 to 200 accurate solves, however many orders of magnitude the capacities span.
"""

from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.flow.closest.balance import Balance
from attnflow.flow.closest.conjugate import FINE, solve
from attnflow.flow.closest.imbalance import measure_imbalance
from attnflow.flow.closest.laplacian import (
    combine,
    count_tiles,
    depth,
    heads_of,
    inner,
    tails_of,
    tiles_from,
)
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.rows import add_to, clear
from attnflow.flow.simd.tiles import (
    CELLS,
    by_column,
    by_row,
    column_sums,
    load_tile,
    row_sums,
    store_tile,
)
from attnflow.flow.simd.vectors import greatest, is_set, load, maximum, store, total, where

_STEPS = 400
_ACCURACY = 1e-6


class Edges(NamedTuple):
    """Each is an array of tiles. The prices are multiplied by the capacity."""

    fill: Floats
    room: Floats  # 1 - fill, kept apart so that it stays accurate near zero
    empty_price: Floats
    full_price: Floats
    change: Floats  # of the fill, in the present step


@entry
def balance_surely(state: Balance, goal: float) -> None:
    """Move the potentials until the imbalances add up to `goal`, or the steps run out."""
    clear(state.least_fill)  # This method prices every bound.
    arrays = np.empty((5, count_tiles(state.system), CELLS))
    edges = Edges(arrays[0], arrays[1], arrays[2], arrays[3], arrays[4])
    barrier, length, threshold = _start(state, edges), 0.5, FINE
    for _ in range(_STEPS):
        if is_set(state.system.halt) or not measure_imbalance(state, 0.0) > goal:
            return
        aim = barrier * min(max((1 - length) ** 2, 0.1), 0.5)
        _linearise(state, edges, aim)
        threshold = _solve_accurately(state, threshold)
        length = _longest_step(state, edges, aim)
        barrier = _advance(edges, aim, length)
        combine(state.system, state.potential, state.potential, length, state.step)


@kernel
def _solve_accurately(state: Balance, threshold: float) -> float:
    while True:
        lower = solve(
            state.system, state.work, state.imbalance, state.step, _ACCURACY, threshold, 0.0
        )
        if lower == threshold or lower < _ACCURACY**2:
            return threshold
        threshold = lower


@kernel
def _start(state: Balance, edges: Edges) -> float:
    """Put every edge half full, at a barrier as high as the largest capacity, and return that."""
    barrier = 1.0
    for index in range(edges.fill.size):
        barrier = max(barrier, float(state.free.flat[index]))
    for index in range(edges.fill.size):
        edges.fill.flat[index] = edges.room.flat[index] = 0.5
        edges.empty_price.flat[index] = edges.full_price.flat[index] = 2 * barrier
    return barrier


@kernel
def _edge(edges: Edges, tile: int) -> Any:
    return (
        load_tile(edges.fill, tile),
        load_tile(edges.room, tile),
        load_tile(edges.empty_price, tile),
        load_tile(edges.full_price, tile),
    )


@kernel
def _linearise(state: Balance, edges: Edges, aim: float) -> None:
    """Set the system for the potentials' step, with its right side in `state.imbalance`.

    Each potential is also pulled to zero, as strongly as the barrier is high. An edge that must
    end empty or full would otherwise drive potentials to 1e7, where they lose their digits.
    """
    system, potential = state.system, state.potential
    for n in inner(system):
        store(system.tie, n, aim)
        store(state.imbalance, n, load(state.supply, n) - load(potential, n) * aim)
    for i in tails_of(system, 0, depth(system)):
        high, sent = by_row(load(potential, i)), by_row(0.0)
        for tile in tiles_from(system, i):
            capacity, j = load_tile(state.free, tile), heads_of(system, tile)
            fill, room, empty_price, full_price = _edge(edges, tile)
            give = 1.0 / (capacity + empty_price / fill + full_price / room)
            pull = capacity * (high - by_column(load(potential, j)) - fill)
            change = give * (pull + aim * (room - fill) / (fill * room))
            store_tile(edges.change, tile, change)
            store_tile(system.weight, tile, capacity * capacity * give)
            flow = capacity * (fill + change)
            add_to(state.imbalance, j, column_sums(flow))
            sent += flow
        add_to(state.imbalance, i, 0.0 - row_sums(sent))


@kernel
def _longest_step(state: Balance, edges: Edges, aim: float) -> float:
    """Complete each fill's change; return how much of it keeps all slacks and prices positive."""
    system, worst = state.system, by_row(0.99)
    for i in tails_of(system, 0, depth(system)):
        for tile in tiles_from(system, i):
            capacity = load_tile(state.free, tile)
            fill, room, empty_price, full_price = _edge(edges, tile)
            drop = by_row(load(state.step, i)) - by_column(load(state.step, heads_of(system, tile)))
            moved = load_tile(system.weight, tile) * drop / capacity
            change = where(capacity > 0.0, load_tile(edges.change, tile) + moved, 0.0)
            store_tile(edges.change, tile, change)
            slacks = maximum((0.0 - change) / fill, change / room)
            empty = 1.0 - (aim / empty_price - change) / fill
            full = 1.0 - (aim / full_price + change) / room
            worst = maximum(worst, maximum(slacks, maximum(empty, full)))
    return 0.99 / float(greatest(worst))


@kernel
def _advance(edges: Edges, aim: float, length: float) -> float:
    """Take the step on every edge, and return the new barrier level."""
    products = by_row(0.0)
    for tile in range(len(edges.fill)):
        fill, room, empty_price, full_price = _edge(edges, tile)
        change = load_tile(edges.change, tile)
        empty_price += ((aim - empty_price * change) / fill - empty_price) * length
        full_price += ((aim + full_price * change) / room - full_price) * length
        fill, room = fill + change * length, room - change * length
        store_tile(edges.fill, tile, fill)
        store_tile(edges.room, tile, room)
        store_tile(edges.empty_price, tile, empty_price)
        store_tile(edges.full_price, tile, full_price)
        products += fill * empty_price + room * full_price
    return float(total(products)) / (2 * edges.fill.size)
