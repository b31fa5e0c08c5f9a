"""The linear solver behind each step, against a dense one."""

import numba
import numpy as np
import pytest

from attnflow.flow.closest import conjugate
from attnflow.flow.closest.laplacian import Laplacian
from support.networks import softmax

solve = numba.njit(conjugate.solve.py_func)


def laplacian(weights, tie):
    """Only the tiles that hold an edge are kept, as in the solver."""
    n_layers, width, _ = weights.shape
    tiles = weights.reshape(-1, 4, width // 4, 4).swapaxes(1, 2).reshape(-1, width // 4, 16)
    rows, columns = np.nonzero(tiles.any(-1))
    firsts = np.searchsorted(rows, np.arange(len(tiles) + 1))
    heads = (rows * 4 // width + 1) * width + columns * 4
    ties, halt = np.full((n_layers + 1, width), tie), np.zeros(1, np.int64)
    return Laplacian(firsts, heads.astype(np.uint32), tiles[rows, columns], ties, halt)


def dense(weights, tie):
    n_layers, width, _ = weights.shape
    edges = np.zeros((n_layers + 1, width, n_layers + 1, width))
    edges[np.arange(n_layers), :, np.arange(n_layers) + 1] = weights
    edges = edges.reshape((n_layers + 1) * width, -1)
    edges = edges + edges.T
    return (np.diag(edges.sum(0) + tie) - edges)[width:-width, width:-width]


def error_of(weights, accuracy, threshold):
    """In the matrix's own norm, as a part of the solution's; and the next threshold."""
    n_layers, width, _ = weights.shape
    right = np.random.default_rng(0).normal(size=(n_layers + 1, width))
    out, work = np.zeros_like(right), conjugate.new_conjugate(n_layers, width)
    threshold = solve(laplacian(weights, 1e-9), work, right, out, accuracy, threshold)
    matrix = dense(weights, 1e-9)
    expected = np.linalg.solve(matrix, right[1:-1].ravel())
    off = out[1:-1].ravel() - expected
    return (off @ matrix @ off / (expected @ matrix @ expected)) ** 0.5, threshold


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
