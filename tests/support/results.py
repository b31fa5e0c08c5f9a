"""Reading and comparing what a run has stored."""

import json
from functools import cache
from itertools import compress

import numpy as np
import pandas as pd

import attnflow
from attnflow.core import series
from attnflow.core.results import NETWORKS, ResultsBuilder
from attnflow.db.database import Database
from attnflow.db.read.query import fetch, query
from attnflow.db.schema import views
from attnflow.db.schema.dialects import literal
from support import oracles

RESULT_VIEWS = views.NAMES[1:]
# The options that fill every view.
EVERYTHING = {"store": "edges", "scores": "solo,leave-one-out"}
_HEAD = ["sentence", "head"]
_CUT_COLUMNS = {"head_flows": "bottleneck_layer", "layer_flows": "cut_share"}
_CLOSE, _ROUNDING = 1e-4, 3e-6


def select(db, statement):
    """As `attnflow sql` does. With files, that cannot see the private tables, and this can."""
    with Database(db) as database:
        if "attnflow_" in statement:
            return fetch(database, statement).rows
        with query(database.open(), statement) as rows:
            return list(rows.each())


def execute(db, statement):
    """It is tried again if it deadlocks with a worker."""
    with Database(db) as database:
        database.transact(lambda connection: connection.exec_driver_sql(statement))


def count_done(db):
    """Sentences done in all runs; 0 while there is no database."""
    try:
        with Database(db) as database:
            database.open()
        return select(db, "SELECT coalesce(sum(done), 0) FROM runs")[0][0]
    except attnflow.DatabaseError:
        return 0


def assert_same_rows(run, reference, views=RESULT_VIEWS):
    """The cuts of two runs may differ, but only where both are minimal."""
    read = cache(_rows)
    tied = _tied_heads(run, reference, read) if _CUT_COLUMNS.keys() & set(views) else []
    for view in sorted(_views_with_rows(run, views) | _views_with_rows(reference, views)):
        found, expected = (read(each, view).copy() for each in (run, reference))
        for frame in (found, expected) if view in _CUT_COLUMNS else ():
            frame.loc[frame.set_index(_HEAD).index.isin(tied), _CUT_COLUMNS[view]] = 0
        if not _plainly_agree(found, expected):
            pd.testing.assert_frame_equal(
                found, expected, check_dtype=False, rtol=0, atol=_CLOSE, obj=view
            )


def assert_summarised(run):
    heads = run.to_pandas("head_flows").eval("value = max_flow / n_tokens")
    scores = run.to_pandas("word_scores").rename(columns={"score": "value"})
    flows = run.to_pandas("word_flows", level=0).assign(method="flow_share")
    words = pd.concat([flows.rename(columns={"flow_share": "value"}), scores])
    words = words.groupby(["method", "sentence", "word_index", "word", "head"]).value.mean()
    words = words.reset_index().assign(word=lambda rows: rows.word.str[:200])
    stored = run.to_pandas("sentences").set_index("sentence").mean_max_flow.dropna()
    np.testing.assert_allclose(stored, heads.groupby("sentence").max_flow.mean())
    for view, rows, key in (
        ("head_summary", heads.assign(method="flow_per_token"), ["head"]),
        ("word_summary", words, ["word", "head"]),
    ):
        found = run.to_pandas(view).set_index(key).sort_index().drop(columns="run")
        for method, part in rows.groupby("method"):
            name = method.replace("-", "_")
            expected = part.groupby(key).value.agg(["size", "mean", "std"])
            assert found.index.equals(expected.index)
            shown = found[["n", name, f"{name}_sd"]]
            np.testing.assert_allclose(shown, expected, rtol=1e-9, atol=1e-7)
            found = found.drop(columns=[name, f"{name}_sd"])
        assert found.drop(columns="n").isna().all().all()


def _plainly_agree(found, expected):
    """The usual case. With a tolerance, pandas compares one value at a time, which is slow."""

    def agree(ours, theirs):
        if ours.dtype == theirs.dtype == np.float64:
            return np.allclose(ours, theirs, rtol=0, atol=_CLOSE, equal_nan=True)
        return ours.equals(theirs)

    same_shape = found.columns.equals(expected.columns) and found.index.equals(expected.index)
    return same_shape and all(agree(found[name], expected[name]) for name in found)


def _views_with_rows(run, views):
    """Most views of a run are empty, and one query finds that sooner than a frame of each."""
    tests = [f"EXISTS (SELECT 1 FROM {view} WHERE run = {literal(run.name)})" for view in views]
    (filled,) = select(run._database.backend.address, f"SELECT {', '.join(tests)}")
    return set(compress(views, filled))


def _frame(run, view):
    frame = run.to_pandas(view)
    frame.attrs.clear()  # pandas would copy them for each column that is read.
    return frame


def _rows(run, view):
    """Each database spaces and orders JSON in its own way."""
    rows = _frame(run, view).drop(columns="run")
    for name in {"meta", "tags"} & {*rows}:
        rows[name] = rows[name].map(json.loads, na_action="ignore")
    return rows


def _tied_heads(run, reference, read):
    """The sentence and head of each network whose cut differs between the runs."""
    cuts = [_cuts(read(each, "layer_flows"), read(each, "head_flows")) for each in (run, reference)]
    assert cuts[0].index.equals(cuts[1].index), "The runs hold different heads"
    tied = cuts[0].index[~np.isclose(*cuts, rtol=0, atol=_CLOSE, equal_nan=True).all(1)].tolist()
    for sentence, head in tied:
        analysis = reference.analyze(sentence, device="cpu")
        for cut in cuts:
            *shares, bottleneck = cut.loc[sentence, head]
            assert_minimal(analysis, head, np.array(shares))
            assert shares[int(bottleneck)] == max(shares)
    return tied


def assert_minimal(analysis, head, shares):
    """Some cut has these shares, and is no larger than a flow that a linear programme finds."""
    attention = analysis.attention[analysis.index_of(head)]
    capacities = attention.mT if analysis.settings.keys_first else attention
    targets = analysis.flows.encodings["target"][0]
    value = oracles.lp_value(capacities, targets)
    assert abs(shares.sum() - 1) < _ROUNDING
    assert oracles.has_cut(capacities, targets, shares * value, _ROUNDING * value), (
        f"No minimum cut of head {head} of {analysis.text!r} has the shares {shares}"
    )


def _cuts(layer_flows, head_flows):
    shares = layer_flows.pivot(index=_HEAD, columns="layer", values="cut_share")
    return shares.join(head_flows.set_index(_HEAD).bottleneck_layer)


def ones_for(batch, head, n_layers):
    """The least results that a job can store, with no solving."""
    rows, count = ResultsBuilder(), len(batch)
    keys = {"sentence": batch.sentences, "head": [head] * count}
    rows.add(NETWORKS, **keys, bottleneck_layer=[0] * count, max_flow=np.ones(count))
    rows.add_series("layers", series.LAYERS, np.ones((count, len(series.LAYERS), n_layers)), **keys)
    return rows.build()
