"""A batch's short way through the kernels, beside the way that serves every option."""

import numpy as np
import pytest

from attnflow.core.batches import Batch
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.results import Flat, ResultsBuilder
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import TOKEN
from attnflow.flow import batch as batches
from support.networks import softmax

LAYERS, LENGTHS = 3, [1, 3, 3, 4, 9, 9, 9]


def random_job(options, causal):
    rng, settings = np.random.default_rng(0), Settings.from_options(**options)
    encodings, weights = [], []
    for length in LENGTHS:
        tokens = np.zeros(length, TOKEN)
        tokens["special"], tokens["target"] = rng.random((2, length)) < [[0.3], [0.7]]
        tokens["kept"] = ~(tokens["special"] & settings.drops)
        allowed = np.tri(length, dtype=bool) | (not causal)
        encodings.append(tokens)
        weights.append(softmax(rng, LAYERS, length, 2, allowed)[:, allowed].ravel())
    batch = Batch(0, [5, 2, 8, 0, 1, 7, 9], encodings, [Objective()] * len(LENGTHS))
    spec = NetworkSpec(settings, LAYERS, 2, causal)
    return spec, batch, spec.heads[-1], np.concatenate(weights)


def results_of(job):
    rows = ResultsBuilder()
    batches.add_batch(rows, *job)
    return rows.build()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"direction": "query-to-key"},
        {"drop": "special", "residual": 0.3},
        {"heads": "mean", "store": "inputs"},
        {"store": "heads"},
    ],
    ids=str,
)
def test_both_ways_give_the_very_same_tables(options, causal, monkeypatch):
    job = random_job(options, causal)
    with monkeypatch.context() as patch:
        patch.delattr(batches, "solve")
        short = results_of(job)
    monkeypatch.setattr(batches, "_wants_only_plain_flows", lambda spec: False)
    expected = results_of(job)
    assert short.failures == expected.failures == {}
    assert short.tables.keys() == expected.tables.keys()
    for name, table in expected.tables.items():
        found = short.tables[name]
        assert found.schema == table.schema
        assert all(found[key] == table[key] for key in table.column_names if key != "series")
        if "series" in table.column_names:
            np.testing.assert_equal(vars(Flat.of(found)), vars(Flat.of(table)))


@pytest.mark.parametrize(
    ("options", "table"),
    [
        ({"store": "edges"}, "token_edges"),
        ({"scores": "rollout"}, "token_scores"),
    ],
)
def test_a_run_that_wants_more_than_flows_gets_it(options, table):
    assert table in results_of(random_job(options, causal=False)).tables


def test_attention_that_is_no_number_fails_its_own_sentence_alone():
    *job, tensor = random_job({}, causal=False)
    tensor[-1] = np.nan
    assert results_of((*job, tensor)).failures == {
        9: "chain 1: the model's attention is NaN, infinite or negative"
    }
