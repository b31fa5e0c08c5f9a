"""The Laplacian of a layered network whose first and last level are held at zero.

Node arrays are (L + 1, W), and only their inner levels are unknown. Nodes go by their flat index.
Edges come in tiles, and only the tiles that hold any are kept: half of them or fewer, in a decoder.
"""

from typing import NamedTuple

from numba import uint64

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import kernel
from attnflow.flow.simd.rows import add_to, inner
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums
from attnflow.flow.simd.vectors import LANES, load, splat, store, total


class Laplacian(NamedTuple):
    firsts: Ints  # for each vector of tails, its first tile; one more entry ends the last
    heads: Ints  # for each tile, the start of its vector of heads
    weight: Floats  # tiles, in float32: a step's direction needs no more, and passes are quicker
    tie: Floats  # the weight that holds each node to zero; it must be positive
    halt: Ints  # Once it is set, every method gives up.


@kernel
def tails_of(system: Laplacian, layer: int, stop: int) -> range:
    """The starts of the vectors of tails, from one layer up to another."""
    width = system.tie.shape[1]
    return range(layer * width, stop * width, LANES)


@kernel
def tiles_from(system: Laplacian, tails: int) -> range:
    row = uint64(tails >> 2)
    return range(system.firsts[row], system.firsts[row + uint64(1)])


@kernel
def heads_of(system: Laplacian, tile: int) -> int:
    return int(system.heads[uint64(tile)])


@kernel
def depth(system: Laplacian) -> int:
    """The number of layers."""
    return len(system.tie) - 1


@kernel
def dot(a: Floats, b: Floats) -> float:
    """The product of two node arrays over the inner levels."""
    lanes = splat(0.0)
    for n in inner(a):
        lanes += load(a, n) * load(b, n)
    return float(total(lanes))


@kernel
def combine(out: Floats, a: Floats, factor: float, b: Floats) -> None:
    """`out = a + factor * b` on the inner levels."""
    for n in inner(out):
        store(out, n, load(a, n) + load(b, n) * factor)


@kernel
def multiply(system: Laplacian, nodes: Floats, out: Floats) -> None:
    """The product with a node array. Differences come first, so no heavy edge hides a light one."""
    for n in inner(out):
        store(out, n, load(system.tie, n) * load(nodes, n))
    for i in tails_of(system, 0, depth(system)):
        high, sent = by_row(load(nodes, i)), by_row(0.0)
        for tile in tiles_from(system, i):
            j = heads_of(system, tile)
            flow = load_tile(system.weight, tile) * (high - by_column(load(nodes, j)))
            store(out, j, load(out, j) - column_sums(flow))
            sent += flow
        add_to(out, i, row_sums(sent))
