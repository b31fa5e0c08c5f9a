"""What remains of the closest flow once the minimum cut is known.

The closest flow is the maximum flow that minimises `sum((capacity - flow)^2 / capacity)`. Every
maximum flow fills the edges that leave the cut's source side and leaves empty those that enter it.
On the other, free edges it is `capacity * clip(p[tail] - p[head], 0, 1)`, for node potentials `p`
that are zero on the first and last level. The task is to find potentials that balance every node.

No free edge joins the cut's two sides, so each side is a task of its own. Solved together, they
would share the length of each step, and the side that converges first would go on costing work.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.closest.band import Band, new_band
from attnflow.flow.closest.conjugate import Conjugate, new_conjugate
from attnflow.flow.closest.laplacian import Laplacian
from attnflow.flow.jit import entry
from attnflow.flow.simd.tiles import CELLS
from attnflow.flow.simd.vectors import LANES


class Members(NamedTuple):
    """The nodes of one side."""

    tokens: Ints  # (L + 1, W): each level's, in the order that they have in the node arrays
    counts: Ints  # for each level


class Balance(NamedTuple):
    """One side of the cut. Amounts are scaled so that the flow's value is about 1."""

    members: Members
    free: Floats  # tiles, as in `system`: the capacity of the edges within the side
    supply: Floats  # what the cut's edges bring to each node, less what they take
    onward: Floats  # the capacity of each layer's free edges
    least_fill: Floats  # of the edges into each node: 0, but see `drop_implied_bounds`
    potential: Floats
    imbalance: Floats  # inflow less outflow
    # Work space for the methods that move the potentials.
    step: Floats
    start: Floats
    system: Laplacian
    work: Conjugate
    band: Band


@entry
def new_balance(n_layers: int, width: int, scratch: Floats, halt: Ints) -> Balance:
    """Work space, around `scratch`: flat, with a number for each edge of a padded network."""
    free, size = scratch.reshape(-1, CELLS), (n_layers + 1) * width
    nodes = np.zeros((7, size))
    starts, firsts = np.zeros(n_layers + 1, np.int64), np.zeros(size // LANES, np.int64)
    heads, weight = np.empty(len(free), np.uint32), np.empty(free.shape, np.float32)
    return Balance(
        Members(np.zeros((n_layers + 1, width), np.int64), np.zeros(n_layers + 1, np.int64)),
        free,
        nodes[0],
        np.zeros(n_layers),
        nodes[6],
        nodes[1],
        nodes[2],
        nodes[3],
        nodes[4],
        Laplacian(starts, firsts, heads, weight, nodes[5], halt),
        new_conjugate(n_layers, width),
        new_band(n_layers, width),
    )
