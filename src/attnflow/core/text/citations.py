"""From the scores of a text's spans to the sources that a sentence of an answer draws on.

The view `citations` applies the same rule in SQL.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.text.records import Span
from attnflow.core.text.spans import ANSWER, OTHER, TEMPLATE, span_text

LEAST_SHARE, MOST_SOURCES = 0.1, 3
LEAST_EFFECT = 2.0  # In nats: the context makes the sentence over 7 times as likely.


class Source(NamedTuple):
    span: int
    text: str
    score: float
    share: float
    """Its score, over the sum of all spans' absolute scores."""


class Citation(NamedTuple):
    """A sentence of an answer, and the spans of the text that it draws on, the strongest first."""

    text: str
    sources: list[Source]
    template_share: float
    answer_share: float
    """The share of the answer so far."""
    other_share: float | None = None
    """Of the text outside any named spans, or outside the `context_field`. These three shares are
    of absolute scores."""
    probability: float | None = None
    context_effect: float | None = None
    """The fall in its log-probability when the context is deleted from the prompt."""

    @classmethod
    def of(
        cls,
        written: str,
        text: str,
        spans: Sequence[Span],
        scores: Floats,
        context_field: str | None = None,
    ) -> Self:
        """
        >>> spans = [Span("a", 0, 2), Span("b", 3, 5), TEMPLATE, ANSWER]
        >>> Citation.of("So.", "Hi Yo", spans, np.array([-1.0, 6, 2, 1])).sources
        [Source(span=1, text='Yo', score=6.0, share=0.6)]
        """
        shares = scores / (abs(scores).sum() or 1)
        own = [n for n, span in enumerate(spans) if span.start is not None]
        outside = [n for n in own if context_field and spans[n].field != context_field]
        sources = [
            Source(n, span_text(text, spans[n]) or "", float(scores[n]), float(shares[n]))
            for n in sorted({*own} - {*outside}, key=lambda n: (-shares[n], n))
            if shares[n] >= LEAST_SHARE
        ]
        outside += [n for n, span in enumerate(spans) if span == OTHER]
        template, answer = (float(abs(shares[spans.index(each)])) for each in (TEMPLATE, ANSWER))
        other = float(abs(shares[outside]).sum()) if outside else None
        return cls(written, sources[:MOST_SOURCES], template, answer, other)

    @property
    def rests_on_context(self) -> bool | None:
        """Whether its `context_effect`, if it has one, is over 2 nats. That checks no truth."""
        return None if self.context_effect is None else self.context_effect > LEAST_EFFECT

    def describe_rest(self) -> str:
        other = "" if self.other_share is None else f", the other text {self.other_share:.0%},"
        rest = (
            f"For or against it, the template has {self.template_share:.0%}{other or ','} and the "
            f"answer so far {self.answer_share:.0%}."
        )
        return rest if self.sources else f"No span is cited. {rest}"

    def describe_chances(self) -> str:
        """
        >>> Citation("So.", [], 0, 0, None, 0.25, 2.3026).describe_chances()
        'Probability 0.25; without the context 0.025 (context effect 2.3).'
        """
        if self.probability is None:
            return "Its run did not store its probability."
        if self.context_effect is None:
            return (
                f"Probability {self.probability:.2g}. It has no context effect, since the prompt "
                "does not divide into a context and a question."
            )
        with np.errstate(divide="ignore"):
            without = np.exp(np.log(self.probability) - self.context_effect)
        return (
            f"Probability {self.probability:.2g}; without the context {without:.2g} "
            f"(context effect {self.context_effect:.1f})."
        )
