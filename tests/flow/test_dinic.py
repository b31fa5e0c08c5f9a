import numpy as np
import pytest

from attnflow import max_flow
from attnflow.flow import dinic
from support.networks import KINDS, random_network


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_dinics_flow_is_a_maximum_flow_at_any_scale(kind, seed):
    capacities = random_network(kind, seed).astype(float)
    targets = np.arange(capacities.shape[1]) % (1 + seed // 2) == 0
    flow, exact = dinic.try_dinic(capacities[None], targets[None]), max_flow(capacities, targets)
    (edges,) = flow.edges
    assert flow.value[0] == pytest.approx(exact.value, rel=1e-6, abs=0)
    assert (edges >= 0).all()
    assert (edges <= capacities + 1e-9 * exact.value).all()
    assert (edges[:-1].sum(1) == edges[1:].sum(2)).all()
    assert not flow.nodes[0, -1, ~targets].any()
    assert (flow.nodes[0].sum(-1) == flow.value).all()
    assert (flow.cut[0] == exact.cut).all()


def test_a_flow_of_the_wrong_value_or_from_bad_capacities_is_not_returned(monkeypatch):
    stack, ends = np.ones((2, 2, 2, 2)), np.ones((1, 2), bool)
    stack[1, 0, 0, 0] = np.nan
    assert dinic.try_dinic(stack, ends).value == pytest.approx([4, np.nan], nan_ok=True)
    monkeypatch.setattr(dinic, "_whole_flow", lambda capacities, targets: 0.999 * capacities)
    assert np.isnan(dinic.try_dinic(stack, ends).value).all()
