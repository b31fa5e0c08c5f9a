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
from attnflow.flow.closest.laplacian import Laplacian, depth, heads_of, tails_of, tiles_from
from attnflow.flow.closest.sweeps import Sweeps
from attnflow.flow.jit import entry, kernel, routine
from attnflow.flow.maxflow.bitsets import WORD
from attnflow.flow.simd.rows import add_to, inner
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums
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
    width, count = system.tie.shape[1], 0
    _tie_to_ends(system, factor.tie)
    for level in range(depth(system) - 1, 0, -1):
        if level > 1:
            _open_level(system, sweeps, threshold, factor, level)
        for i in range(width - 1, -1, -1):
            if is_set(system.halt):
                return 0
            first, count = count, _choose_edges(factor, level, i, sweeps.pivot, threshold, count)
            _join_neighbours(factor, level, i, first, count)
    return count


@kernel
def _tie_to_ends(system: Laplacian, tie: Floats) -> None:
    for n in range(len(tie)):
        tie[n] = system.tie.flat[n]
    for i in tails_of(system, 0, 1):
        for tile in tiles_from(system, i):
            add_to(tie, heads_of(system, tile), column_sums(load_tile(system.weight, tile)))
    for i in tails_of(system, depth(system) - 1, depth(system)):
        for tile in tiles_from(system, i):
            add_to(tie, i, row_sums(load_tile(system.weight, tile)))


@kernel
def _add(factor: Factor, row: int, column: int, weight: float) -> None:
    factor.rows[uint64(row), uint64(column)] += weight
    factor.filled[uint64(row), uint64(column >> 6)] |= 1 << (column & 63)


@kernel
def _open_level(
    system: Laplacian, sweeps: Sweeps, threshold: float, factor: Factor, level: int
) -> None:
    """Enter the edges into a level, but for those that are sure to be too weak."""
    width = system.tie.shape[1]
    for i in tails_of(system, level - 1, level):
        pivots = by_row(load(sweeps.pivot, i))
        for tile in tiles_from(system, i):
            j = heads_of(system, tile)
            least = minimum(pivots, by_column(load(sweeps.received, j))) * threshold
            strong = to_bits(load_tile(system.weight, tile) > least)
            while strong:
                cell = trailing_zeros(strong)
                row = j - (level & -2) * width + (cell & LANES - 1)
                weight = system.weight[uint64(tile), uint64(cell)]
                _add(factor, row, i - (level - 1) * width + (cell >> 2), weight)
                strong &= strong - 1


@kernel
def _choose_edges(
    factor: Factor, level: int, i: int, pivots: Floats, threshold: float, count: int
) -> int:
    """Move the strong edges from a node's row to the factor, and return its new count of edges."""
    width = pivots.shape[1]
    node, index = level * width + i, uint64((level & 1) * width + i)
    row, filled, pivot, stop = factor.rows[index], factor.filled[index], factor.tie[node], count
    for word in range(len(filled)):
        bits, filled[word] = filled[word], 0
        while bits:
            j, edge = word * WORD + trailing_zeros(bits), uint64(stop)
            factor.neighbours[edge], factor.parts[edge] = (level - 1) * width + j, row[uint64(j)]
            pivot += row[uint64(j)]
            row[uint64(j)] = 0.0
            bits &= bits - 1
            stop += 1
    for found in range(count, stop):
        other, weight = factor.neighbours[uint64(found)], factor.parts[uint64(found)]
        edge = uint64(count)
        factor.nodes[edge], factor.neighbours[edge], factor.parts[edge] = node, other, weight
        count += weight > min(pivots.flat[other], pivot) * threshold
    return count


@kernel
def _join_neighbours(factor: Factor, level: int, i: int, first: int, stop: int) -> None:
    """Replace a node by edges between each two of its neighbours."""
    width = len(factor.rows) // 2
    node = level * width + i
    neighbours, parts = factor.neighbours[first:stop], factor.parts[first:stop]
    pivot = tie = factor.tie[node]
    for weight in parts:
        pivot += weight
    inverse = factor.inverse[node] = 1 / pivot
    for a in range(len(parts) - 1, -1, -1):
        other = neighbours[uint64(a)]
        own = level - (other < level * width)
        row, base = other - (own & -2) * width, (own - 1) * width
        part = parts[uint64(a)] = parts[uint64(a)] * inverse
        factor.tie[other] += part * tie
        for b in range(a):
            _add(factor, row, neighbours[b] - base, part * parts[b])


@routine
def substitute(factor: Factor, count: int, right: Floats, out: Floats) -> None:
    """Solve the factored system. A loop for each node would cost more in branches than in sums."""
    nodes, neighbours, parts, inverse, _, _, _ = factor
    for n in inner(out):
        store(out, n, load(right, n))
    for on in range(count):
        out.flat[neighbours[on]] += parts[on] * out.flat[nodes[on]]
    for n in inner(out):
        store(out, n, load(out, n) * load(inverse, n))
    for back in range(count):
        edge = uint64(count - 1 - back)
        out.flat[nodes[edge]] += parts[edge] * out.flat[neighbours[edge]]
