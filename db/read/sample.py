"""Warnings about a run's results: an attention sink, and answers that were cut off."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from attnflow.core.network.first_token import (
    LEAST_TOKENS,
    expects_flow_above_one,
    first_token_warning,
)
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import heads, sentences
from attnflow.helpers.text import count

_SENTENCES = 500


def first_token_note(database: Database, run: RunSpec) -> str | None:
    if run.refusal or not run.network.triangular or not expects_flow_above_one(run.settings):
        return None
    return first_token_warning(
        run.settings, database.transact(_first_max_flows, run.id, write=False)
    )


def _first_max_flows(connection: Connection, run_id: int) -> Sequence[float]:
    """Every head's maximum flow, in those of the run's first sentences that are long enough."""
    same = (heads.c.run_id == sentences.c.run_id) & (heads.c.sentence == sentences.c.sentence)
    return connection.scalars(
        select(heads.c.max_flow)
        .join(sentences, same)
        .where(heads.c.run_id == run_id, heads.c.sentence < _SENTENCES)
        .where(sentences.c.sentence < _SENTENCES, sentences.c.n_tokens >= LEAST_TOKENS)
    ).all()


def cut_off_note(database: Database, run: RunSpec) -> str | None:
    if run.refusal or not (most := run.settings.generate):
        return None
    cut_off = (
        select(func.count()).select_from(sentences).filter_by(run_id=run.id, answer_truncated=True)
    )
    with database.read() as connection:
        number = connection.scalar(cut_off)
    if not number:
        return None
    answers = count(number, "answer")
    return f"--generate {most} cut off {answers}; see the column sentences.answer_truncated."
