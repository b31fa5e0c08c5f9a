"""The minimum cut with the smallest source side.

Every minimum cut keeps the source and all stranded excess on its source side, and no edge with
room leaves that side. So the smallest is what those nodes reach in a maximum preflow.
"""

from numba.cpython.unsafe.numbers import trailing_zeros

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import kernel, routine
from attnflow.flow.maxflow import bitsets
from attnflow.flow.maxflow.bitsets import WORD
from attnflow.flow.maxflow.preflow import DUST, Preflow
from attnflow.flow.simd.rows import clear

SINK, SOURCE = 0.0, 1.0
# Room or flow is rounding error if below `DUST` of the value, and this part of its capacity.
_ROUNDING = 1e-9


@routine
def find_source_side(state: Preflow, value: float, side: Floats) -> None:
    """Set `side`, a node array, to 1 on the source side and 0 on the sink side.

    An end that is no target gets 2, so that every edge to it seems to enter the source side, and
    stays empty. The preflow is spent after this.
    """
    n_layers, dust = len(state.capacity), DUST * value
    reached, listed = state.search.unseen, state.search.listed
    clear(reached)
    for level in range(1, n_layers):
        for i in range(side.shape[1]):
            reached[level, i >> 6] |= int(state.excess[level, i] > dust) << (i & 63)
    grown = True
    while grown:
        for layer in range(1, n_layers - 1):
            _reach_heads(state, layer, dust, reached)
        grown = False
        for layer in range(n_layers - 2, 0, -1):
            grown |= _reach_tails(state, layer, dust, reached)
    clear(side)
    for i in range(side.shape[1]):
        side[0, i], side[-1, i] = 1, 2 * (1 - state.ends[i])
    for level in range(1, n_layers):
        for index in range(bitsets.list_nodes(reached[level], listed)):
            side[level, listed[index]] = 1


@kernel
def _reach_heads(state: Preflow, layer: int, dust: float, reached: Ints) -> None:
    search = state.search
    for index in range(bitsets.list_nodes(reached[layer], search.listed)):
        i = search.listed[index]
        for word in range(reached.shape[1]):
            heads = search.roomy[layer, word, i] & ~reached[layer + 1, word]
            while heads:
                bit = trailing_zeros(heads)
                capacity = room = state.capacity[layer, i, word * WORD + bit]
                if search.carrying[layer, word, i] >> bit & 1:
                    room -= state.flow[layer, i, word * WORD + bit]
                reached[layer + 1, word] |= int(room > min(capacity * _ROUNDING, dust)) << bit
                heads &= heads - 1


@kernel
def _reach_tails(state: Preflow, layer: int, dust: float, reached: Ints) -> bool:
    """Returns whether any is new."""
    grown = False
    for i in range(state.capacity.shape[1]):
        for word in range(reached.shape[1]):
            heads = state.search.carrying[layer, word, i] & reached[layer + 1, word]
            while heads != 0 and not reached[layer, i >> 6] >> (i & 63) & 1:
                j = word * WORD + trailing_zeros(heads)
                if state.flow[layer, i, j] > min(state.capacity[layer, i, j] * _ROUNDING, dust):
                    reached[layer, i >> 6] |= 1 << (i & 63)
                    grown = True
                heads &= heads - 1
    return grown
