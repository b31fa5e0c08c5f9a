import functools

import numba
import numpy as np
import pytest

from attnflow import CapacityError, SolverError, max_flow, max_flow_value
from attnflow.core.network.sides import Sides
from attnflow.flow import kernels, solve
from attnflow.flow.closest.imbalance import drop_implied_bounds
from attnflow.flow.sides import add_bypass_edges
from support import oracles
from support.networks import KINDS, random_network, softmax

every_network = pytest.mark.parametrize(
    ("kind", "seed"), [(kind, seed) for kind in KINDS for seed in range(6)]
)


STEPS = (
    "_push",
    "find_source_side",
    "find_supply",
    "gather_side",
    "scatter_potentials",
    "start_evenly",
    "start_half_full",
    "write_flow",
    "is_proved",
)
callable_from_python = functools.cache(lambda kernel: numba.njit(kernel.py_func))


def assert_is_a_maximum_flow(capacities, flow, targets=None):
    slack = 1e-6 * flow.value
    assert flow.value == pytest.approx(oracles.lp_value(capacities, targets), rel=1e-6, abs=0)
    assert ((flow.edges >= 0) & (flow.edges <= capacities)).all()
    assert np.abs(flow.edges.sum(2) - flow.nodes[:-1]).max() <= slack
    assert np.abs(flow.edges.sum(1) - flow.nodes[1:]).max() <= slack
    assert np.abs(flow.nodes.sum(1) - flow.value).max() <= slack
    assert flow.source_side[0].all()
    assert not flow.source_side[-1, slice(None) if targets is None else targets].any()
    cut = oracles.cut_by_layer(capacities, flow.source_side)
    assert flow.cut == pytest.approx(cut, rel=1e-12, abs=0)
    assert cut.sum() == pytest.approx(flow.value, rel=1e-6, abs=0)


@every_network
def test_the_flow_is_a_maximum_flow_and_the_closest(kind, seed):
    capacities = random_network(kind, seed)
    flow = max_flow(capacities)
    assert_is_a_maximum_flow(capacities, flow)
    assert max_flow_value(capacities) == flow.value
    assert oracles.closeness_gap(capacities, flow.edges) <= 2e-5 * flow.value


def translation(seed, n_source=7, n_decoded=5):
    """Like one sign of a step's relevance: half the edges are absent, and sizes vary widely."""
    rng, length = np.random.default_rng(seed), n_source + n_decoded
    sides, decoded = Sides.of(9, encoder_layers=3), np.arange(length) >= n_source
    shape = (1, 9, length, length)
    weights = rng.lognormal(0, 2, shape) * (rng.random(shape) < 0.5) * sides.edges(decoded)
    residuals, kept = rng.lognormal(2, 1, shape[:3]), np.ones((1, length), bool)
    capacities, _ = add_bypass_edges(weights, kept, residuals, sides.idle(decoded[None]))
    return capacities[0].mT, np.arange(length) == length - 1


@pytest.mark.parametrize("seed", range(10))
def test_a_network_with_bypass_edges_gets_the_closest_flow(seed):
    capacities, targets = translation(seed)
    flow = max_flow(capacities, targets)
    assert_is_a_maximum_flow(capacities, flow, targets)
    assert oracles.closeness_gap(capacities, flow.edges, targets) <= 2e-5 * flow.value


def test_a_nodes_only_free_edge_does_not_run_backwards_if_the_cut_supplies_the_node():
    """The cut brings 1 to node 0 of level 2. Its outlet is narrow, and that of node 1 is wide."""
    capacities = np.zeros((3, 3, 3))
    capacities[0, 0, :2] = 0.1, 5
    capacities[1, 0, :2], capacities[1, 1, 0] = 5, 1
    capacities[2, :2, 0] = 1.1, 50
    expected = np.zeros((3, 3))
    expected[0, 1], expected[1, 0] = 0.1, 1
    assert max_flow(capacities).edges[1] == pytest.approx(expected, abs=1e-6)


def test_the_closeness_check_rejects_another_maximum_flow():
    capacities = np.array([[[3.0, 0], [1, 0]], [[2, 0], [0, 0]]])
    closest, other = np.array([[[1.5, 0], [0.5, 0]], [[2, 0], [0, 0]]]), capacities.copy()
    other[0, :, 0] = [1.49, 0.51]
    assert max_flow(capacities).edges == pytest.approx(closest)
    assert oracles.closeness_gap(capacities, other) > 1e-2


@every_network
def test_renumbering_nodes_only_renumbers_the_flow(kind, seed):
    capacities = random_network(kind, seed)
    n_layers, n_tokens, _ = capacities.shape
    orders = np.random.default_rng(seed).permuted(
        np.tile(np.arange(n_tokens), (n_layers + 1, 1)), axis=1
    )
    edges = (np.arange(n_layers)[:, None, None], orders[:-1, :, None], orders[1:, None, :])
    flow, renumbered = max_flow(capacities), max_flow(capacities[edges])
    assert np.abs(renumbered.edges - flow.edges[edges]).max() <= 1e-6 * flow.value
    assert np.abs(renumbered.cut - flow.cut).max() <= 1e-6 * flow.value


@pytest.mark.parametrize("kind", ["ordinary", "zeros", "ties", "causal", "32 layers"])
@pytest.mark.parametrize("seed", range(4))
def test_only_targets_reach_the_sink(kind, seed):
    capacities = random_network(kind, seed)
    targets = np.arange(capacities.shape[1]) % 3 == 0
    flow = max_flow(capacities, targets)
    assert_is_a_maximum_flow(capacities, flow, targets)
    assert not flow.nodes[-1, ~targets].any()
    assert max_flow_value(capacities, targets) == flow.value
    assert oracles.closeness_gap(capacities, flow.edges, targets) <= 2e-5 * flow.value


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_has_the_smallest_source_side_despite_rounding(seed):
    whole = np.random.default_rng(seed).integers(0, 3, (4, 3, 3))
    expected = oracles.smallest_minimum_cut(whole)
    for scale in (1, 0.1, 1e-9 / 3, 1e9 / 7):
        assert (max_flow(whole * scale).source_side == expected).all()


def test_the_bottleneck_is_the_lowest_layer_on_a_tie_and_absent_at_zero_flow():
    tie = np.array([np.diag([0.1 + 0.2, 1]), np.diag([1, 0.3])])
    flow = max_flow([tie, tie[:, ::-1, ::-1] * [[[2]], [[1]]], 0 * tie])
    assert flow.cut_shares[0] == pytest.approx([0.5, 0.5])
    assert flow.bottleneck_layer.tolist() == [0, 0, -1]
    assert max_flow([np.diag([0.3, 1]), np.diag([1, 0.1 + 0.2])]).bottleneck_layer == 0
    assert max_flow([np.diag([0.3, 1]), np.diag([1, 0.31])]).bottleneck_layer == 1
    assert np.isnan(flow.cut_shares[2]).all()


def test_a_value_far_below_the_largest_capacity_keeps_its_digits():
    capacities = softmax(np.random.default_rng(0), 5, 6).astype(float)
    capacities[2] *= 1e-40
    assert max_flow(capacities).value == pytest.approx(capacities[2].sum(), rel=1e-9, abs=0)


@pytest.mark.parametrize("vast", [2**31 - 1, 1e12, 2**63 - 1, 1e100])
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_edges_that_are_as_good_as_unlimited_still_give_the_closest_flow(vast, share):
    rng = np.random.default_rng(0)
    for _ in range(25):
        ordinary, unlimited = rng.random((4, 5, 5)), rng.random((4, 5, 5)) < share
        unlimited[rng.integers(4)] = False
        capacities, tame = (np.where(unlimited, size, ordinary) for size in (vast, 1e6))
        flow, expected = max_flow(capacities), max_flow(tame)
        assert flow.value == max_flow_value(capacities) == pytest.approx(oracles.lp_value(tame))
        assert (flow.source_side == expected.source_side).all()
        assert np.abs(flow.edges - expected.edges).max() <= 1e-4 * flow.value


def test_a_flow_far_below_most_capacities_is_still_conserved_and_the_closest():
    capacities = softmax(np.random.default_rng(0), 5, 6).astype(float)
    slight, vanishing = (
        max_flow(capacities * np.c_[[1, 1, s, 1, 1]][..., None]) for s in (1e-6, 1e-40)
    )
    assert vanishing.nodes * 1e40 == pytest.approx(slight.nodes * 1e6, abs=1e-3)


def test_many_deep_peaked_networks_all_pass_the_check():
    rng = np.random.default_rng(0)
    for sharpness in (5, 10, 30, 100):
        causal = np.tri(9, dtype=bool) if sharpness <= 10 else True
        stack = softmax(rng, 60 * 30, 9, sharpness, causal).reshape(60, 30, 9, 9)
        for networks in (stack, stack.swapaxes(2, 3)):
            flow = max_flow(networks)
            assert flow.nodes.sum(-1) == pytest.approx(np.tile(flow.value[:, None], 31), rel=1e-6)


@pytest.mark.parametrize("n_tokens", [*range(1, 10), 63, 64, 65, 128, 131])
def test_every_width_is_solved_alike_in_float32_and_float64(n_tokens):
    narrow = softmax(np.random.default_rng(n_tokens), 3, n_tokens, 4).mT
    flow, wide = max_flow(narrow), narrow.astype(float)
    assert_is_a_maximum_flow(wide, flow)
    assert (flow.edges == max_flow(wide).edges).all()


def test_a_stack_gives_what_each_network_gives_alone():
    stack = softmax(np.random.default_rng(1), 24, 5, 8).reshape(2, 3, 4, 5, 5)
    stack[0, 1] = 0
    stack.flags.writeable = False
    together = max_flow(stack)
    assert together.nodes.shape == together.source_side.shape == (2, 3, 5, 5)
    assert (max_flow_value(stack) == together.value).all()
    for index in np.ndindex(2, 3):
        assert (max_flow(stack[index]).edges == together.edges[index]).all()
    assert max_flow(stack[:0]).value.shape == (0, 3)


@pytest.mark.parametrize("solver", [max_flow, max_flow_value])
@pytest.mark.parametrize(
    ("capacities", "message"),
    [
        ([[[1, -1e-300], [0, 1]]], r"\(0, 0, 1\) is -1e-300"),
        ([[[1.0]], [[np.nan]]], r"\(1, 0, 0\) is nan"),
        ([[[np.inf]]], "is inf"),
        ([[[1e200]]], "from 0 to 1e"),
        (np.ones((2, 2)), "shape"),
        (np.ones((2, 3, 4)), "shape"),
        (np.ones((0, 2, 2)), "at least one layer"),
        (np.ones((2, 0, 0)), "one token"),
        ([[[1, 2], [3]]], "regular array"),
        ([[["a"]]], "real numbers"),
        (np.ones((1, 1, 1), complex), "real numbers"),
    ],
)
def test_bad_capacities_are_refused(solver, capacities, message):
    with pytest.raises(CapacityError, match=message):
        solver(capacities)


@pytest.mark.parametrize("targets", [[0, 1], [True] * 3, [True], "first"])
def test_bad_targets_are_refused(targets):
    with pytest.raises(CapacityError, match="mask of booleans"):
        max_flow(np.ones((1, 2, 2)), targets)


def test_the_check_catches_a_leak_a_shortfall_and_nan():
    def proved(flow, value=2.0):
        return callable_from_python(kernels.is_proved)(flow, value, 2.0, 2e-6, np.zeros((3, 4)))

    good = np.zeros((2, 4, 4))
    good[:, :2, :2] = 0.5
    leaky, spoiled = good.copy(), good.copy()
    leaky[1, :2, 0] += [1e-5, -1e-5]
    spoiled[1, 0, 0] = np.nan
    assert proved(good)
    assert not any([proved(leaky), proved(spoiled), proved(good * 0.99999), proved(good, 1.99999)])


def in_python(monkeypatch):
    """Run the outer loop in Python, so that its steps can be swapped."""
    monkeypatch.setattr(solve, "solve_flows", kernels.solve_flows.py_func)
    monkeypatch.setattr(kernels, "_find_potentials", kernels._find_potentials.py_func)
    for name in STEPS:
        monkeypatch.setattr(kernels, name, callable_from_python(getattr(kernels, name)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_sure_method_finds_the_flow_that_the_quick_one_does(kind, monkeypatch):
    capacities = random_network(kind, 1)
    quick = max_flow(capacities)
    in_python(monkeypatch)
    monkeypatch.setattr(kernels, "balance_quickly", lambda *arguments: False)
    assert np.abs(max_flow(capacities).edges - quick.edges).max() <= 1e-6 * quick.value


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_sure_method_takes_over_from_the_quick_one_among_bypass_edges(seed, monkeypatch):
    network = translation(seed)
    quick, give_up = max_flow(*network), callable_from_python(drop_implied_bounds)
    in_python(monkeypatch)
    monkeypatch.setattr(kernels, "balance_quickly", lambda state, _: give_up(state))
    assert np.abs(max_flow(*network).edges - quick.edges).max() <= 1e-6 * quick.value


@pytest.mark.slow
def test_a_flow_that_is_not_proved_is_not_returned(monkeypatch):
    in_python(monkeypatch)
    monkeypatch.setattr(kernels, "_find_potentials", lambda *arguments: None)
    with pytest.raises(SolverError, match="could not prove"):
        max_flow([[[3, 0], [1, 0]], [[2, 0], [0, 0]]])


@every_network
def test_two_threads_give_the_very_same_flow_as_one(kind, seed, monkeypatch):
    network, calls = random_network(kind, seed), []
    alone = solve.try_max_flow(network)
    monkeypatch.setattr(solve, "SLOW_EDGES", 0)
    monkeypatch.setattr(solve, "usable_cores", lambda: 2)
    monkeypatch.setattr(
        solve, "solve_flows", lambda *given: calls.append(kernels.solve_flows(*given))
    )
    shared = solve.try_max_flow(network, threads=True)
    assert len(calls) == 4
    for name, expected in vars(alone).items():
        np.testing.assert_array_equal(getattr(shared, name), expected)


def test_two_threads_fail_a_network_with_nan(monkeypatch):
    monkeypatch.setattr(solve, "SLOW_EDGES", 0)
    monkeypatch.setattr(solve, "usable_cores", lambda: 2)
    found = solve.try_max_flow(np.full((3, 4, 4), np.nan), threads=True)
    assert np.isnan(found.value)
    assert not found.edges.any()
