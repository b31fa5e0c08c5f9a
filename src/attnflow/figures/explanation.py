"""What every figure of an explanation shows: the prediction, the shaded text and the routes."""

from collections.abc import Iterable
from html import escape
from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.first_token import dropped_note
from attnflow.core.network.span_nodes import SPANS
from attnflow.core.options.values import FIELD_TARGET
from attnflow.core.text.similarities import SIMILARITIES
from attnflow.core.text.unread import Ranges, divide, unread_note
from attnflow.figures.svg.elements import AGAINST, FOR, tint
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

UNREAD = "#767676"  # The letters of a part that was cut off. It is also struck through.
UNREAD_STYLE = f"color: {UNREAD}; text-decoration: line-through"
_LONGEST_UNREAD = 160


class Piece(NamedTuple):
    """A word with its score, or what lies between two words, or a part that was cut off."""

    text: str
    score: float | None = None
    depth: float = 0.0  # The absolute score, divided by the largest in the text.
    unread: bool = False

    @property
    def colour(self) -> str:
        return tint(FOR if (self.score or 0) > 0 else AGAINST, self.depth)

    def as_html(self, titled: bool = True) -> str:
        text = "<br>".join(escape(printable(line)) for line in self.text.split("\n"))
        if self.unread:
            return f'<del title="Not read by the model" style="{UNREAD_STYLE}">{text}</del>'
        if self.score is None:
            return text
        title = f' title="{self.score:+.3g}"' * titled
        style = f"color: black; background: {self.colour}; padding: 2px 1px; border-radius: 3px"
        return f'<span{title} style="{style}">{text}</span>'


def shade(
    text: str, words: Iterable[tuple[int, int, float | None]], unread: Ranges = ()
) -> list[Piece]:
    """Split a text at `words`, each (start, end, score). A long `unread` part is shortened.

    >>> [(p.text, p.colour) for p in shade("so dull", [(0, 2, -1.0), (3, 7, 2.0)])]
    [('so', '#aad0f2'), (' ', '#ffffff'), ('dull', '#f18f01')]
    """
    scored = [(a, b, score) for a, b, score in words if score is not None and not np.isnan(score)]
    largest, pieces = max((abs(score) for *_, score in scored), default=0) or 1, []
    for part in divide(text.rstrip(), [(start, end) for start, end, _ in scored], unread):
        if part.unread:
            more = " ..." * (len(part.text) > _LONGEST_UNREAD)
            pieces.append(Piece(part.text[:_LONGEST_UNREAD] + more, unread=True))
        elif part.unit is None:
            pieces.append(Piece(part.text))
        else:
            *_, score = scored[part.unit]
            pieces.append(Piece(part.text, score, abs(score) / largest))
    return pieces


def shade_spans(analysis: SentenceFlows, scores: Floats) -> list[Piece]:
    pairs = zip(analysis.spans, scores.tolist(), strict=True)
    spans = ((span.start or 0, span.end, score) for span, score in pairs if span.end)
    return shade(analysis.text, spans, analysis.unread)


def mean_span_scores(analysis: SentenceFlows) -> dict[str, Floats]:
    """By method, (head, span): `span_scores`, averaged over any targets."""
    means = {method: each.over_targets().values for method, each in analysis.scores.items()}
    return {name: analysis.spec.sum_by(SPANS, x, analysis.encoding) for name, x in means.items()}


def shaded_text(analysis: SentenceFlows, index: int) -> list[Piece]:
    """The text shaded by the signed score of the head at `index`; empty without such a score."""
    if not (method := analysis.settings.signed_score):
        return []
    if not analysis.spec.has_tokens:
        return shade_spans(analysis, analysis.span_scores[method][index])
    scores = analysis.word_scores[method][index].tolist()
    spans = ((w.start, w.end, score) for w, score in zip(analysis.words, scores, strict=True))
    return shade(analysis.text, spans, analysis.unread)


def verdict(found: Any) -> str:
    """The prediction or answer in words. `found` has the fields of a `Prediction`, and also
    `answer` and `answer_truncated`.
    """
    if found.answer is not None:
        written = found.answer.strip() or repr(found.answer)
        cut = " [cut off by --generate]" if found.answer_truncated else ""
        return f"Answer: {written if found.answer else '(none: the model stops at once)'}{cut}"
    for similarity in SIMILARITIES.values():
        if found.explained == similarity.explained and found.probability is None:
            return f"{similarity.title}: {found.prediction}"
    chance = "" if found.probability is None else f" ({found.probability:.4f})"
    versus = f" rather than {found.explained_versus}" if found.explained_versus else ""
    # Format 1 stored no score, and a regression's prediction is its score.
    if found.explained_score is None or not (chance or versus):
        return f"Prediction: {found.prediction}{chance}"
    return (
        f"Prediction: {found.prediction}{chance}; explaining {found.explained}{versus}, with a "
        f"score of {found.explained_score:.3g}"
    )


def left_out(analysis: SentenceFlows) -> list[str]:
    """Notes on the text that the model did not read, and on the tokens that the network drops."""
    unread = unread_note(analysis.truncated, analysis.n_unread_tokens)
    return [note for note in (unread, dropped_note(analysis.settings)) if note]


def particulars(analysis: SentenceFlows) -> list[str]:
    """Notes on what is left out, the tokens of the target and labels, and a decoder's layers."""
    lines, targets = left_out(analysis), np.flatnonzero(analysis.encoding["target"])
    if analysis.settings.target == FIELD_TARGET:
        named = " ".join(analysis.tokens[position] for position in targets)
        lines.append(f"The target is {named}, from position {targets[0]}")
    if written := [repr(each.written) for each in analysis.objective[:2] if each and each.written]:
        lines.append(f"Scored as {' against '.join(written)}")
    if depth := analysis.settings.encoder_layers:
        lines.append(f"Layers from {depth} on are the decoder's: self- and cross-attention in turn")
    return lines


def sides(found: Any) -> tuple[str, str]:
    """What the two colours mean."""
    if found.answer is not None:
        return "for the answer", "against"
    if found.probability is None and not found.explained_versus:
        return "raises the score", "lowers it"
    other = f"for {found.explained_versus}" if found.explained_versus else "against"
    return f"for {found.explained or 'it'}", other


def route_lines(
    analysis: SentenceFlows, index: int, answer_span: int | None = None
) -> list[tuple[float, str]]:
    """Each route's share, and its tokens with the layers between them."""
    tokens, lines = analysis.labels, []
    names = [f"{t}@{n}" if tokens.count(t) > 1 else t for n, t in enumerate(tokens)]
    for route in analysis.routes(head=analysis.heads[index], answer_span=answer_span):
        steps = zip(route.layers, route.positions[1:], strict=True)
        moves = "".join(f" ─{layer}→ {names[position]}" for layer, position in steps)
        end = analysis.explained if analysis.probability is not None else "the score"
        end = "the answer" if analysis.written else end
        arrived = (
            analysis.spec.kind.summed and analysis.flows.encodings["answer"][0, route.positions[-1]]
        )
        ending = "" if arrived else f" ⇒ {end or 'it'}"
        lines.append((route.share, f"{names[route.positions[0]]}{moves}{ending}"))
    return lines
