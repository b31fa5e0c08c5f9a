"""An answer's sentences with their sources: as text, and as HTML in which one can be chosen."""

import secrets
from collections.abc import Iterator
from html import escape

from attnflow.core.text.citations import LEAST_SHARE, MOST_SOURCES
from attnflow.figures.explanation import route_lines, shade_spans
from attnflow.figures.svg.elements import short
from attnflow.figures.svg.routes import draw_routes
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

_LONGEST_QUOTE, _ROUTES = 400, 2
RULE = (
    f"A share is of all spans' absolute scores. Up to {MOST_SOURCES} spans with at least "
    f"{LEAST_SHARE:.0%} are cited."
)
EFFECT = "The context effect is the fall in a sentence's log-probability without the context."
NO_CHECK = "This is no check of truth: a sentence that contradicts its source draws on it too."


def citation_lines(analysis: SentenceFlows, index: int) -> Iterator[str]:
    yield f"\nEach sentence of the answer, and what it draws on by {_method(analysis)}. {RULE}"
    yield f"{EFFECT} {NO_CHECK}"
    for n, citation in enumerate(analysis.citations(head=analysis.heads[index])):
        yield f"\n{n}. {quoted(citation.text)}"
        yield f"  {citation.describe_chances()}"
        for source in citation.sources:
            yield f"  {source.share:4.0%} [{source.span}] {quoted(source.text)}"
        yield f"  {citation.describe_rest()}"
        for share, line in (
            route_lines(analysis, index, n)[:_ROUTES] if analysis.step_routes else ()
        ):
            yield printable(f"  Route, {share:.0%} of the flow: {line}")


def citations_html(analysis: SentenceFlows) -> str:
    """Choosing a sentence needs no script, which a notebook might not run."""
    group, scores = f"attnflow-{secrets.token_hex(4)}", analysis.answer_span_scores
    choices, panels = [], []
    for n, citation in enumerate(analysis.citations()):
        own, pieces = (
            f"{group}-{n}",
            shade_spans(analysis, scores[_method(analysis)][0, n]),
        )
        choices.append(
            f'<input type="radio" name="{group}" id="{own}"{" checked" * (n == 0)}> '
            f'<label for="{own}">{escape(quoted(citation.text))}</label><br>'
        )
        cited = "".join(
            f"<li>{source.share:.0%} [{source.span}] {escape(quoted(source.text))}</li>"
            for source in citation.sources
        )
        routes = analysis.routes(answer_span=n) if analysis.step_routes else []
        picture = draw_routes(routes, analysis.labels, analysis.spec.n_layers) if routes else ""
        panels.append(
            f"<style>#{own}:not(:checked) ~ .{own} {{ display: none }}</style>"
            f'<div class="{own}"><p>{citation.describe_chances()}</p>'
            f"<ul>{cited}</ul><p>{citation.describe_rest()}</p>"
            f'<p dir="auto" style="line-height: 1.8; max-height: 24em; overflow: auto">'
            f"{''.join(piece.as_html() for piece in pieces)}</p>"
            f"{picture}</div>"
        )
    heading = "<p>Choose a sentence of the answer to see what it draws on.</p>"
    return "".join([heading, *choices, *panels, f"<p>{RULE} {EFFECT} {NO_CHECK}</p>"])


def _method(analysis: SentenceFlows) -> str:
    return next(iter(analysis.answer_span_scores))


def quoted(text: str) -> str:
    return f"“{short(' '.join(text.split()), _LONGEST_QUOTE)}”"
