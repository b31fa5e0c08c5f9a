"""A strong preconditioner for the Laplacian: elimination that keeps only the edges that matter.

Nodes are eliminated from the last to the first, so a node's neighbours lie in its own level and
the one before. An edge is kept if it outweighs a part, the `threshold`, of the pivot at either end.
Sharply peaked attention leaves a node few of those. At a threshold of 0 the factor is exact.

A pivot is found as the sum of its node's remaining weights (Grassmann, Taksar and Heyman 1985).
With no subtraction, it stays accurate when weights differ by forty powers of ten.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.closest.laplacian import (
    Laplacian,
    depth,
    heads_of,
    inner,
    tails_of,
    tie_to_ends,
    tiles_from,
)
from attnflow.flow.closest.sweeps import Sweeps
from attnflow.flow.jit import entry, kernel, routine
from attnflow.flow.maxflow.bitsets import WORD
from attnflow.flow.simd.tiles import by_column, by_row, load_tile
from attnflow.flow.simd.vectors import LANES, is_set, load, minimum, store, to_bits


class Factor(NamedTuple):
    """The edges that were kept, in the order of elimination."""

    nodes: Ints
    neighbours: Ints
    parts: Floats  # each edge's weight over its node's pivot
    inverse: Floats  # of each node's pivot
    # Work space. A row holds a node's edges to the level before and to its own.
    tie: Floats
    rows: Floats  # for two levels by turns; all 0 once they are eliminated
    filled: Ints  # for each row, the set of its entries


@entry
def new_factor(n_layers: int, width: int) -> Factor:
    """There is room for an exact factor, but memory that is never written costs nothing."""
    n_nodes, most = (n_layers + 1) * width, n_layers * width * (width + width // 2)
    return Factor(
        np.empty(most, np.uint32),
        np.empty(most, np.uint32),
        np.empty(most),
        np.empty(n_nodes),
        np.empty(n_nodes),
        np.zeros((2 * width, 2 * width)),
        np.zeros((2 * width, -(-2 * width // WORD)), np.int64),
    )


@routine
def eliminate(system: Laplacian, sweeps: Sweeps, threshold: float, factor: Factor) -> int:
    """Returns the number of edges kept. `sweeps` has estimates of the pivots yet to come."""
    starts, count = system.starts, 0
    tie_to_ends(system, factor.tie)
    for level in range(depth(system) - 1, 0, -1):
        if level > 1:
            _open_level(system, sweeps, threshold, factor, level)
        for node in range(starts[level + 1] - 1, starts[level] - 1, -1):
            if is_set(system.halt):
                return 0
            first, count = count, _gather_edges(factor, starts, level, node, count)
            count = _drop_weak_edges(factor, node, sweeps.pivot, threshold, first, count)
            _join_neighbours(factor, starts, level, node, first, count)
    return count


@kernel
def _row_of(factor: Factor, starts: Ints, level: int, node: int) -> int:
    return int((level & 1) * (len(factor.rows) >> 1) + node - starts[uint64(level)])


@kernel
def _add(factor: Factor, row: int, column: int, weight: float) -> None:
    factor.rows[uint64(row), uint64(column)] += weight
    factor.filled[uint64(row), uint64(column >> 6)] |= 1 << (column & 63)


@kernel
def _open_level(
    system: Laplacian, sweeps: Sweeps, threshold: float, factor: Factor, level: int
) -> None:
    """Enter the edges into a level, but for those that are sure to be too weak."""
    starts = system.starts
    for i in tails_of(system, level - 1, level):
        pivots = by_row(load(sweeps.pivot, i))
        for tile in tiles_from(system, i):
            j = heads_of(system, tile)
            least = minimum(pivots, by_column(load(sweeps.received, j))) * threshold
            strong = to_bits(load_tile(system.weight, tile) > least)
            while strong:
                cell = trailing_zeros(strong)
                row = _row_of(factor, starts, level, j + (cell & LANES - 1))
                weight = system.weight[uint64(tile), uint64(cell)]
                _add(factor, row, i - starts[level - 1] + (cell >> 2), weight)
                strong &= strong - 1


@kernel
def _gather_edges(factor: Factor, starts: Ints, level: int, node: int, count: int) -> int:
    """Move the edges from a node's row to the factor, and return its new count of edges."""
    index, base = uint64(_row_of(factor, starts, level, node)), starts[level - 1]
    row, filled = factor.rows[index], factor.filled[index]
    for word in range(len(filled)):
        bits, filled[word] = filled[word], 0
        while bits:
            j, edge = word * WORD + trailing_zeros(bits), uint64(count)
            factor.neighbours[edge], factor.parts[edge] = base + j, row[uint64(j)]
            row[uint64(j)] = 0.0
            bits &= bits - 1
            count += 1
    return count


@kernel
def _drop_weak_edges(
    factor: Factor, node: int, pivots: Floats, threshold: float, first: int, stop: int
) -> int:
    """Of a node's edges, from `first` to `stop`, keep the strong. Returns where they end."""
    pivot, count = factor.tie[node], first
    for weight in factor.parts[first:stop]:
        pivot += weight
    for found in range(first, stop):
        other, weight = factor.neighbours[uint64(found)], factor.parts[uint64(found)]
        edge = uint64(count)
        factor.nodes[edge], factor.neighbours[edge], factor.parts[edge] = node, other, weight
        count += weight > min(pivots[other], pivot) * threshold
    return count


@kernel
def _join_neighbours(
    factor: Factor, starts: Ints, level: int, node: int, first: int, stop: int
) -> None:
    """Replace a node by edges between each two of its neighbours."""
    neighbours, parts = factor.neighbours[first:stop], factor.parts[first:stop]
    pivot = tie = factor.tie[node]
    for weight in parts:
        pivot += weight
    inverse = factor.inverse[node] = 1 / pivot
    for a in range(len(parts) - 1, -1, -1):
        other = neighbours[uint64(a)]
        own = level - (other < starts[level])
        row, base = _row_of(factor, starts, own, other), starts[uint64(own - 1)]
        part = parts[uint64(a)] = parts[uint64(a)] * inverse
        factor.tie[other] += part * tie
        for b in range(a):
            _add(factor, row, neighbours[b] - base, part * parts[b])


@routine
def substitute(system: Laplacian, factor: Factor, count: int, right: Floats, out: Floats) -> None:
    """Solve the factored system. A loop for each node would cost more in branches than in sums."""
    nodes, neighbours, parts, inverse, _, _, _ = factor
    for n in inner(system):
        store(out, n, load(right, n))
    for on in range(count):
        out[neighbours[on]] += parts[on] * out[nodes[on]]
    for n in inner(system):
        store(out, n, load(out, n) * load(inverse, n))
    for back in range(count):
        edge = uint64(count - 1 - back)
        out[nodes[edge]] += parts[edge] * out[neighbours[edge]]
