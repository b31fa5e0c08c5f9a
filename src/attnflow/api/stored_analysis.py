"""A stored sentence, as an `Analysis`."""

from dataclasses import replace

import numpy as np

from attnflow.api.analysis import Analysis, analyze_tokens
from attnflow.attention.sources import ModelSource
from attnflow.db.database import Database
from attnflow.db.provenance import read_provenance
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
    """Build it from the stored edges if they are complete; otherwise run the model again."""
    stored = read_sentence(database, run, index)
    made = database.transact(read_provenance, run.id, write=False)
    if stored.max_flows and has_all_edges(run):
        return replace(
            _from_edges(database, run, index, stored, ModelSource(device)), provenance=made
        )
    with (origin := ModelSource(device)).open(run.settings) as model:
        analysis = analyze_tokens(stored.text, stored.pieces, run.network, model, origin)
    if reason := run.network.mismatch_with_stored(analysis.max_flow, stored.max_flows):
        raise AttnflowError(f"Sentence {index} of {run.name} cannot be shown: {reason}.")
    return replace(analysis, provenance=made.joined(analysis.provenance))


def has_all_edges(run: RunSpec) -> bool:
    """Whether a run stores all that an `Analysis` needs. Relevance, answers and spans need more."""
    settings = run.settings
    whole = settings.store == "edges" and settings.top_edges is None
    return whole and not (settings.weighting.conserved or settings.answers or settings.pooled)


def _from_edges(
    database: Database, run: RunSpec, index: int, stored: StoredSentence, origin: ModelSource
) -> Analysis:
    pieces, settings, keys_first = stored.pieces, run.settings, run.settings.keys_first
    attention, flows = np.stack(
        [read_edges(database, run, index, head, len(pieces.tokens)) for head in run.heads], axis=1
    )
    warm_up()
    edges = orient(flows, keys_first)
    solved = max_flow(orient(attention, keys_first), pieces.encoding["target"])
    flow = replace(solved, edges=edges, nodes=node_flows(edges))
    residuals = np.broadcast_to(settings.residual * pieces.encoding["kept"], attention.shape[:3])
    heads = HeadFlows(attention, flow, pieces.encoding[None], keys_first, residuals)
    if settings.joint:
        shared = LayerHeads(*read_layer_heads(database, run, index)[:, None])
        heads = replace(heads, layer_heads=shared)
    scores = {
        name: Scores.from_series(
            [read_scores(database, run, index, head, name) for head in run.heads],
            len(pieces.tokens),
        )
        for name in settings.scores
    }
    return Analysis.of(
        stored.text,
        pieces,
        run.network,
        flows=heads,
        scores=scores,
        caveat=stored.caveat,
        origin=origin,
        **stored.prediction._asdict(),
    )
