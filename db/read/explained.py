"""A run's explained score, in words."""

from sqlalchemy import Connection, select

from attnflow.core.text.objective import Objective
from attnflow.db.database import Database
from attnflow.db.provenance import read_provenance
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal
from attnflow.db.schema.tables import sentences

_SENTENCES = 2000  # Enough to tell whether the labels vary.


def describe_score(database: Database, run: RunSpec) -> str:
    """As in "the log-odds of 'Paris'"."""
    if run.settings.answers:
        each = "centred logits" if run.settings.encoder_layers else "log-odds"
        return f"the sum of the {each} of the answer's tokens"
    rows = fetch(
        database,
        "SELECT explained, explained_versus, prediction FROM sentences "
        f"WHERE run = {literal(run.name)} AND state = 'done' ORDER BY sentence LIMIT {_SENTENCES}",
    ).rows
    task = database.transact(read_provenance, run.id, write=False).task
    if task == "similarity":
        return f"the {rows[0][0]} of the two texts' embeddings"
    own = all(label == prediction for label, _, prediction in rows) and not run.settings.label
    own = own and not database.transact(_has_labels, run.id, write=False)
    label = "each text's own prediction" if own else _named([row[0] for row in rows], "label")
    rivals = [row[1] for row in rows]
    versus = _named(rivals, "versus")
    if task in ("regression", "multi-label"):
        output = f"the model's output for {label}"
        if task == "regression" and not any(rivals):
            return "the model's output" if own else output
        return f"{output}, less that for {versus}" if any(rivals) else output
    if not any(rivals):
        return f"the log-odds of {label}"
    return f"the log-probability of {label}, less that of {versus}"


def _has_labels(connection: Connection, run_id: int) -> bool:
    """Whether the corpus gave labels, which may all happen to be the predictions."""
    first = select(sentences.c.objective).filter_by(run_id=run_id, state="done").limit(1)
    return Objective.from_json(connection.scalar(first)).label is not None


def _named(labels: list[str | None], option: str) -> str:
    return repr(labels[0]) if len({*labels}) == 1 else f"each text's --{option}"
