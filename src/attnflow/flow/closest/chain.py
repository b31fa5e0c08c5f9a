"""A coarse correction for the sweeps: the Laplacian with each level merged into one node.

Sweeps are slowest to find a move that whole levels make together. The merged levels form a chain,
which is solved exactly. Its solution is added to that of the sweeps, in their own rearranged terms.
"""

from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.flow.closest.laplacian import Laplacian, depth, tails_of, tiles_from
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.tiles import load_tile
from attnflow.flow.simd.vectors import load, maximum, single, splat, store, total

# The sweeps find some of the same move, so only this part of the chain's is added.
_SHARE = 0.3


class Chain(NamedTuple):
    arriving: Floats  # a node array in float32: the weight of the edges in
    # Each has a number for every level.
    link: Floats  # the weight of the edges in
    inverse: Floats  # of the pivot
    move: Floats  # 0 at both ends


@entry
def new_chain(n_layers: int, width: int) -> Chain:
    levels = np.zeros((3, n_layers + 1))
    return Chain(np.zeros((n_layers + 1) * width, np.float32), levels[0], levels[1], levels[2])


@kernel
def link_levels(system: Laplacian, chain: Chain, received: Floats) -> None:
    """Merge the levels, and eliminate them from the last to the first."""
    grounded = 0.0
    for i in tails_of(system, depth(system) - 1, depth(system)):
        for tile in tiles_from(system, i):
            grounded += total(load_tile(system.weight, tile))
    for level in range(depth(system) - 1, 0, -1):
        links = ties = splat(0.0)
        for n in tails_of(system, level, level + 1):
            store(chain.arriving, n, maximum(load(received, n) - load(system.tie, n), 0.0))
            links += load(chain.arriving, n)
            ties += load(system.tie, n)
        link, grounded = total(links), grounded + total(ties)
        chain.link[level], chain.inverse[level] = link, 1 / (link + grounded + 1e-30)
        grounded *= link * chain.inverse[level]


@kernel
def solve_chain(system: Laplacian, chain: Chain, pivot: Floats, swept: Floats) -> float:
    """Set each level's move for a residual that has been `swept` back.

    Returns the residual's squared size, in the norm of the sweeps and the chain together.
    """
    sizes, passed = single(0.0), single(0.0)
    size = pulled = 0.0
    for level in range(depth(system) - 1, 0, -1):
        own, passed = 0.0 - passed, single(0.0)
        for n in tails_of(system, level, level + 1):
            weighted = load(pivot, n) * load(swept, n)
            own += weighted
            sizes += weighted * load(swept, n)
            passed += load(chain.arriving, n) * load(swept, n)
        right = total(own) + pulled
        chain.move[level] = right * chain.inverse[level] * _SHARE
        size += right * chain.move[level]
        pulled = right * (chain.link[level] * chain.inverse[level])
    for level in range(2, depth(system)):
        chain.move[level] += chain.link[level] * chain.inverse[level] * chain.move[level - 1]
    return float(total(sizes) + size)


@kernel
def shift(chain: Chain, level: int, n: int, pivot: Any) -> Any:
    """The term in a direction that makes the forward sweep add the chain's move to these nodes."""
    return pivot * chain.move[level] - load(chain.arriving, n) * chain.move[level - 1]
