from functools import cache
from itertools import combinations, permutations
from math import factorial

import networkx as nx
import numpy as np
import pytest

from attnflow import CapacityError, SettingsError, max_flow, max_flow_value, pair_flows, shapley
from attnflow.flow.scores.game import coalition_values, leave_one_out, solo
from attnflow.flow.scores.shapley import exact_shapley, sampled_shapley
from support import oracles
from support.networks import KINDS, random_network, softmax


def fed(capacities, coalition):
    """The network in which only these inputs have edges."""
    closed = capacities.astype(float)
    closed[0, np.setdiff1d(np.arange(closed.shape[1]), list(coalition))] = 0
    return closed


def attention_like(seed, n_tokens, n_layers=3):
    return softmax(np.random.default_rng(seed), n_layers, n_tokens, 2).mT.astype(float)


@pytest.mark.parametrize("kind", KINDS)
def test_pair_flows_are_those_of_networkx(kind):
    capacities = random_network(kind, 1)[:6, :5, :5].astype(float)
    graph, (n_layers, n_tokens, _) = nx.DiGraph(), capacities.shape
    for (layer, i, j), capacity in np.ndenumerate(capacities):
        graph.add_edge((layer, i), (layer + 1, j), capacity=capacity)
    solver = nx.algorithms.flow.edmonds_karp
    expected = [
        [
            nx.maximum_flow_value(graph, (0, i), (n_layers, j), flow_func=solver)
            for j in range(n_tokens)
        ]
        for i in range(n_tokens)
    ]
    assert pair_flows(capacities) == pytest.approx(np.array(expected), rel=1e-9, abs=0)


def test_pair_flows_solve_each_networks_own_targets():
    stack = np.array([attention_like(seed, 4) for seed in range(6)]).reshape(2, 3, 3, 4, 4)
    targets = np.random.default_rng(0).random((2, 3, 4)) < 0.5
    assert (pair_flows(stack, targets) == pair_flows(stack) * targets[..., None, :]).all()
    assert (pair_flows(stack)[1, 2] == pair_flows(stack[1, 2])).all()
    assert pair_flows(stack[:0]).shape == (0, 3, 4, 4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_a_coalition_is_worth_the_same_whatever_was_solved_before(kind, seed):
    capacities, rng = random_network(kind, seed), np.random.default_rng(seed)
    n_tokens = capacities.shape[1]
    growing = rng.permutation(n_tokens) <= np.arange(n_tokens)[:, None]
    coalitions = np.concatenate([growing, rng.random((6, n_tokens)) < 0.5, growing[::2]])
    targets = rng.random(n_tokens) < (0.4 if seed > 1 else 1)
    afresh = max_flow_value([fed(capacities, np.flatnonzero(c)) for c in coalitions], targets)
    (values,) = coalition_values(capacities[None], targets, coalitions)
    assert values == pytest.approx(afresh, rel=1e-9, abs=0)


@pytest.mark.parametrize("kind", ["ordinary", "zeros", "ties", "causal", "one layer", "one token"])
def test_exact_values_are_the_mean_gain_over_every_order(kind):
    capacities = random_network(kind, 3)[:3, :5, :5]
    n_tokens = capacities.shape[1]
    targets = np.arange(n_tokens) != 1
    worth = cache(lambda coalition: oracles.lp_value(fed(capacities, coalition), targets))
    expected = np.zeros(n_tokens)
    for order in permutations(range(n_tokens)):
        for turn, i in enumerate(order):
            expected[i] += worth(frozenset(order[: turn + 1])) - worth(frozenset(order[:turn]))
    values, errors = shapley(capacities, targets)
    assert values == pytest.approx(expected / factorial(n_tokens), abs=1e-7)
    assert not errors.any()
    everyone = frozenset(range(n_tokens))
    alone = [worth(frozenset([i])) for i in range(n_tokens)]
    missed = [worth(everyone) - worth(everyone - {i}) for i in range(n_tokens)]
    assert solo(capacities[None], targets)[0] == pytest.approx(alone, abs=1e-7)
    assert leave_one_out(capacities[None], targets)[0] == pytest.approx(missed, abs=1e-7)


def test_twelve_tokens_are_exact_and_thirteen_are_sampled():
    capacities = attention_like(0, 12)
    coalitions = [c for size in range(13) for c in combinations(range(12), size)]
    worth = dict(
        zip(coalitions, max_flow_value([fed(capacities, c) for c in coalitions]), strict=True)
    )
    last = sum(
        factorial(len(c)) * factorial(11 - len(c)) * (worth[(*c, 11)] - worth[c])
        for c in coalitions
        if 11 not in c
    )
    values, errors = shapley(capacities)
    assert (values[11], errors.max()) == (pytest.approx(last / factorial(12), rel=1e-9), 0)
    assert shapley(attention_like(0, 13)).errors.min() > 0


@pytest.mark.parametrize("n_tokens", [7, 20])
def test_efficiency_symmetry_the_null_player_and_the_bounds(n_tokens):
    stack = np.array([attention_like(seed, n_tokens) for seed in range(5)])
    stack[:, 0, 1] = stack[:, 0, 4]
    stack[:, 0, 2] = 0
    stack[:, 0, 3], stack[:, 1, 5] = np.eye(n_tokens)[5], 0  # Its one edge is a dead end.
    values, errors = shapley(stack)
    assert values.sum(-1) == pytest.approx(max_flow_value(stack), rel=1e-9)
    assert (
        abs(values[:, 1] - values[:, 4]) <= 4 * np.hypot(errors[:, 1], errors[:, 4]) + 1e-9
    ).all()
    assert not values[:, 2:4].any()
    assert not errors[:, 2:4].any()
    ends = np.ones(n_tokens, bool)
    for share in (values, max_flow(stack).nodes[:, 0]):
        assert (leave_one_out(stack, ends) <= share + 1e-6).all()
        assert (share <= solo(stack, ends) + 1e-6).all()


@pytest.mark.parametrize("n_targets", [1, 10])
def test_two_standard_errors_cover_the_truth_about_19_times_in_20(n_targets):
    stack = np.array([attention_like(seed, 10) for seed in range(8)])
    targets = np.tile(np.arange(10) < n_targets, (8, 1))
    truth = exact_shapley(stack, targets).values
    samples = [sampled_shapley(stack, targets, 200, seed) for seed in range(25)]
    deviations = np.array([(values - truth) / errors for values, errors in samples])
    assert 0.93 < (abs(deviations) < 1.96).mean() < 0.975


def test_an_input_that_never_came_first_is_not_given_an_error_of_zero():
    capacities = np.zeros((2, 60, 60))
    capacities[0, :, 0] = capacities[1, 0, 0] = 1  # The first to be fed takes all.
    values, errors = shapley(capacities, samples=40)
    assert (values == 0).any()
    assert (abs(values - 1 / 60) < 3 * errors).all()


def test_samples_depend_on_the_seed_alone():
    stack = np.array([attention_like(seed, 15) for seed in range(3)])
    together = shapley(stack)
    assert np.array_equal(np.array(together)[:, 2], shapley(stack[2]))
    assert (shapley(stack, seed=1).values != together.values).any()
    assert shapley(stack, samples=800).errors == pytest.approx(together.errors / 2, rel=0.4)


@pytest.mark.parametrize("score", [shapley, pair_flows])
@pytest.mark.parametrize("capacities", [[[[np.nan]]], [[[-1]]], [[1, 2], [3, 4]]])
def test_bad_capacities_are_refused(score, capacities):
    with pytest.raises(CapacityError):
        score(capacities)


def test_too_few_samples_for_an_error_are_refused():
    with pytest.raises(SettingsError, match="from 10"):
        shapley(np.ones((1, 2, 2)), samples=2)
