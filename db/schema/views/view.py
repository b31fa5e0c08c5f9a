"""A view's definition, and the parts that all definitions share."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from attnflow.db.columns import Series
from attnflow.db.schema import tables
from attnflow.db.schema.dialects import Dialect

SENTENCE = "r.name AS run, s.sentence"

# A column has the type of the stored column of that name, or else one of these, or else is a float.
_TYPES: dict[str, type] = {
    column.name: column.type.python_type
    for table in (tables.runs, *tables.TEXTS, *tables.RESULTS, *tables.EXPERIMENTS)
    for column in table.c
    if not isinstance(column.type, Series)
}
_TYPES |= dict.fromkeys(["run", "part", "answer_word", "answer_text"], str)
_TYPES |= dict.fromkeys(["created_at", "updated_at", "finished_at"], datetime)
_TYPES |= dict.fromkeys(["n", "level", "target", "answer_word_index"], int)
_TYPES |= dict.fromkeys(["query_position", "key_position", "query_span", "key_span"], int)


@dataclass(frozen=True)
class View:
    key: str  # The columns that identify its rows within a run, in the order of an export.
    select: str
    source: str
    other_types: Mapping[str, type] = field(default_factory=dict)

    @cached_property
    def columns(self) -> dict[str, type]:
        """Each column's type in an export."""
        types = _TYPES | dict(self.other_types)
        return {name: types.get(name, float) for name in self._expressions}

    @property
    def query(self) -> str:
        listed = ", ".join(f"{value} AS {name}" for name, value in self._expressions.items())
        return f"SELECT {listed} FROM {self.source}"

    @cached_property
    def _expressions(self) -> dict[str, str]:
        """By name. Each item of `select` is `alias.name`, or ends with `AS name`."""
        items = (item.strip() for item in _split_at_commas(self.select))
        return {re.split(r"\W", item)[-1]: re.sub(r"\s+AS \w+$", "", item) for item in items}


Definitions = Mapping[str, Callable[[Dialect], View]]


def sentences(sql: Dialect) -> str:
    """The runs `r` with their sentences `s`. An experiment's child run is hidden."""
    own = sql.join("attnflow_sentences s", "s.run_id = r.id AND r.parent_id IS NULL")
    return f"attnflow_runs r {own}"


def results(sql: Dialect, table: str) -> str:
    """The finished sentences, with their rows `h` of a table."""
    return f"{sentences(sql)} AND s.state = 'done' {sql.below(table, 'h')}"


def excerpt(text: str, alias: str) -> str:
    """The part of a text that a span covers."""
    return f"substr({text}, {alias}.char_start + 1, {alias}.char_end - {alias}.char_start)"


def answer_word(index: str) -> str:
    """Two columns: that word of the answer, by its index and by its text."""
    return f"""{index} AS answer_word_index,
        (SELECT min(a.word) FROM attnflow_answer_tokens a
            WHERE a.run_id = s.run_id AND a.sentence = s.sentence
            AND a.word_index = {index}) AS answer_word"""


ABOUT_SPAN = f"{excerpt('s.text', 't')} AS text, t.field, t.item, t.role"


def _split_at_commas(select: str) -> Iterator[str]:
    """
    >>> list(_split_at_commas("a, NULLIF(b, 0) AS c"))
    ['a', ' NULLIF(b, 0) AS c']
    """
    item = ""
    for piece in select.split(","):
        item += piece
        if item.count("(") > item.count(")"):
            item += ","
        else:
            yield item
            item = ""
