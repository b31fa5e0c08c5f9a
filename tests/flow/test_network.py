import numpy as np
import pytest

from attnflow import max_flow
from attnflow.flow.measures import measure_layers
from attnflow.flow.network import adjust, orient
from support import oracles
from support.networks import KINDS, random_network, softmax


def entropy(layers):
    return measure_layers(layers[None], np.zeros((1, layers.shape[-1]), bool)).entropy[0]


def test_float32_rounding_does_not_choose_between_cuts_that_tie():
    """Cutting either layer whole costs one row for each token, so the first layer must win."""
    rng = np.random.default_rng(0)
    near_even = (1 + 1e-3 * rng.random((50, 2, 7, 7))).astype(np.float32)
    near_even[:, 1] = np.eye(7)
    attention = near_even / near_even.sum(-1, keepdims=True)
    assert len({*max_flow(attention.mT).source_side[:, 1].sum(-1)}) > 1
    flow = max_flow(adjust(attention, np.ones((1, 7), bool), 0, keys_first=True).mT)
    assert (flow.cut_shares == [1, 0]).all()


def test_rows_that_are_no_distribution_are_left_alone():
    weights = np.array([[[[0.5, 0.25], [0.0, 0.0]]]])
    assert (adjust(weights, np.ones((1, 2), bool), 0, keys_first=False) == weights).all()


@pytest.mark.parametrize("keys_first", [True, False])
@pytest.mark.parametrize("n_tokens", [2, 4, 7, 33])
def test_dropping_and_the_residual_follow_their_definitions(n_tokens, keys_first):
    rng = np.random.default_rng(n_tokens)
    attention = softmax(rng, 6 * 3, n_tokens, 3).reshape(6, 3, n_tokens, n_tokens)
    kept = rng.random((6, n_tokens)) < 0.7
    kept[0], kept[:, -1] = True, True
    for weights, given, keep in zip(
        adjust(attention, kept, 0.3, keys_first), attention, kept, strict=True
    ):
        rows = given.astype(float) * keep
        rows = 0.7 * rows / rows.sum(-1, keepdims=True) + 0.3 * np.eye(n_tokens)
        assert weights == pytest.approx(rows * keep[:, None], rel=1e-12, abs=0)


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"all zero", "zeros", "ties"}))
def test_entropy_is_that_of_numpys_logarithm(kind):
    for seed in range(4):
        layers = random_network(kind, seed)
        expected = [oracles.entropy(layer.astype(float)) for layer in layers]
        assert entropy(layers) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("keys_first", [True, False])
@pytest.mark.parametrize("n_tokens", [1, 3, 4, 9, 18])
@pytest.mark.parametrize("n_sentences", [1, 5])
def test_a_layers_measures_are_numpys_sums(n_sentences, n_tokens, keys_first):
    rng = np.random.default_rng(n_tokens)
    edges = orient(rng.random((5, 3, n_tokens, n_tokens)), keys_first)
    special = rng.random((n_sentences, n_tokens)) < 0.4
    found, totals = measure_layers(edges, special), edges.sum((2, 3))
    assert found.by_key == pytest.approx(edges.sum(2), rel=1e-12)
    assert found.total == pytest.approx(totals, rel=1e-12)
    on_special = (edges * special[:, None, None]).sum((2, 3))
    assert found.special_share == pytest.approx(on_special / totals, rel=1e-12)
    with pytest.raises(ValueError, match="do not fit"):
        measure_layers(edges, special[:, 1:])


def test_one_edge_has_no_entropy_and_none_has_nan():
    layers = np.array([np.diag([0.7, 0]), np.zeros((2, 2)), np.diag([np.nan, 1])])
    np.testing.assert_allclose(entropy(layers), [0, np.nan, np.nan], rtol=0, atol=0)


@pytest.mark.parametrize("keys_first", [True, False])
@pytest.mark.parametrize("n_tokens", [1, 2, 8, 19])
def test_triangles_give_the_capacities_of_their_matrices(n_tokens, keys_first):
    rng, allowed = np.random.default_rng(n_tokens), np.tri(n_tokens, dtype=bool)
    whole = np.stack([softmax(rng, 3, n_tokens, allowed=allowed) for _ in range(2)])
    options = (rng.random((2, n_tokens)) < 0.8, 0.25, keys_first)
    assert (
        adjust(whole[..., allowed], *options, packed=not allowed.all()) == adjust(whole, *options)
    ).all()
    with pytest.raises(ValueError, match="does not fit"):
        adjust(whole[..., allowed][..., 1:], *options, packed=not allowed.all())
