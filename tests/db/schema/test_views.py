from datetime import datetime

import numpy as np
import pytest

import attnflow
from attnflow.db.database import Database
from attnflow.db.schema import views
from support import oracles
from support.corpora import sentences, write_corpus
from support.models import TEXTS
from support.results import assert_same_rows, execute, select


@pytest.mark.parametrize("direction", ["key-to-query", "query-to-key"])
def test_every_column_is_what_the_docs_define(db, tiny, direction):
    run = attnflow.run(TEXTS, db, model=tiny, direction=direction, heads="1,2", store="edges")
    rows = {
        view: run.to_pandas(view).query("sentence == 2 and head == 2")
        for view in ("head_flows", "layer_flows", "token_flows", "edge_flows")
    }
    attention = oracles.plain_attention(tiny, TEXTS[2])[:, 2]
    length, forward = attention.shape[1], direction == "key-to-query"
    capacities = attention.mT if forward else attention
    flow = attnflow.max_flow(capacities)
    edges = flow.edges.mT if forward else flow.edges
    cut = oracles.cut_by_layer(capacities, flow.source_side)
    nothing = np.full((1, length), np.nan)
    received = np.vstack([attention.sum(1), nothing] if forward else [nothing, attention.sum(1)])
    layer, query, key = np.indices(attention.shape)
    expected = {
        "head_flows": {
            "n_tokens": length,
            "max_flow": oracles.lp_value(capacities),
            "bottleneck_layer": cut.argmax(),
        },
        "layer_flows": {
            "layer": range(3),
            "cut_share": cut / cut.sum(),
            "flow_entropy": [oracles.entropy(part) for part in edges],
            "attention_entropy": [oracles.entropy(part) for part in attention],
            "flow_special_share": edges[:, :, [0, -1]].sum((1, 2)) / flow.value,
            "attention_special_share": attention[:, :, [0, -1]].sum((1, 2)) / length,
        },
        "token_flows": {
            "level": np.repeat(range(4), length),
            "position": np.tile(range(length), 4),
            "is_special": [1, *[0] * (length - 2), 1] * 4,
            "flow": flow.nodes,
            "attention": received,
            "flow_share": flow.nodes / flow.value,
            "attention_share": received / length,
        },
        "edge_flows": {
            "layer": layer,
            "query_position": query,
            "key_position": key,
            "attention": attention,
            "flow": edges,
        },
    }
    for view, columns in expected.items():
        for name, values in columns.items():
            np.testing.assert_allclose(
                rows[view][name].astype(float),
                np.ravel(values),
                atol=1e-5,
                err_msg=f"{view}.{name}",
            )
    assert rows["token_flows"].token.tolist()[length : length + 3] == ["[CLS]", "A", "much"]


def test_both_databases_have_the_same_columns_and_rows(postgres, tiny):
    options = {"model": tiny, "drop": "special", "residual": 0.1, "top_edges": 5}
    there, here = (
        attnflow.run(TEXTS, postgres.new_database(), **options),
        attnflow.run(TEXTS, **options),
    )
    assert_same_rows(there, here)
    for view in views.NAMES:
        assert list(there.to_pandas(view)) == list(here.to_pandas(view))


def test_sentences_and_tokens_say_where_they_came_from(db, tiny, tmp_path):
    path = write_corpus(tmp_path / "pets.txt", ["Dogs bark!", "", "The cats sat on the mat."])
    name = attnflow.run(path, db, model=tiny, max_tokens=6).name
    columns = "run, sentence, text, source, line, record, n_tokens, truncated, state"
    assert select(db, f"SELECT {columns} FROM sentences ORDER BY 2") == [
        (name, 0, "Dogs bark!", str(path), 1, 0, 5, False, "done"),
        (name, 1, "The cats sat on the mat.", str(path), 3, 1, 6, True, "done"),
    ]
    columns = "token, is_special, char_start, char_end"
    assert select(db, f"SELECT {columns} FROM tokens WHERE sentence = 1 ORDER BY position") == [
        ("[CLS]", True, None, None),
        ("The", False, 0, 3),
        ("cat", False, 4, 7),
        ("##s", False, 7, 8),
        ("sat", False, 9, 12),
        ("[SEP]", True, None, None),
    ]
    assert select(
        db, "SELECT n_layers, n_heads, state, total, done, failed, truncated FROM runs"
    ) == [(3, 4, "done", 2, 2, 0, 1)]


def test_store_decides_the_finest_view_that_is_filled(db, tiny):
    filled = {}
    for store in ("heads", "tokens", "edges"):
        run = attnflow.run(TEXTS, db, model=tiny, store=store, heads="mean")
        filled[store] = [
            not run.to_pandas(view).empty for view in ("layer_flows", "token_flows", "edge_flows")
        ]
    assert filled == {
        "heads": [True, False, False],
        "tokens": [True, True, False],
        "edges": [True] * 3,
    }
    assert select(db, "SELECT DISTINCT head FROM head_flows") == [(-1,)]


def test_top_edges_are_those_with_most_flow_in_each_layer(tiny):
    key = ["sentence", "head", "layer"]
    every = attnflow.run(TEXTS, model=tiny, store="edges").to_pandas("edge_flows")
    top = attnflow.run(TEXTS, model=tiny, top_edges=3).to_pandas("edge_flows")
    expected = every.loc[every.sort_values("flow").groupby(key).tail(3).index.sort_values()]
    assert (
        top.drop(columns="run").to_numpy().tolist()
        == expected.drop(columns="run").to_numpy().tolist()
    )


def test_results_of_a_sentence_that_is_not_done_are_hidden(db, tiny):
    run = attnflow.run(TEXTS[:2], db, model=tiny, store="edges")
    execute(db, "UPDATE attnflow_sentences SET state = 'pending' WHERE sentence = 0")
    for view in ("head_flows", "layer_flows", "token_flows", "edge_flows"):
        assert set(run.to_pandas(view).sentence) == {1}


def test_one_sentences_rows_are_found_by_index(db, tiny):
    attnflow.run(
        sentences(1500, longest=6), db, model=tiny, name="many", top_edges=1, scores="solo"
    )
    on_server = db.startswith("postgres")
    empty = "'{}'" if on_server else "'[]'"
    fillers = {  # No index is of use on an empty table.
        "answer_tokens (run_id, sentence, step, position, token)": "0, 0, 'a'",
        "answer_scores (run_id, sentence, head, method)": "0, 'a'",
        "knockouts (run_id, sentence, what, rank, n_edges, effect, control)": "'a', 0, 0, 0, 0",
        "spans (run_id, sentence, span, name)": "0, 'a'",
        "answer_spans (run_id, sentence, answer_span, char_start, char_end)": "0, 0, 0",
        "span_edges (run_id, sentence, head, layer, edges)": f"0, 0, {empty}",
        "span_scores (run_id, sentence, head, method, scores)": f"0, 'a', {empty}",
        "images (run_id, sentence, image, width, height, digest, char_start, char_end)": (
            "0, 1, 1, 'a', 0, 0"
        ),
        "cells (run_id, sentence, cell, image, tile, position, x0, y0, x1, y1)": "0, " * 7 + "0",
        "cell_scores (run_id, sentence, head, method, scores)": f"0, 'a', {empty}",
        "circuit_sentences (run_id, sentence, text_key, other_key, family, held_out, last_round)": (
            "0, 0, 0, TRUE, 0"
        ),
        "circuit_tests (run_id, sentence, n_edges, score)": "0, 0",
        "circuit_effects (run_id, sentence, part, effect)": "'a', 0",
        "exact_heads (run_id, sentence, layer, head, exact)": "0, 0, 0",
        "patches (run_id, sentence, field, steps, n_exact, score, counterfactual_score, parts, "
        "tokens)": f"'a', 0, 0, 0, 0, {empty}, {empty}",
    }
    for table, values in fillers.items():
        rows = f"SELECT run_id, sentence, {values} FROM attnflow_sentences"
        execute(db, f"INSERT INTO attnflow_{table} {rows}")
    execute(db, "ANALYZE")
    for view in set(views.NAMES) - {
        "runs",
        "circuits",
        "circuit_edges",
        "head_summary",
        "word_summary",
    }:
        explain = "EXPLAIN" if on_server else "EXPLAIN QUERY PLAN"
        steps = [
            row[-1]
            for row in select(
                db, f"{explain} SELECT * FROM {view} WHERE run = 'many' AND sentence = 7"
            )
        ]
        searches = [
            step
            for step in steps
            if ("Index Cond" if on_server else "SEARCH") in step and "name" not in step
        ]
        # SQLite also "scans" the rows of a subquery, whose own steps are among these.
        subqueries = [step.split()[1] for step in steps if step.startswith("CO-ROUTINE")]
        scans = [
            step
            for step in steps
            if ("Seq Scan" in step and "runs" not in step)
            or (step.startswith("SCAN") and step.split()[1] not in [*"urf", *subqueries])
        ]
        assert not scans, (view, steps)
        assert searches and all("sentence" in step for step in searches), (view, steps)


def test_each_column_is_exported_in_the_type_that_postgresql_gives_it(postgres):
    with Database(db := postgres.new_database()) as database:
        database.create()
    kinds = {"integer": int, "bigint": int, "double precision": float, "boolean": bool}
    kinds |= {"text": str, "jsonb": str, "timestamp with time zone": datetime}
    for view in views.NAMES:
        columns = f"information_schema.columns WHERE table_name = '{view}'"
        found = select(
            db, f"SELECT column_name, data_type FROM {columns} ORDER BY ordinal_position"
        )
        assert [(name, kinds[kind]) for name, kind in found] == [*views.view(view).columns.items()]
