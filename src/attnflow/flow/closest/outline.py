"""Where the tiles of a direct solution lie. `band.py` has the method.

Each vector of nodes has a row of tiles: its edges to the neighbours that are eliminated after it.
On an odd level those are the network's own edges, in and out. On an even level they join the vector
to itself, and then to the next few vectors of the even levels.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from attnflow.core.arrays import Ints
from attnflow.flow.closest.laplacian import Laplacian, depth, heads_of, inner, tails_of, tiles_from
from attnflow.flow.jit import entry, kernel, routine
from attnflow.flow.simd.vectors import LANES


class Outline(NamedTuple):
    # For each vector of nodes.
    firsts: Ints  # its first tile; one more entry ends the last row's room
    stops: Ints  # the end of its tiles
    ranks: Ints  # on an even level, how many such vectors come before it
    # For each tile.
    neighbours: Ints  # the start of the vector that it leads to
    origins: Ints  # that vector's own tile to another is at this, plus the other's rank


@entry
def new_outline(n_vectors: int, n_tiles: int) -> Outline:
    vectors, tiles = np.zeros((3, n_vectors), np.int64), np.empty((2, n_tiles), np.int32)
    return Outline(vectors[0], vectors[1], vectors[2], tiles[0], tiles[1])


@routine
def draw_outline(system: Laplacian, outline: Outline) -> bool:
    """Make room for each row, and lay out the even ones. Returns whether there is room enough."""
    _rank_even_rows(system, outline)
    _count_odd_tiles(system, outline)
    if _place_rows(system, outline) > len(outline.neighbours):
        return False
    _link_even_rows(system, outline)
    return True


@kernel
def row_of(outline: Outline, i: int) -> tuple[int, int]:
    """The first tile of the vector from node `i`, and the end of its tiles."""
    return outline.firsts[_index(i)], outline.stops[_index(i)]


@kernel
def neighbour_of(outline: Outline, tile: int) -> int:
    return int(outline.neighbours[uint64(tile)])


@kernel
def rank_of(outline: Outline, i: int) -> int:
    return int(outline.ranks[_index(i)])


@kernel
def empty_row(outline: Outline, i: int) -> None:
    outline.stops[_index(i)] = outline.firsts[_index(i)]


@kernel
def extend_row(outline: Outline, i: int, neighbour: int, kept: bool) -> int:
    """Returns the row's next tile. Unless it is `kept`, the one after it will take its place."""
    tile = outline.stops[_index(i)]
    outline.stops[_index(i)] = tile + kept
    _link(outline, tile, neighbour)
    return int(tile)


@kernel
def _index(i: int) -> Any:
    """Unsigned, so that Numba does not look for negative indices."""
    return uint64(i >> 2)


@kernel
def _link(outline: Outline, tile: int, neighbour: int) -> None:
    outline.neighbours[uint64(tile)] = neighbour
    outline.origins[uint64(tile)] = outline.firsts[_index(neighbour)] - rank_of(outline, neighbour)


@kernel
def _rank_even_rows(system: Laplacian, outline: Outline) -> None:
    rank = 0
    for level in range(2, depth(system), 2):
        for i in tails_of(system, level, level + 1):
            outline.ranks[_index(i)] = rank
            rank += 1


@kernel
def _count_odd_tiles(system: Laplacian, outline: Outline) -> None:
    """Set `stops` to the length of each odd row, until the rows are placed."""
    for i in inner(system):
        outline.stops[_index(i)] = 0
    for level in range(1, depth(system) - 1):
        for i in tails_of(system, level, level + 1):
            for tile in tiles_from(system, i):
                outline.stops[_index(i if level % 2 else heads_of(system, tile))] += 1


@kernel
def _place_rows(system: Laplacian, outline: Outline) -> int:
    """Returns the number of tiles."""
    count = farthest = 0
    for level in range(1, depth(system)):
        for i in tails_of(system, level, level + 1):
            if level % 2:
                count += outline.stops[_index(i)]
            else:
                farthest = max(farthest, _reach(system, outline, level, i))
                count += farthest - rank_of(outline, i) + 1
            outline.stops[_index(i)] = outline.firsts[_index(i + LANES)] = count
    return count


@kernel
def _reach(system: Laplacian, outline: Outline, level: int, i: int) -> int:
    """The highest rank that an even vector may be joined to, through an odd one."""
    farthest = rank_of(outline, system.starts[uint64(level + 1)] - LANES)
    if level + 2 < depth(system):
        for tile in tiles_from(system, i):
            onward = tiles_from(system, heads_of(system, tile))
            if onward.start < onward.stop:
                farthest = max(farthest, rank_of(outline, heads_of(system, onward.stop - 1)))
    return farthest


@kernel
def _link_even_rows(system: Laplacian, outline: Outline) -> None:
    for level in range(2, depth(system), 2):
        for i in tails_of(system, level, level + 1):
            first, stop = row_of(outline, i)
            neighbour, its_level = i, level
            for tile in range(first, stop):
                while neighbour == system.starts[uint64(its_level + 1)]:
                    its_level += 2
                    neighbour = system.starts[uint64(its_level)]
                _link(outline, tile, neighbour)
                neighbour += LANES
