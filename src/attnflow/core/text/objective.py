"""What is explained in a sentence, and what the model predicts for it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

Ids = tuple[int, ...]


def labels_in(typed: str) -> list[str]:
    """The labels of a set, which is written as a JSON array. Any other text is one label.

    >>> labels_in('["he", "him"]'), labels_in("[5613]"), labels_in("[MASK]")
    (['he', 'him'], ['5613'], ['[MASK]'])
    """
    if typed.startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(typed)
            if items and all(type(item) in (str, int, float) and item != "" for item in items):
                return [str(item) for item in items]
    return [typed]


class Choice(NamedTuple):
    """One possible output of a model: a class, a word or an answer. Or a set of those."""

    name: str
    # A class for each prediction; or a word's tokens; or an answer's first and last position.
    ids: Ids
    written: str | None = None  # A next word, with any space in front.
    others: tuple[Ids, ...] = ()  # In a set, the `ids` of each member after the first.

    @property
    def members(self) -> tuple[Ids, ...]:
        return self.ids, *self.others

    @classmethod
    def from_stored(
        cls, name: str, ids: list[int], written: str | None, others: Sequence[list[int]] = ()
    ) -> Self:
        return cls(name, tuple(ids), written, tuple(map(tuple, others)))


class Objective(NamedTuple):
    """What to explain. The database holds it as a JSON list, so a new field goes last."""

    label: Choice | None = None  # None is the model's own choice.
    versus: Choice | None = None  # None is everything else.
    # For an extractive answer: each token's text with the space before it; None outside a context.
    context: tuple[str | None, ...] = ()
    # Where an answer is explained: each token's word, in the prompt or in the answer.
    words: tuple[int | None, ...] = ()
    counterfactual: tuple[int, ...] = ()  # In a patch's copy of a sentence: the other text's ids.

    def to_json(self) -> str | None:
        return json.dumps(self, separators=(",", ":")) if any(self) else None

    @classmethod
    def from_json(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        stored = json.loads(text)
        label, versus = (each and Choice.from_stored(*each) for each in stored[:2])
        return cls(label, versus, *map(tuple, stored[2:]))


class Prediction(NamedTuple):
    """The fields are named after their columns in the `sentences` view."""

    prediction: str
    probability: float | None  # A regression has none.
    explained: str
    explained_versus: str | None
    explained_score: float
