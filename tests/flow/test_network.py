import numpy as np

from attnflow import max_flow
from attnflow.flow.network import adjust


def test_float32_rounding_does_not_choose_between_cuts_that_tie():
    """Cutting either layer whole costs one row for each token, so the first layer must win."""
    rng = np.random.default_rng(0)
    near_even = (1 + 1e-3 * rng.random((50, 2, 7, 7))).astype(np.float32)
    near_even[:, 1] = np.eye(7)
    attention = near_even / near_even.sum(-1, keepdims=True)
    assert len({*max_flow(attention.mT).source_side[:, 1].sum(-1)}) > 1
    flow = max_flow(adjust(attention, np.ones((1, 7), bool), 0).mT)
    assert (flow.cut_shares == [1, 0]).all()


def test_rows_that_are_no_distribution_are_left_alone():
    weights = np.array([[[0.5, 0.25], [0.0, 0.0]]])
    assert (adjust(weights, np.ones(2, bool), 0) == weights).all()
