"""Gathering one side of the cut into a network of its own, and putting its potentials back."""

from typing import Any, NamedTuple

from numba import uint64

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.closest.balance import Balance
from attnflow.flow.closest.edges import shrink
from attnflow.flow.closest.laplacian import GROUND, NEGLIGIBLE
from attnflow.flow.jit import kernel, routine
from attnflow.flow.simd.rows import padded
from attnflow.flow.simd.tiles import by_column, by_row, from_rows, store_tile
from attnflow.flow.simd.vectors import LANES, to_bits, total, vector, where


class Divided(NamedTuple):
    """A network and its minimum cut. Node arrays are (L + 1, W)."""

    capacity: Floats
    side: Floats
    supply: Floats
    potential: Floats  # the result
    value: float
    largest: float  # of the capacities
    unit: float  # the amount that is scaled to 1


@routine
def gather_side(state: Balance, network: Divided, which: float) -> None:
    """Set the side's nodes, their supplies and the free edges between them."""
    (tokens, counts), starts = state.members, state.system.starts
    n_layers, scale = len(network.capacity), min(1 / network.unit, 1e300)
    _list_members(state, network, which)
    starts[1] = LANES
    for level in range(1, n_layers):
        starts[level + 1] = starts[level] + padded(counts[level])
        for k in range(padded(counts[level])):
            supply = network.supply[level, tokens[level, k]] * scale
            state.supply[starts[level] + k] = supply if k < counts[level] else 0.0
    for layer in range(n_layers):
        _gather_layer(state, network, layer, scale)


@routine
def scatter_potentials(state: Balance, network: Divided) -> None:
    (tokens, counts), starts = state.members, state.system.starts
    for level in range(1, len(network.capacity)):
        for k in range(counts[level]):
            network.potential[level, tokens[level, k]] = state.potential[starts[level] + k]


@kernel
def _list_members(state: Balance, network: Divided, which: float) -> None:
    """The last token comes first, which gives a decoder's edges the narrowest band."""
    tokens, counts = state.members
    for level in range(len(counts)):
        count = 0
        for token in range(network.capacity.shape[1] - 1, -1, -1):
            tokens[level, count] = token
            count += network.side[level, token] == which
        counts[level] = count


@kernel
def _gather_layer(state: Balance, network: Divided, layer: int, scale: float) -> None:
    """All the nodes at either end have one potential, so their edges are summed into one tile."""
    system, counts, last = state.system, state.members.counts, layer == len(network.capacity) - 1
    first, stop = system.starts[layer], system.starts[layer + 1]
    n_tails, n_heads = stop - first, LANES if last else padded(counts[layer + 1])
    count, onward = system.firsts[first // LANES], by_row(0.0)
    for i in range(0, n_tails, LANES):
        for j in range(0, n_heads, LANES):
            amount, tails = by_row(0.0), i
            while tails < counts[layer]:
                heads = j
                while heads < counts[layer + 1]:
                    amount += _read_edges(state, network, layer, tails, heads) * scale
                    heads += n_heads
                tails += n_tails
            free = amount > NEGLIGIBLE
            if to_bits(free):
                amount = where(free, amount, 0.0)
                store_tile(state.free, count, amount)
                system.heads[uint64(count)] = GROUND if last else stop + j
                onward += amount
                count += 1
        system.firsts[(first + i) // LANES + 1] = count
    state.onward[layer] = total(onward)


@kernel
def _read_edges(state: Balance, network: Divided, layer: int, i: int, j: int) -> Any:
    """The tile from the `i`th member of a level to the `j`th of the next. Padding has no edges."""
    (tokens, counts), matrix = state.members, network.capacity[layer]
    tails, heads = tokens[layer], tokens[layer + 1]
    amount = from_rows(
        _pick(matrix[_token(tails, i)], heads, j),
        _pick(matrix[_token(tails, i + 1)], heads, j),
        _pick(matrix[_token(tails, i + 2)], heads, j),
        _pick(matrix[_token(tails, i + 3)], heads, j),
    )
    if i + LANES > counts[layer] or j + LANES > counts[layer + 1]:
        lanes = vector(0.0, 1.0, 2.0, 3.0)
        real = (by_row(lanes) < counts[layer] - i) & (by_column(lanes) < counts[layer + 1] - j)
        amount = where(real, amount, 0.0)
    return shrink(amount, network.value, network.largest)


@kernel
def _pick(row: Floats, tokens: Ints, j: int) -> Any:
    return vector(
        row[_token(tokens, j)],
        row[_token(tokens, j + 1)],
        row[_token(tokens, j + 2)],
        row[_token(tokens, j + 3)],
    )


@kernel
def _token(tokens: Ints, k: int) -> Any:
    """Unsigned, so that Numba does not look for negative indices."""
    return uint64(tokens[uint64(k)])
