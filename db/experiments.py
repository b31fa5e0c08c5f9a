"""Experiments on a run, such as knockouts.

An experiment is a hidden child run with its own copy of the chosen sentences. So it has its own
batches, progress and failures, and the queue treats it like any run. Results are stored under the
parent run, and stay after the child is deleted.
"""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, Table, bindparam, insert, literal, select, update

from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.objective import Objective
from attnflow.db.columns import Now
from attnflow.db.database import Database
from attnflow.db.queue.batches import TO_BATCH, Grouper, batch_again
from attnflow.db.runs import RunSpec, change_run, create_run, lock_run
from attnflow.db.schema.tables import runs, sentences
from attnflow.helpers.text import count

# Takes some sentences, and gives the objective of each.
Objectives = Callable[[Sequence[int]], Mapping[int, Objective]]

_AT_ONCE = 4096
_COPIED = sentences.c[
    "sentence",
    "n_tokens",
    "truncated",
    "fingerprint",
    "source",
    "line",
    "record",
    "encoding",
    "objective",
]


def add_experiment(
    database: Database,
    parent: RunSpec,
    kind: str,
    network: NetworkSpec,
    options: dict[str, Any],
    chosen: Sequence[int],
    group: Grouper,
    objectives: Objectives | None,
) -> RunSpec:
    """Create the child run. No worker takes it until `resume_run` gives it to the cluster."""

    def create(connection: Connection) -> RunSpec:
        lock_run(connection, parent.id)
        top = f" --top {options['top']}" if options.get("top") else ""
        what = options.get("what") or options.get("field", "")
        chosen_heads = options.get("heads")
        of_heads = f", {count(len(chosen_heads), 'head')}" if chosen_heads else ""
        of_round = ", round {round} of {n_rounds}".format(**options) if "round" in options else ""
        name = f"{parent.name}: {kind} {what}{top}{of_heads}{of_round} ({secrets.token_hex(2)})"
        columns: dict[str, Any] = {
            "kind": kind,
            "parent_id": parent.id,
            "options": json.dumps(options),
        }
        return create_run(connection, name, network, **columns)

    def copy(connection: Connection, indices: Sequence[int], new: Mapping[int, Objective]) -> None:
        these = sentences.c.sentence.in_(indices)
        own = {"run_id": child.id, "state": "pending", "text": "", "summed": True}
        rows = select(*_COPIED, *map(literal, own.values())).where(
            these, sentences.c.run_id == parent.id
        )
        connection.execute(insert(sentences).from_select([*_COPIED.keys(), *own], rows))
        if changed := [{"index": n, "objective": new[n].to_json()} for n in indices if n in new]:
            this = update(sentences).filter_by(run_id=child.id, sentence=bindparam("index"))
            connection.execute(this, changed)
        added = connection.execute(select(*TO_BATCH).filter_by(run_id=child.id).where(these)).all()
        batch_again(connection, child, added, group, suspect=False)
        counts = lock_run(connection, child.id)
        tokens_left = counts.tokens_left + sum(row.n_tokens for row in added)
        change_run(connection, child.id, total=counts.total + len(added), tokens_left=tokens_left)

    with database.write() as connection:
        child = create(connection)
    for start in range(0, len(chosen), _AT_ONCE):
        indices = chosen[start : start + _AT_ONCE]
        new = objectives(indices) if objectives else {}
        with database.write() as connection:
            copy(connection, indices, new)
    database.transact(lambda connection: change_run(connection, child.id, reading=False))
    return child


def abandoned_children(connection: Connection, run_id: int) -> Sequence[int]:
    """Local experiments that have been idle for a day: their process was killed."""
    idle = ~runs.c.on_cluster & (runs.c.progressed_at < Now() - 86400)
    return connection.scalars(select(runs.c.id).filter_by(parent_id=run_id).where(idle)).all()


def errors_in_state(connection: Connection, run_id: int, state: str) -> dict[int, str]:
    """A run's sentences in that state, in order, each with its error if it failed."""
    rows = select(*sentences.c["sentence", "error"]).filter_by(run_id=run_id, state=state)
    return {index: error for index, error in connection.execute(rows.order_by("sentence"))}  # noqa: C416


def sentences_from_field(connection: Connection, run_id: int, field: str) -> set[int]:
    """The sentences whose text is that field of their record, in any letter case."""
    mine = select(sentences.c.field).filter_by(run_id=run_id)
    names = connection.scalars(mine.where(sentences.c.field.is_not(None)).distinct())
    alike = [name for name in names if name.casefold() == field.casefold()]
    indices = select(sentences.c.sentence).filter_by(run_id=run_id)
    return set(connection.scalars(indices.where(sentences.c.field.in_(alike))))


def truncated_sentences(connection: Connection, run_id: int) -> dict[int, int | None]:
    """The number of unread tokens of each sentence that has some."""
    rows = select(*sentences.c["sentence", "n_unread_tokens"]).filter_by(run_id=run_id)
    return dict(connection.execute(rows.where(sentences.c.truncated)).all())


def submitted_options(connection: Connection, run_id: int, kind: str) -> list[dict[str, Any]]:
    """The options of a run's experiments of that kind that the cluster has not finished."""
    unfinished = select(runs.c.options).filter_by(parent_id=run_id, kind=kind, finished_at=None)
    return [*map(json.loads, connection.scalars(unfinished.where(runs.c.on_cluster)))]


def read_objectives(
    database: Database, table: Table, run_id: int, chosen: Sequence[int]
) -> dict[int, Objective]:
    """The objectives that an experiment's table has for these sentences, with counterfactuals."""
    mine = select(*table.c["sentence", "objective"]).filter_by(run_id=run_id)
    rows = _of_sentences(database, mine, chosen)
    return {row.sentence: Objective.from_json(row.objective) for row in rows}


def read_for_patching(database: Database, run_id: int, chosen: Sequence[int]) -> Iterator[Row[Any]]:
    columns = sentences.c[
        "sentence", "encoding", "n_tokens", "objective", "meta", "context", "answer"
    ]
    return _of_sentences(database, select(*columns).filter_by(run_id=run_id), chosen)


def _of_sentences(
    database: Database, rows: Select[*tuple[Any, ...]], chosen: Sequence[int]
) -> Iterator[Row[Any]]:
    sentence = rows.selected_columns.sentence
    for start in range(0, len(chosen), _AT_ONCE):
        these = rows.where(sentence.in_(chosen[start : start + _AT_ONCE])).order_by(sentence)
        with database.read() as connection:
            found = connection.execute(these).all()
        yield from found
