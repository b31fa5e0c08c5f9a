"""The linear solver behind each step, against a dense one."""

import numba
import numpy as np
import pytest

from attnflow.flow.closest import band, conjugate
from attnflow.flow.closest.laplacian import NEGLIGIBLE, Laplacian
from attnflow.flow.closest.outline import draw_outline
from support.networks import softmax

solve = numba.njit(conjugate.solve.py_func)


@numba.njit
def solve_directly(system, work, right, out):
    if draw_outline(system, work.outline):
        band.solve_band(system, work, right, out)


def laplacian(weights, tie):
    """Laid out as in the solver: one vector for both ends, and only the tiles that hold an edge."""
    n_layers, width, _ = weights.shape
    starts = np.r_[0, 4 + width * np.arange(n_layers)]
    edges = np.zeros((starts[-1], starts[-1]), np.float32)
    nodes = [np.arange(width) % 4, *(start + np.arange(width) for start in starts[1:-1])]
    for layer, tails in enumerate(nodes):
        np.add.at(edges, np.ix_(tails, nodes[(layer + 1) % n_layers]), weights[layer])
    tiles = edges.reshape(-1, 4, len(edges) // 4, 4).swapaxes(1, 2).reshape(len(edges) // 4, -1, 16)
    rows, columns = np.nonzero(tiles.any(-1))
    firsts = np.searchsorted(rows, np.arange(len(tiles) + 1))
    ties, halt = np.full((n_layers + 1) * width, tie), np.zeros(1, np.int64)
    heads = (columns * 4).astype(np.uint32)
    return Laplacian(starts, firsts, heads, tiles[rows, columns], ties, halt)


def dense(weights, tie):
    n_layers, width, _ = weights.shape
    edges = np.zeros((n_layers + 1, width, n_layers + 1, width))
    edges[np.arange(n_layers), :, np.arange(n_layers) + 1] = weights
    edges = edges.reshape((n_layers + 1) * width, -1)
    edges = edges + edges.T
    return (np.diag(edges.sum(0) + tie) - edges)[width:-width, width:-width]


def right_side(weights):
    n_layers, width, _ = weights.shape
    return np.random.default_rng(0).normal(size=(n_layers + 1) * width)


def distance(weights, right, out):
    """From the dense solution, in the matrix's own norm, as a part of that solution's."""
    matrix = dense(weights, 1e-9)
    inner = slice(4, 4 + len(matrix))
    expected = np.linalg.solve(matrix, right[inner])
    off = out[inner] - expected
    return (off @ matrix @ off / (expected @ matrix @ expected)) ** 0.5


def error_of(weights, accuracy, threshold):
    """Of conjugate gradients; and the next threshold."""
    system, right = laplacian(weights, 1e-9), right_side(weights)
    out, work = np.zeros_like(right), conjugate.new_conjugate(*weights.shape[:2])
    threshold = solve(system, work, right, out, accuracy, threshold, conjugate.MOST_SWEEPS)
    return distance(weights, right, out), threshold


def network(n_layers, width, sharpness, causal):
    allowed = np.tri(width, dtype=bool) if causal else True
    return softmax(np.random.default_rng(width), n_layers, width, sharpness, allowed).mT.copy()


@pytest.mark.parametrize("threshold", [conjugate.SWEEPS, 0.1, conjugate.FINE])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("n_layers", "width"), [(2, 4), (3, 8), (7, 36), (4, 68)])
@pytest.mark.slow
def test_each_preconditioner_leads_to_the_solution(n_layers, width, causal, threshold):
    error, after = error_of(network(n_layers, width, 2, causal), 1e-5, threshold)
    assert error < 1e-4
    assert after == threshold


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.slow
def test_with_no_threshold_the_first_iteration_is_exact(causal):
    error, _ = error_of(network(12, 36, 10, causal), accuracy=0.99, threshold=0.0)
    assert error < 1e-6


def test_a_deep_peaked_network_turns_from_sweeps_to_elimination():
    weights = network(60, 16, 30, causal=False)
    weights *= 10 ** np.random.default_rng(0).uniform(-8, 0, weights.shape).astype(np.float32)
    rough, threshold = error_of(weights, 1e-6, conjugate.SWEEPS)
    assert rough > 1e-3
    assert threshold < conjugate.SWEEPS
    assert error_of(weights, 1e-6, conjugate.FINE)[0] < 1e-4


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sharpness", [2, 10])
@pytest.mark.parametrize(("n_layers", "width"), [(2, 4), (3, 8), (30, 12), (7, 36), (4, 68)])
@pytest.mark.slow
def test_the_band_gives_the_solution_directly(n_layers, width, sharpness, causal):
    weights = network(n_layers, width, sharpness, causal)
    right = right_side(weights)
    out = np.zeros_like(right)
    solve_directly(laplacian(weights, 1e-9), band.new_band(n_layers, width), right, out)
    assert distance(weights, right, out) < 1e-4


@pytest.mark.parametrize("n_layers", [3, 4, 9, 10])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_band_is_exact_where_tiles_are_absent_or_have_no_weight(n_layers, seed):
    rng, width = np.random.default_rng(seed), 20
    kinds = rng.choice([0, NEGLIGIBLE, 1], (n_layers, width // 4, width // 4))
    kinds[:, *np.diag_indices(width // 4)] = 1
    weights = (rng.random((n_layers, width, width)) * kinds.repeat(4, 1).repeat(4, 2)).astype("f4")
    right = right_side(weights)
    out = np.zeros_like(right)
    solve_directly(laplacian(weights, 1e-9), band.new_band(n_layers, width), right, out)
    assert distance(weights, right, out) < 1e-5


def test_the_sweeps_move_whole_levels_of_a_deep_network_in_few_iterations():
    """Without the chain of merged levels, these iterations come nowhere near the solution."""
    weights = network(200, 8, 1, causal=False)
    right = np.ones_like(right_side(weights))
    out, work = np.zeros_like(right), conjugate.new_conjugate(200, 8)
    solve(laplacian(weights, 1e-9), work, right, out, 1e-9, conjugate.SWEEPS, 6.0)
    assert distance(weights, right, out) < 0.01
