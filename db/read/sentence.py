"""Reading one stored sentence back."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import select

from attnflow.core.text.answers import answer_of
from attnflow.core.text.context import mark_context
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Record, Span, Tokenized, Word, stored_encoding
from attnflow.db.database import Database
from attnflow.db.images import read_cells, read_pictures
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec, Scope, read_run
from attnflow.db.schema import tables, views
from attnflow.db.schema.dialects import literal
from attnflow.errors import SentenceError

_CONTEXT_MARKED = 4  # Runs of older mathematics did not flag their context's tokens.


class StoredSentence(NamedTuple):
    text: str
    pieces: Tokenized
    max_flows: dict[int, float]  # by head; empty while it is pending
    prediction: Prediction  # Its fields are None where nothing was explained.
    caveat: str | None


def read_sentence(database: Database, run: RunSpec, index: int) -> StoredSentence:
    sentences = tables.sentences
    with database.read() as connection:
        about = read_run(connection, run.id)
        row = None
        if isinstance(index, int | np.integer) and 0 <= index <= tables.MOST_SENTENCES:
            this = select(sentences).filter_by(run_id=run.id, sentence=int(index))
            row = connection.execute(this).first()
    if row is None:
        raise SentenceError(
            f"The run {run.name} has sentences 0 to {about.total - 1:,}; not {index!r}."
        )
    if row.state == "failed":
        raise SentenceError(f"Sentence {index} of {run.name} failed: {row.error}.")
    if run.settings.answers and row.answer is None:
        raise SentenceError(
            f"Sentence {index} of {run.name} has no answer yet; see `attnflow status`."
        )
    listed = _select(
        database, run, index, "tokens", "token, word_index, role, char_start, char_end"
    )
    tokens, owners, roles, *offsets = map(list, zip(*listed, strict=True))
    spans = _select(database, run, index, "words", "word, char_start, char_end")
    words, objective = [Word(*each) for each in spans], Objective.from_json(row.objective)
    encoding = stored_encoding(row.encoding, row.n_tokens)
    pieces = Tokenized(
        encoding,
        tokens,
        _ranges(zip(*offsets, strict=True)),
        words,
        owners,
        row.truncated,
        None,
        objective,
    )
    if row.truncated:
        pieces = pieces._replace(n_unread_tokens=row.n_unread_tokens)
    if run.settings.spans:
        parts = _select(database, run, index, "spans", "name, char_start, char_end, field, item")
        pieces = pieces._replace(text_spans=[Span(*each) for each in parts])
    if run.settings.images:
        with database.read() as connection:
            images = read_pictures(connection, run.id, [int(index)])
            pieces = pieces._replace(
                images=images, cells=read_cells(connection, run.id, int(index))
            )
    if run.settings.chat:
        pieces = pieces._replace(roles=roles)
    if run.settings.answers:
        places = _select(database, run, index, "answer_tokens", "char_start, char_end")
        written = encoding["id"][-len(places) :].tolist(), tokens[-len(places) :]
        answer = answer_of(row.answer, *written, _ranges(places))._replace(
            truncated=row.answer_truncated
        )
        pieces = pieces._replace(answer=answer)
        if run.settings.spans and run.maths_version < _CONTEXT_MARKED:
            pieces = pieces._replace(encoding=encoding.copy())
            mark_context(Record(row.text), pieces, None)
    max_flows = dict(_select(database, run, index, "head_flows", "head, max_flow"))
    prediction = Prediction(*(getattr(row, name) for name in Prediction._fields))
    return StoredSentence(row.text, pieces, max_flows, prediction, about.caveat)


def _ranges(offsets: Iterable[Sequence[Any]]) -> list[tuple[int, int] | None]:
    return [None if start is None else (start, end) for start, end in offsets]


def _select(database: Database, run: RunSpec, index: int, view: str, columns: str) -> list[Any]:
    where = f"run = {literal(run.name)} AND sentence = {int(index)}"
    statement = f"SELECT {columns} FROM {view} WHERE {where} ORDER BY {views.view(view).key}"
    return fetch(database, statement, Scope(run, [index])).rows
