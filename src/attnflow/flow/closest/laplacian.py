"""The Laplacian of a layered network whose first and last level are held at zero.

Node arrays are flat. Their first vector, the `GROUND`, stands for both the first and last level.
The inner levels follow, each in as many vectors as it needs, and only those nodes are unknown.
Edges come in tiles, and only the tiles that hold any are kept: half of them or fewer, in a decoder.
"""

from typing import NamedTuple

from numba import uint64

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import kernel
from attnflow.flow.simd.rows import add_to
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums
from attnflow.flow.simd.vectors import LANES, load, splat, store, total

GROUND = 0
# Edges below this part of the flow's value cannot unbalance a node. No weight is lighter, so that
# the product of two is no subnormal number in float32, on which processors slow down.
NEGLIGIBLE = 1e-18


class Laplacian(NamedTuple):
    starts: Ints  # for each layer, its first tail; one more entry ends the last
    firsts: Ints  # for each vector of tails, its first tile; one more entry ends the last
    heads: Ints  # for each tile, the start of its vector of heads
    weight: Floats  # tiles, in float32: a step's direction needs no more, and passes are quicker
    tie: Floats  # the weight that holds each node to zero; it must be positive
    halt: Ints  # Once it is set, every method gives up.


@kernel
def tails_of(system: Laplacian, layer: int, stop: int) -> range:
    """The starts of the vectors of tails, from one layer up to another."""
    return range(system.starts[uint64(layer)], system.starts[uint64(stop)], LANES)


@kernel
def inner(system: Laplacian) -> range:
    """The starts of the inner levels' vectors."""
    return tails_of(system, 1, depth(system))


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
    return len(system.starts) - 1


@kernel
def count_tiles(system: Laplacian) -> int:
    return int(system.firsts[system.starts[-1] // LANES])


@kernel
def dot(system: Laplacian, a: Floats, b: Floats) -> float:
    """The product of two node arrays over the inner levels."""
    lanes = splat(0.0)
    for n in inner(system):
        lanes += load(a, n) * load(b, n)
    return float(total(lanes))


@kernel
def combine(system: Laplacian, out: Floats, a: Floats, factor: float, b: Floats) -> None:
    """`out = a + factor * b` on the inner levels."""
    for n in inner(system):
        store(out, n, load(a, n) + load(b, n) * factor)


@kernel
def multiply(system: Laplacian, nodes: Floats, out: Floats) -> None:
    """The product with a node array. Differences come first, so no heavy edge hides a light one."""
    for n in inner(system):
        store(out, n, load(system.tie, n) * load(nodes, n))
    for i in tails_of(system, 0, depth(system)):
        high, sent = by_row(load(nodes, i)), by_row(0.0)
        for tile in tiles_from(system, i):
            j = heads_of(system, tile)
            flow = load_tile(system.weight, tile) * (high - by_column(load(nodes, j)))
            store(out, j, load(out, j) - column_sums(flow))
            sent += flow
        add_to(out, i, row_sums(sent))


@kernel
def tie_to_ends(system: Laplacian, tie: Floats) -> None:
    """Set each node's whole weight to the ground: its own tie, and its edges to either end."""
    for n in inner(system):
        store(tie, n, load(system.tie, n))
    for tile in tiles_from(system, GROUND):
        add_to(tie, heads_of(system, tile), column_sums(load_tile(system.weight, tile)))
    for i in tails_of(system, depth(system) - 1, depth(system)):
        for tile in tiles_from(system, i):
            add_to(tie, i, row_sums(load_tile(system.weight, tile)))
