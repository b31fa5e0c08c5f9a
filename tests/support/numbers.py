"""A sentence's numbers, from the views or from `analyze`, named as the reference names them."""

import sqlite3
from contextlib import closing, contextmanager

import duckdb
import numpy as np
import psycopg

import attnflow
from attnflow.core.options.scores import SCORES
from attnflow.db.schema import views


def select(db, query):
    return db.execute(query).fetchall()


@contextmanager
def connected(db, store):
    """A plain client. For files, DuckDB with a copy of each view, since there are many queries."""
    connect = {"sqlite": sqlite3.connect, "postgres": psycopg.connect}.get(store)
    with closing(connect(db) if connect else duckdb.connect()) as plain:
        for view in views.NAMES if store == "files" else ():
            plain.register(view, attnflow.sql(f"SELECT * FROM {view}", db))
        yield plain


def stored(db, run, index):
    """A sentence's numbers from the views, shaped as the reference gives them."""
    heads = select(db, f"SELECT DISTINCT head FROM head_flows WHERE run = '{run}' ORDER BY 1")

    def array(view, keys, value, where="TRUE"):
        this = f"run = '{run}' AND sentence = {index}"
        rows = select(db, f"SELECT {keys}, {value} FROM {view} WHERE {this} AND {where}")
        if not rows:
            return None
        *places, values = np.array(rows, float).T
        places = [each for each in places if not np.isnan(each).all()]  # A score with no target.
        if view != "layer_head_flows" and keys.startswith("head"):
            places[0] = np.searchsorted(np.ravel(heads), places[0])
        if "word_index" in keys:
            places[1] = np.unique(places[1], return_inverse=True)[1]
        return dict(
            zip(zip(*(each.astype(int) for each in places), strict=True), values, strict=True)
        )

    edge = "head, layer, query_position, key_position"
    found = {
        "max_flow": array("head_flows", "head", "max_flow"),
        "real_head_flow": array("layer_head_flows", "0, layer, head", "flow"),
        "probability": array("answer_tokens", "step", "probability"),
        "explained_score": array("sentences", "0", "explained_score"),
        **{n: array("token_flows", "head, level, position", n) for n in ("flow", "attention")},
        **{f"edge_{n}": array("edge_flows", edge, n) for n in ("flow", "attention")},
    }
    for name in ("flow_entropy", "attention_entropy", "flow_special_share"):
        found[name] = array("layer_flows", "head, layer", name)
    for method in SCORES:
        for name, view, keys in [
            ("score", "token_scores", "head, position, target"),
            ("word score", "word_scores", "head, word_index, target"),
            ("step score", "answer_scores", "head, step, position"),
        ]:
            found[f"{name} {method}"] = array(view, keys, "score", f"method = '{method}'")
    return found


def analysed(found):
    flows, words = found.flows, sorted({*found.word_indices} - {None})
    arrays = {
        "max_flow": found.max_flow,
        "real_head_flow": found.layer_head_flows and found.layer_head_flows.flow[None],
        "probability": found.answer_probabilities,
        "explained_score": found.explained_score,
        "flow": found.token_flows,
        "attention": found.token_attention,
        "edge_flow": found.edge_flows,
        "edge_attention": found.attention,
        "flow_entropy": flows.flow_entropy(),
        "attention_entropy": flows.attention_entropy(),
        "flow_special_share": flows.flow_special_share(),
    }
    for method, scores in found.scores.items():
        aimed = True if scores.targets is None else scores.targets[:, None]
        arrays[f"score {method}"] = np.where(aimed, scores.values, np.nan)
        arrays[f"word score {method}"] = np.where(aimed, found.word_scores[method], np.nan)[
            :, words
        ]
        arrays[f"step score {method}"] = found.answer_scores.get(method)
    return arrays
