"""Warnings about a run's results: an attention sink, and answers that were cut off."""

from collections.abc import Sequence

from sqlalchemy import func, select

from attnflow.core.network.first_token import (
    LEAST_TOKENS,
    expects_flow_above_one,
    first_token_warning,
)
from attnflow.db.database import Database
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec, Scope
from attnflow.db.schema.dialects import literal
from attnflow.db.schema.tables import sentences
from attnflow.helpers.text import count

_SENTENCES = 500


def first_token_note(database: Database, run: RunSpec) -> str | None:
    if run.refusal or not run.network.triangular or not expects_flow_above_one(run.settings):
        return None
    return first_token_warning(run.settings, _first_max_flows(database, run))


def _first_max_flows(database: Database, run: RunSpec) -> Sequence[float]:
    """Every head's maximum flow, in those of the run's first sentences that are long enough."""
    first = f"run = {literal(run.name)} AND sentence < {_SENTENCES} AND n_tokens >= {LEAST_TOKENS}"
    found = fetch(
        database, f"SELECT max_flow FROM head_flows WHERE {first}", Scope(run, range(_SENTENCES))
    )
    return [value for (value,) in found.rows]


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
