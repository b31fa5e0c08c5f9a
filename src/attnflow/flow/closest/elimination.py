"""An exact solver for the Laplacian of a layered network."""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.flow.closest.laplacian import Laplacian
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.rows import clear
from attnflow.flow.simd.vectors import LANES, is_set, load, splat, store, total


class Band(NamedTuple):
    """Work space. Inner nodes are numbered level by level."""

    weights: Floats  # `[n, gap]` joins nodes `n` and `n + gap`; `[n, 0]` ties `n` to zero
    values: Floats


@entry
def new_band(weight: Floats) -> Band:
    n_layers, width, _ = weight.shape
    n_nodes, reach = (n_layers - 1) * width, 2 * width + LANES
    return Band(np.zeros((n_nodes, reach)), np.zeros(n_nodes + reach))


@entry
def solve_exactly(system: Laplacian, band: Band, right: Floats, out: Floats) -> None:
    """Eliminate the nodes in order, at a cost of O(L T^3).

    A pivot is found as the sum of its node's remaining weights (Grassmann, Taksar and Heyman
    1985). With no subtraction, it stays accurate when weights differ by forty powers of ten.
    """
    width = system.weight.shape[1]
    weights, values = band
    _fill_band(system, right, band)
    for node in range(len(weights)):
        if is_set(system.halt):
            return
        row, reach = weights[node], 2 * width - node % width
        pivot = splat(0.0)
        for gap in range(0, reach, LANES):
            pivot += load(row, gap)
        inverse = 1 / total(pivot)
        for gap in range(1, reach):
            if row[gap] > 0:
                part, other = row[gap] * inverse, weights[node + gap]
                values[node + gap] += part * values[node]
                other[0] += part * row[0]
                for j in range(1, reach - gap, LANES):
                    store(other, j, load(other, j) + load(row, gap + j) * part)
        row[0] = inverse
    for node in range(len(weights) - 1, -1, -1):
        pull = splat(0.0)
        for gap in range(1, 2 * width, LANES):
            pull += load(weights[node], gap) * load(values, node + gap)
        values[node] = (values[node] + total(pull)) * weights[node, 0]
        out[1 + node // width, node % width] = values[node]


@kernel
def _fill_band(system: Laplacian, right: Floats, band: Band) -> None:
    n_layers, width, _ = system.weight.shape
    clear(band.weights)
    for level in range(1, n_layers):
        for i in range(width):
            node = (level - 1) * width + i
            row, band.values[node] = band.weights[node], right[level, i]
            row[0] = system.tie[level, i]
            for j in range(width):
                if level == 1:
                    row[0] += system.weight[0, j, i]
                row[width + j - i if level + 1 < n_layers else 0] += system.weight[level, i, j]
