"""A sentence that was just computed, as the rows that a run would have stored for it."""

from collections.abc import Iterable

import pyarrow

from attnflow.core.network.spec import NetworkSpec
from attnflow.core.results import Results
from attnflow.core.text.records import Record, Tokenized
from attnflow.db import text_columns
from attnflow.db.columns import Row
from attnflow.db.images import image_rows
from attnflow.db.memory import RUN_ID, MemoryStore
from attnflow.db.queue.answers import answer_rows, answer_span_rows
from attnflow.db.schema import tables


def sentence_in_memory(
    spec: NetworkSpec, text: str, pieces: Tokenized, results: Results
) -> MemoryStore:
    """Its number is 0."""
    columns = {
        tables.sentences: text_columns.sentence_columns(RUN_ID, 0, 0, [Record(text)], [pieces]),
        tables.tokens: text_columns.token_columns(RUN_ID, 0, [pieces]),
        tables.words: text_columns.word_columns(RUN_ID, 0, [pieces]),
        tables.spans: text_columns.span_columns(RUN_ID, 0, [pieces]),
    }
    del columns[tables.sentences]["state"]
    texts = {
        table: pyarrow.table({name: each for name, each in given.items() if each is not None})
        for table, given in columns.items()
    }
    if pieces.answer:
        answer = RUN_ID, 0, pieces.answer, pieces.encoding
        texts[tables.answer_tokens] = _from_rows(answer_rows(*answer))
        texts[tables.answer_spans] = _from_rows(answer_span_rows(*answer))
    if pieces.images:
        texts |= {table: _from_rows(x) for table, x in image_rows(RUN_ID, 0, [pieces]).items()}
    return MemoryStore("", spec, results, texts)


def _from_rows(rows: Iterable[Row]) -> pyarrow.Table:
    return pyarrow.Table.from_pylist([*rows])
