"""A quick look at a run's numbers."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from attnflow.db.schema.tables import heads, sentences

_SENTENCES = 500


def first_max_flows(connection: Connection, run_id: int, least_tokens: int) -> Sequence[float]:
    """Of every head, in those of the run's first sentences that have so many tokens."""
    same = (heads.c.run_id == sentences.c.run_id) & (heads.c.sentence == sentences.c.sentence)
    return connection.scalars(
        select(heads.c.max_flow)
        .join(sentences, same)
        .where(heads.c.run_id == run_id, heads.c.sentence < _SENTENCES)
        .where(sentences.c.sentence < _SENTENCES, sentences.c.n_tokens >= least_tokens)
    ).all()
