"""The queries behind the explorer's page for one sentence, whether it is stored or not."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from attnflow.db.database import Database
from attnflow.db.read.query import Fetched, fetch
from attnflow.db.runs import RunSpec, Scope
from attnflow.db.schema.dialects import literal

if TYPE_CHECKING:
    from attnflow.db.memory import MemoryStore


def locate_measure(unit: str, measure: str) -> tuple[str, str, str]:
    """The view, column and SQL condition that give a measure of each "word" or "span"."""
    if measure == "flow_share":
        return f"{unit}_flows", measure, "level = 0"
    return f"{unit}_scores", "score", f"method = {literal(measure)}"


class SentenceRows(ABC):
    def about(self) -> Fetched:
        return self._select("source, line, external_id, field, meta", "sentences")

    def heads(self) -> Fetched:
        return self._select("head, max_flow, bottleneck_layer", "head_flows", " ORDER BY head")

    def words(self, head: int | None, measure: str) -> Fetched:
        """`measure` is `flow_share`, or a score. With no `head`, the mean over all heads."""
        view, name, which = locate_measure("word", measure)
        rest = f" AND {which}\nGROUP BY 1, 2 ORDER BY 1"
        return self._select(f"word_index, word, avg({name}) AS {name}", view, rest, head)

    def sources(self, head: int, method: str, answer_word: int) -> Fetched:
        """The score of each word of the prompt, for one word of the answer."""
        rest = f" AND method = {literal(method)}\nAND answer_word_index = {answer_word} ORDER BY 1"
        return self._select("word_index, word, score", "answer_word_scores", rest, head)

    def sizes(self, head: int, method: str, steps: Sequence[int]) -> Fetched:
        """For each token that these steps of an answer read, the sum of its absolute scores."""
        rest = f" AND method = {literal(method)}"
        rest += f"\nAND step IN ({', '.join(map(str, steps))}) GROUP BY position"
        return self._select("position, sum(abs(score)) AS size", "answer_scores", rest, head)

    def level(self, unit: str, head: int, level: int) -> Fetched:
        """The shares of each "token" or "span" of a level."""
        node = "position, token" if unit == "token" else f"{unit}, name"
        rest = f" AND level = {level} ORDER BY 1"
        return self._select(f"{node}, attention_share, flow_share", f"{unit}_flows", rest, head)

    def spans(self, head: int | None, measure: str) -> Fetched:
        """`measure` is `flow_share`, or a score, which is averaged over any targets."""
        view, name, which = locate_measure("span", measure)
        rest = f" AND {which}\nGROUP BY 1, 2, 4 ORDER BY 1"
        return self._select(f"span, name, avg({name}) AS {name}, text", view, rest, head)

    def cited(self, head: int, method: str, answer_span: int) -> Fetched:
        """The score of each span, for one sentence of the answer."""
        rest = f" AND method = {literal(method)}\nAND answer_span = {answer_span} ORDER BY 1"
        return self._select("span, name, score, text", "answer_span_scores", rest, head)

    def cells(self, head: int | None, method: str, answer_word: int | None = None) -> Fetched:
        """The score of each cell of the images: as a whole, or for one word of the answer."""
        view, rest = "image_scores", f" AND method = {literal(method)}"
        if answer_word is not None:
            view, rest = "answer_image_scores", f"{rest} AND answer_word_index = {answer_word}"
        return self._select("cell, image, x0, y0, x1, y1, score", view, f"{rest} ORDER BY 1", head)

    def chances(self) -> Fetched:
        """Of each sentence of the answer."""
        return self._select("probability, context_effect", "answer_spans", " ORDER BY answer_span")

    def edges_sql(self, head: int, layer: int | None = None) -> str | None:
        return None

    @abstractmethod
    def _select(self, columns: str, view: str, rest: str = "", head: int | None = None) -> Fetched:
        """Query the sentence's rows of a view. `rest` continues the WHERE clause."""


class StoredRows(SentenceRows):
    def __init__(self, database: Database, run: RunSpec, index: int) -> None:
        self._database, self._scope = database, Scope(run, [index])
        self._this = f"run = {literal(run.name)} AND sentence = {index}"

    def edges_sql(self, head: int, layer: int | None = None) -> str:
        columns = "layer, query_position, key_position, attention, flow"
        rest = f" AND head = {head}" + ("" if layer is None else f" AND layer = {layer}")
        return f"SELECT {columns} FROM edge_flows\nWHERE {self._this}{rest} ORDER BY flow DESC"

    def _select(self, columns: str, view: str, rest: str = "", head: int | None = None) -> Fetched:
        which = self._this + ("" if head is None else f" AND head = {head}")
        statement = f"SELECT {columns} FROM {view}\nWHERE {which}{rest}"
        return fetch(self._database, statement, self._scope)


class UnstoredRows(SentenceRows):
    def __init__(self, store: "MemoryStore") -> None:
        self._store = store

    def _select(self, columns: str, view: str, rest: str = "", head: int | None = None) -> Fetched:
        which = "TRUE" if head is None else f"head = {head}"
        found = self._store.select(view, columns, f"WHERE {which}{rest}")
        return Fetched(found.column_names, [tuple(row.values()) for row in found.to_pylist()], "")
