"""The sentence that a page is about: a stored one, or a text that the user typed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import isnan
from threading import RLock
from types import SimpleNamespace
from typing import Any

from attnflow.api.analysis import Analysis, analyze_under
from attnflow.api.stored_analysis import has_all_edges, stored_analysis
from attnflow.core.text.objective import Prediction
from attnflow.core.text.records import Tokenized
from attnflow.core.text.unread import unread_note, unread_of
from attnflow.db.database import Database
from attnflow.db.read.one_sentence import SentenceRows, StoredRows, UnstoredRows
from attnflow.db.read.sentence import read_sentence
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError
from attnflow.figures.images.names import node_names
from attnflow.figures.listing import in_memory

MODEL = RLock()  # One model serves all requests, and one at a time.
TRIED = ("text", "pair", "word", "label", "versus", "answer")


class Subject(ABC):
    def __init__(self, run: RunSpec, text: str, pieces: Tokenized, prediction: Any) -> None:
        self.run, self.text, self.encoding = run, text, pieces.encoding
        self.tokens, self.words, self.owners = pieces.tokens, pieces.words, pieces.word_indices
        self.spans, self.answer = pieces.text_spans, (answer := pieces.answer)
        self.images, self.cells = pieces.images, pieces.cells
        self.unread = unread_of(pieces)
        self.unread_note = unread_note(pieces.truncated, pieces.n_unread_tokens)
        self.labels = node_names(run.network, text, pieces)
        said = {name: getattr(prediction, name) for name in Prediction._fields}
        self.said = SimpleNamespace(**said, answer=answer and answer.text)
        self.said.answer_truncated = answer and answer.truncated

    rows: SentenceRows
    python: str  # The Python expression that gives its `Analysis`.
    context_field: str | None = None
    chances: Sequence[Sequence[Any]] = ()  # The `SentenceChances` of each sentence of its answer.
    needs_model: bool  # Whether `network` has to load the model.

    @abstractmethod
    def network(self, head: int) -> Analysis:
        """An analysis that includes this head's edges."""


class Stored(Subject):
    def __init__(self, database: Database, run: RunSpec, index: int, device: str) -> None:
        stored = read_sentence(database, run, index)
        if not stored.max_flows:
            raise SentenceError(
                f"Sentence {index} of {run.name} is not solved yet; try again later."
            )
        super().__init__(run, stored.text, stored.pieces, stored.prediction)
        self.rows, self.needs_model = StoredRows(database, run, index), not has_all_edges(run)
        self.python = f"{_loading(database, run)}.analyze({index})"
        self.context_field = run.settings.context_field
        self.chances = self.rows.chances().rows if self.answer else ()
        self._key = database, database.uuid, run, index, device

    def network(self, head: int) -> Analysis:
        with MODEL:
            return _stored_head(*self._key, head)


class Tried(Subject):
    needs_model = False

    def __init__(
        self, database: Database, run: RunSpec, typed: tuple[str, ...], device: str
    ) -> None:
        with MODEL:
            self._found = found = _tried(run, typed, device)
        super().__init__(run, found.text, found.pieces, found)
        self.rows = UnstoredRows(in_memory(found))
        given: dict[str, Any] = {k: v for k, v in zip(TRIED, typed, strict=True) if v}
        given |= {"target": None} if "word" in given else {}
        self.chances = [
            [None if isnan(x) else float(x) for x in each]
            for each in zip(*found.chances or (), strict=True)
        ]
        given |= {"context_field": None} if run.settings.context_field else {}
        self.python = f"attnflow.analyze(**{_loading(database, run)}.settings | {given})"

    def network(self, head: int) -> Analysis:
        return self._found


def _loading(database: Database, run: RunSpec) -> str:
    return f"attnflow.load({run.name!r}, db={database.label!r})"


@lru_cache(maxsize=3)
def _stored_head(
    database: Database, uuid: str, run: RunSpec, index: int, device: str, head: int
) -> Analysis:
    """Computes one head and no scores: those are stored, and other heads may never be needed."""
    heads = (head,) if head >= 0 else run.settings.heads
    # The routes to each sentence of an answer come with its scores.
    scores = run.settings.scores if run.network.kind.summed and run.network.weighs_steps else ()
    settings = replace(run.settings, heads=heads, scores=scores, top_scores=None)
    return stored_analysis(database, replace(run, stored=settings), index, device)


@lru_cache(maxsize=2)
def _tried(run: RunSpec, typed: tuple[str, ...], device: str) -> Analysis:
    given = {name: value or None for name, value in zip(TRIED, typed, strict=True)}
    return analyze_under(run.settings, device, **given)
