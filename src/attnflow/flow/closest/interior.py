"""The sure way to the closest flow's potentials: a primal-dual interior-point method.

Each free edge keeps a fill strictly between empty and full, with a price on either bound. A step
aims every product of capacity, slack and price at one barrier level, which then falls. This takes
30 to 100 steps however many orders of magnitude the capacities span, each with an exact solve.
Newton steps with exact solves are quicker on most networks, but stall on about one in a thousand
of a deep decoder's heads.
"""

from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.flow.closest.balance import Balance, measure_imbalance
from attnflow.flow.closest.elimination import new_band, solve_exactly
from attnflow.flow.closest.laplacian import combine
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.vectors import (
    LANES,
    greatest,
    is_set,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)

_STEPS = 400
# Edges below this part of the value are left out of the steps; they cannot unbalance a node.
_NEGLIGIBLE = 1e-18


class Edges(NamedTuple):
    """Each is an edge array. The prices are multiplied by the capacity."""

    fill: Floats
    room: Floats  # 1 - fill, kept apart so that it stays accurate near zero
    empty_price: Floats
    full_price: Floats
    change: Floats  # of the fill, in the present step


@entry
def balance_surely(state: Balance, goal: float) -> None:
    """Move the potentials until the imbalances add up to `goal`, or the steps run out."""
    arrays = np.empty((5, *state.free.shape))
    edges = Edges(arrays[0], arrays[1], arrays[2], arrays[3], arrays[4])
    band = new_band(state.free)
    barrier, length = _start(state, edges), 0.5
    for _ in range(_STEPS):
        if is_set(state.system.halt) or not measure_imbalance(state) > goal:
            return
        aim = barrier * min(max((1 - length) ** 2, 0.1), 0.5)
        _linearise(state, edges, aim)
        solve_exactly(state.system, band, state.imbalance, state.step)
        length = _longest_step(state, edges, aim)
        barrier = _advance(state, edges, aim, length)
        combine(state.potential, state.potential, length, state.step)


@kernel
def _start(state: Balance, edges: Edges) -> float:
    """Put every edge half full, at a barrier as high as the largest capacity, and return that."""
    barrier = 1.0
    for index in range(state.free.size):
        barrier = max(barrier, float(state.free.flat[index]))
    for index in range(state.free.size):
        edges.fill.flat[index] = edges.room.flat[index] = 0.5
        edges.empty_price.flat[index] = edges.full_price.flat[index] = 2 * barrier
    return barrier


@kernel
def _edge(edges: Edges, layer: int, i: int, j: int) -> Any:
    return (
        load(edges.fill[layer, i], j),
        load(edges.room[layer, i], j),
        load(edges.empty_price[layer, i], j),
        load(edges.full_price[layer, i], j),
    )


@kernel
def _linearise(state: Balance, edges: Edges, aim: float) -> None:
    """Set the system for the potentials' step, with its right side in `state.imbalance`.

    Each potential is also pulled to zero, as strongly as the barrier is high. An edge that must
    end empty or full would otherwise drive potentials to 1e7, where they lose their digits.
    """
    n_layers, width, _ = state.free.shape
    for layer in range(n_layers):
        heads, low = state.imbalance[layer + 1], state.potential[layer + 1]
        for j in range(0, width, LANES):
            store(state.system.tie[layer + 1], j, aim)
            store(heads, j, load(state.supply[layer + 1], j) - load(low, j) * aim)
        for i in range(width):
            sent = splat(0.0)
            for j in range(0, width, LANES):
                capacity = load(state.free[layer, i], j)
                fill, room, empty_price, full_price = _edge(edges, layer, i, j)
                stiffness = capacity + empty_price / fill + full_price / room
                give = where(capacity > _NEGLIGIBLE, 1.0 / stiffness, 0.0)
                pull = capacity * (state.potential[layer, i] - load(low, j) - fill)
                change = give * (pull + aim * (room - fill) / (fill * room))
                store(edges.change[layer, i], j, change)
                store(state.system.weight[layer, i], j, capacity * capacity * give)
                flow = capacity * (fill + change)
                store(heads, j, load(heads, j) + flow)
                sent += flow
            state.imbalance[layer, i] -= total(sent)


@kernel
def _longest_step(state: Balance, edges: Edges, aim: float) -> float:
    """Complete each fill's change; return how much of it keeps all slacks and prices positive."""
    n_layers, width, _ = state.free.shape
    worst = splat(0.99)
    for layer in range(n_layers):
        for i in range(width):
            for j in range(0, width, LANES):
                capacity = load(state.free[layer, i], j)
                fill, room, empty_price, full_price = _edge(edges, layer, i, j)
                drop = state.step[layer, i] - load(state.step[layer + 1], j)
                moved = load(state.system.weight[layer, i], j) * drop / capacity
                change = where(capacity > _NEGLIGIBLE, load(edges.change[layer, i], j) + moved, 0.0)
                store(edges.change[layer, i], j, change)
                slacks = maximum((0.0 - change) / fill, change / room)
                empty = 1.0 - (aim / empty_price - change) / fill
                full = 1.0 - (aim / full_price + change) / room
                worst = maximum(worst, maximum(slacks, maximum(empty, full)))
    return 0.99 / float(greatest(worst))


@kernel
def _advance(state: Balance, edges: Edges, aim: float, length: float) -> float:
    """Take the step on every edge, and return the new barrier level."""
    n_layers, width, _ = state.free.shape
    products = splat(0.0)
    for layer in range(n_layers):
        for i in range(width):
            for j in range(0, width, LANES):
                fill, room, empty_price, full_price = _edge(edges, layer, i, j)
                change = load(edges.change[layer, i], j)
                empty_price += ((aim - empty_price * change) / fill - empty_price) * length
                full_price += ((aim + full_price * change) / room - full_price) * length
                fill, room = fill + change * length, room - change * length
                store(edges.fill[layer, i], j, fill)
                store(edges.room[layer, i], j, room)
                store(edges.empty_price[layer, i], j, empty_price)
                store(edges.full_price[layer, i], j, full_price)
                products += fill * empty_price + room * full_price
    return float(total(products)) / (2 * state.free.size)
