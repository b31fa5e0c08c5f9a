"""A stored sentence, as an `Analysis`."""

from dataclasses import replace

import numpy as np

from attnflow.api.analysis import Analysis, solve_sentence
from attnflow.attention.hub import Pin
from attnflow.attention.prepared import cached_checkpoint
from attnflow.core.settings import DTYPES
from attnflow.db.database import Database
from attnflow.db.read.sentence import (
    StoredSentence,
    read_edges,
    read_layer_heads,
    read_scores,
    read_sentence,
)
from attnflow.db.runs import RunSpec
from attnflow.errors import AttnflowError
from attnflow.flow.heads import HeadFlows
from attnflow.flow.joint import LayerHeads
from attnflow.flow.network import orient
from attnflow.flow.scores.stack import Scores
from attnflow.flow.solve import max_flow, node_flows
from attnflow.flow.warmup import warm_up


def stored_analysis(database: Database, run: RunSpec, index: int, device: str) -> Analysis:
    """From its stored edges if it has them all, which needs no model; else computed again."""
    stored, settings = read_sentence(database, run, index), run.settings
    if stored.max_flows and settings.store == "edges" and settings.top_edges is None:
        return _from_edges(database, run, index, stored)
    model = cached_checkpoint(Pin.of(settings), device, settings.dtype).for_weights(settings)
    analysis = solve_sentence(stored.text, stored.pieces, settings, model, run.maths_version)
    tolerance = max(1e-3, 32 * DTYPES[settings.dtype])  # Another batch or device rounds otherwise.
    for head, value in zip(analysis.heads, analysis.max_flow, strict=True):
        if not np.isclose(value, stored.max_flows.get(head, value), rtol=tolerance, atol=1e-4):
            raise AttnflowError(
                f"Computed again, {settings.head_name(head)} has a flow of {value:.5f}, not the "
                f"stored {stored.max_flows[head]:.5f}; use the versions of attnflow and "
                "transformers that made the run."
            )
    return analysis


def _from_edges(database: Database, run: RunSpec, index: int, stored: StoredSentence) -> Analysis:
    pieces, keys_first = stored.pieces, run.settings.keys_first
    attention, flows = np.stack(
        [read_edges(database, run, index, head, len(pieces.tokens)) for head in run.heads], axis=1
    )
    warm_up()
    edges = orient(flows, keys_first)
    solved = max_flow(orient(attention, keys_first), pieces.encoding["target"])
    flow = replace(solved, edges=edges, nodes=node_flows(edges))
    heads = HeadFlows(attention, flow, pieces.encoding[None], keys_first)
    if run.settings.joint:
        shared = LayerHeads(*read_layer_heads(database, run, index)[:, None])
        heads = replace(heads, layer_heads=shared)
    scores = {
        name: Scores.from_series(
            [read_scores(database, run, index, head, name) for head in run.heads],
            len(pieces.tokens),
        )
        for name in run.settings.scores
    }
    about = (stored.text, pieces.tokens, pieces.truncated, run.heads, run.settings)
    return Analysis(*about, heads, scores, stored.prediction, stored.probability, stored.caveat)
