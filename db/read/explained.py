"""A run's explained score, in words."""

from attnflow.db.database import Database
from attnflow.db.provenance import read_provenance
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal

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
    label = "each text's own prediction" if own else _named([row[0] for row in rows], "label")
    rivals = [row[1] for row in rows]
    if task in ("regression", "multi-label"):
        less = f", less that for {_named(rivals, 'versus')}" if any(rivals) else ""
        return "the model's output" + f" for {label}" * (task != "regression" or not own) + less
    if not any(rivals):
        return f"the log-odds of {label}"
    difference = f"the log-probability of {label}, less that of {_named(rivals, 'versus')}"
    return difference + " (or its log-odds, where there is none)" * (not all(rivals))


def _named(labels: list[str | None], option: str) -> str:
    return repr(labels[0]) if len({*labels}) == 1 else f"each text's --{option}"
