"""Sets of one level's nodes, as rows of 64-bit words, for use in kernels."""

from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import kernel
from attnflow.flow.simd.vectors import LANES, load, meet, to_bits

WORD = 64


@kernel
def starts(word: int, width: int) -> range:
    """The starts of the vectors of nodes that a word covers."""
    return range(word * WORD, min(width, (word + 1) * WORD), LANES)


@kernel
def rotate(word: int, first: int) -> int:
    """The bits turned in a circle, so that the `first` comes lowest."""
    return int(int64(uint64(word) >> uint64(first) | uint64(word) << uint64(-first & 63)))


@kernel
def overlap(a: Ints, b: Ints) -> bool:
    shared = a[0] & b[0]
    for word in range(1, len(a)):
        shared |= a[word] & b[word]
    return bool(shared != 0)


@kernel
def meeting(sets: Ints, nodes: Ints, among: Ints, out: Ints) -> bool:
    """Find which of `among` have a set that overlaps `nodes`. Returns whether any has.

    `sets[word, node]` holds a set for each node.
    """
    anyone = 0
    for word in range(len(out)):
        found = 0
        for other in range(len(nodes)):
            for i in starts(word, sets.shape[1]):
                found |= to_bits(meet(sets[other], i, nodes[other])) << (i & 63)
        out[word] = found & among[word]
        anyone |= out[word]
    return anyone != 0


@kernel
def above(amounts: Floats, least: float, among: Ints, out: Ints) -> bool:
    """Find which of `among` have an amount above `least`. Returns whether any has."""
    anyone = 0
    for word in range(len(out)):
        found = 0
        for i in starts(word, len(amounts)):
            found |= to_bits(load(amounts, i) > least) << (i & 63)
        out[word] = found & among[word]
        anyone |= out[word]
    return anyone != 0


@kernel
def list_nodes(nodes: Ints, out: Ints) -> int:
    """Write the set's nodes to `out`, and return their number."""
    count = 0
    for word in range(len(nodes)):
        bits = nodes[word]
        while bits:
            out[count] = word * WORD + trailing_zeros(bits)
            bits &= bits - 1
            count += 1
    return count
