"""The comparison of runs that the other tests rely on: it passes a tie, and nothing else."""

import json

import pytest

import attnflow
from support.results import assert_same_rows, execute, select

# Head 0 has two cuts within 1e-7 of each other. Rounding decides which one a run stores.
TIED = "Birds sing cat sing and sat bark longer comma it sing a"
ONE, OTHER = [0.6432455, 0.3567545, 0], [0.536038, 0.463962, 0]


def with_cut(tiny, name, shares):
    run = attnflow.run([TIED], f"{name}.db", model=tiny, heads=0)
    ((layers,),) = select(f"{name}.db", "SELECT layers FROM attnflow_heads")
    changed = [[share, *rest] for share, (_, *rest) in zip(shares, json.loads(layers), strict=True)]
    execute(f"{name}.db", f"UPDATE attnflow_heads SET layers = '{json.dumps(changed)}'")
    return run


def test_either_of_two_minimum_cuts_passes(tiny):
    assert_same_rows(with_cut(tiny, "one", ONE), with_cut(tiny, "other", OTHER))


@pytest.mark.parametrize(
    "shares", [[1, 0, 0], [ONE[0] + 2e-4, ONE[1] - 2e-4, ONE[2]], [0.6, 0.2, 0.2]]
)
def test_shares_of_no_minimum_cut_fail(tiny, shares):
    with pytest.raises(AssertionError, match="No minimum cut"):
        assert_same_rows(with_cut(tiny, "one", ONE), with_cut(tiny, "other", shares))
