"""A stored sentence, as an `Analysis`."""

from dataclasses import replace

import numpy as np

from attnflow.api.analysis import Analysis, analyze_tokens
from attnflow.attention.sources import ModelSource
from attnflow.core.results import Flat
from attnflow.db.database import Database
from attnflow.db.provenance import read_provenance
from attnflow.db.read.sentence import StoredSentence, read_sentence
from attnflow.db.runs import RunSpec
from attnflow.db.stores import read_heads
from attnflow.errors import AttnflowError
from attnflow.flow.restoring import solved_from
from attnflow.version import MATHS_VERSION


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
    if run.maths_version < MATHS_VERSION and not _has_stored_scores(database, run, index, analysis):
        raise AttnflowError(
            f"Sentence {index} of {run.name} cannot be shown: the mathematics of its scores has "
            "been corrected since the run, so they differ from those that are stored. Repeat the "
            "run under a new --name; the stored scores stay in the views and the explorer."
        )
    return replace(analysis, provenance=made.joined(analysis.provenance))


def has_all_edges(run: RunSpec) -> bool:
    """Whether a run stores all that an `Analysis` needs. Relevance, answers, spans and images need
    more.
    """
    settings = run.settings
    whole = settings.store == "edges" and settings.top_edges is None
    whole = whole and not settings.images
    return (
        whole and run.network.has_tokens and not (settings.weighting.conserved or settings.answers)
    )


def _has_stored_scores(database: Database, run: RunSpec, index: int, analysis: Analysis) -> bool:
    """Whether a sentence that was computed again has the scores that the run stored, if any."""
    if not analysis.scores:
        return True
    name = f"{run.network.kind.unit}_scores"
    with database.read() as connection:
        stored = read_heads(database, connection, run, index, [name])
    old, new = (
        Flat.of(each.tables[name].sort_by([("head", "ascending"), ("method", "ascending")]))
        for each in (stored, analysis.results())
    )
    if not len(old.lengths):
        return True
    before, now = old.columns["score"], new.columns["score"]
    slack = run.network.rounding * np.nanmax(np.abs(before), initial=1)
    return before.shape == now.shape and np.allclose(before, now, 0, slack, equal_nan=True)


def _from_edges(
    database: Database, run: RunSpec, index: int, stored: StoredSentence, origin: ModelSource
) -> Analysis:
    with database.read() as connection:
        names = ("token_edges", "token_scores", "layer_heads")
        results = read_heads(database, connection, run, index, names)
    return Analysis(
        stored.text,
        stored.pieces,
        run.network,
        solved_from(results, run.network, stored.pieces.encoding),
        caveat=stored.caveat,
        origin=origin,
        **stored.prediction._asdict(),
    )
