"""From the scores of a text's spans to the sources that a sentence of an answer rests on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.text.records import Record, Span
from attnflow.core.text.spans import ANSWER, OTHER, TEMPLATE, span_text, split_text

LEAST_SHARE, MOST_SOURCES = 0.1, 3
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")


class Source(NamedTuple):
    span: int
    text: str
    score: float
    share: float
    """Its score, over the sum of all spans' absolute scores."""

    @property
    def is_question(self) -> bool:
        """Whether it is one question and nothing else."""
        return (
            self.text.endswith(_QUESTION_MARKS)
            and not split_text(Record(self.text), "sentences")[1:]
        )


class Citation(NamedTuple):
    """A sentence of an answer, and the spans of the text that it rests on, the strongest first."""

    text: str
    sources: list[Source]
    template_share: float
    answer_share: float
    """The share of the answer so far."""
    other_share: float | None = None
    """Of the text outside any named spans. These three shares are of absolute scores."""

    @classmethod
    def of(cls, written: str, text: str, spans: Sequence[Span], scores: Floats) -> Self:
        """
        >>> spans = [Span("a", 0, 2), Span("b", 3, 5), TEMPLATE, ANSWER]
        >>> Citation.of("So.", "Hi Yo", spans, np.array([-1.0, 6, 2, 1])).sources
        [Source(span=1, text='Yo', score=6.0, share=0.6)]
        """
        shares = scores / (abs(scores).sum() or 1)
        sources = [
            Source(n, quoted, float(scores[n]), float(shares[n]))
            for n in np.argsort(-shares, kind="stable").tolist()
            if (quoted := span_text(text, spans[n])) and shares[n] >= LEAST_SHARE
        ]
        others = (
            float(abs(shares[spans.index(each)]))
            for each in (TEMPLATE, ANSWER, OTHER)
            if each in spans
        )
        return cls(written, sources[:MOST_SOURCES], *others)

    @property
    def rests_on_context(self) -> bool:
        """Whether it has a source in the text that is not a question."""
        unnamed = (self.other_share or 0) >= LEAST_SHARE
        return unnamed or not all(source.is_question for source in self.sources)

    def describe_rest(self) -> str:
        rest = (
            f"The template has {self.template_share:.0%}, and the answer so far "
            f"{self.answer_share:.0%}."
        )
        if self.other_share is not None:
            rest = f"The text outside the named spans has {self.other_share:.0%}. {rest}"
        if self.rests_on_context:
            return rest
        other = " other than a question" * bool(self.sources)
        return f"It rests on none of the context: no span{other} has {LEAST_SHARE:.0%}. {rest}"
