"""The sentence that a page is about: a stored one, or a text that is tried."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from threading import RLock
from types import SimpleNamespace
from typing import Any

import numpy as np

from attnflow.api.analysis import Analysis, analyze_under
from attnflow.api.stored_analysis import has_all_edges, stored_analysis
from attnflow.core.arrays import Floats
from attnflow.core.text.objective import Prediction
from attnflow.core.text.records import Encoding
from attnflow.core.text.words import sum_by_word
from attnflow.db.database import Database
from attnflow.db.read.one_sentence import SentenceRows
from attnflow.db.read.query import Fetched
from attnflow.db.read.sentence import read_sentence
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError
from attnflow.flow.measures import shares

MODEL = RLock()  # One model serves all requests, and one at a time.
TRIED = ("text", "pair", "word", "label", "versus", "answer")


class Subject(ABC):
    """Its rows are those of `SentenceRows`."""

    def __init__(self, run: RunSpec, text: str, pieces: Any, prediction: Any, answer: Any) -> None:
        self.run, self.text, self.answer = run, text, answer
        self.tokens, self.words, self.owners = pieces.tokens, pieces.words, pieces.word_indices
        self.truncated = pieces.truncated
        said = {name: getattr(prediction, name) for name in Prediction._fields}
        self.said = SimpleNamespace(**said, answer=answer and answer.text)
        self.said.answer_truncated = answer and answer.truncated

    rows: Any
    encoding: Encoding
    python: str  # What gives its `Analysis`.
    needs_model: bool

    @abstractmethod
    def network(self, head: int) -> Analysis:
        """With that head, at least."""


class Stored(Subject):
    def __init__(self, database: Database, run: RunSpec, index: int, device: str) -> None:
        stored = read_sentence(database, run, index)
        if not stored.max_flows:
            raise SentenceError(
                f"Sentence {index} of {run.name} is not solved yet; try again later."
            )
        super().__init__(run, stored.text, stored.pieces, stored.prediction, stored.pieces.answer)
        self.rows, self.needs_model = SentenceRows(database, run, index), not has_all_edges(run)
        self.encoding = stored.pieces.encoding
        self.python = f"{_loading(database, run)}.analyze({index})"
        self._key = database, database.uuid, run, index, device

    def network(self, head: int) -> Analysis:
        with MODEL:
            return _stored_head(*self._key, head)


class Tried(Subject):
    needs_model = False  # Any more.

    def __init__(
        self, database: Database, run: RunSpec, typed: tuple[str, ...], device: str
    ) -> None:
        with MODEL:
            self._found = found = _tried(run, typed, device)
        super().__init__(run, found.text, found, found, found.written)
        self.rows, self.encoding = _ComputedRows(found), found.flows.encodings[0]
        given: dict[str, Any] = {k: v for k, v in zip(TRIED, typed, strict=True) if v}
        given |= {"target": None} if "word" in given else {}
        self.python = f"attnflow.analyze(**{_loading(database, run)}.settings | {given})"

    def network(self, head: int) -> Analysis:
        return self._found


def _loading(database: Database, run: RunSpec) -> str:
    return f"attnflow.load({run.name!r}, db={database.label!r})"


@lru_cache(maxsize=3)
def _stored_head(
    database: Database, uuid: str, run: RunSpec, index: int, device: str, head: int
) -> Analysis:
    """The scores are stored, and the other heads may never be asked for."""
    heads = (head,) if head >= 0 else run.settings.heads
    settings = replace(run.settings, heads=heads, scores=(), top_scores=None)
    return stored_analysis(database, replace(run, stored=settings), index, device)


@lru_cache(maxsize=2)
def _tried(run: RunSpec, typed: tuple[str, ...], device: str) -> Analysis:
    given = {name: value or None for name, value in zip(TRIED, typed, strict=True)}
    return analyze_under(run.settings, run.maths_version, device, **given)


class _ComputedRows:
    def __init__(self, found: Analysis) -> None:
        self._found = found

    def heads(self) -> Fetched:
        found = self._found
        layers = [n if n >= 0 else None for n in found.flow.bottleneck_layer.tolist()]
        rows = [*zip(found.heads, found.max_flow.tolist(), layers, strict=True)]
        return Fetched(["head", "max_flow", "bottleneck_layer"], rows, "")

    def words(self, head: int, measure: str) -> Fetched:
        found, index = self._found, self._found.index_of(head)
        if measure == "flow_share":
            return self._by_word(measure, shares(found.token_flows[index, 0]))
        return self._by_word("score", found.scores[measure].over_targets().values[index])

    def sources(self, head: int, method: str, answer_word: int) -> Fetched:
        scores = self._found.answer_word_scores[method]
        return self._listed("score", scores[self._found.index_of(head), answer_word])

    def sizes(self, head: int, method: str, steps: Sequence[int]) -> Fetched:
        scores = self._found.answer_scores[method][self._found.index_of(head), steps]
        return Fetched(["position", "size"], [*enumerate(np.nansum(abs(scores), 0).tolist())], "")

    def level(self, head: int, level: int) -> Fetched:
        found, index = self._found, self._found.index_of(head)
        both = (shares(each[index, level]) for each in (found.token_attention, found.token_flows))
        columns = ([None if np.isnan(x) else x for x in each.tolist()] for each in both)
        rows = [*zip(range(len(found.tokens)), found.tokens, *columns, strict=True)]
        return Fetched(["position", "token", "attention_share", "flow_share"], rows, "")

    def edges_sql(self, head: int, layer: int | None = None) -> None:
        return None

    def _by_word(self, name: str, values: Floats) -> Fetched:
        found = self._found
        return self._listed(name, sum_by_word(values, found.word_indices, len(found.words)))

    def _listed(self, name: str, values: Floats) -> Fetched:
        words = zip(self._found.words, values.tolist(), strict=True)
        rows = [(n, word.form, x) for n, (word, x) in enumerate(words) if not np.isnan(x)]
        return Fetched(["word_index", "word", name], rows, "")
