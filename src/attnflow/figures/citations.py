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


def citation_lines(analysis: SentenceFlows, index: int) -> Iterator[str]:
    yield f"\nEach sentence of the answer, and its sources by {_method(analysis)}. {RULE}"
    for n, citation in enumerate(analysis.citations(head=analysis.heads[index])):
        yield f"\n{n}. {_quoted(citation.text)}"
        for source in citation.sources:
            yield f"  {source.share:4.0%} [{source.span}] {_quoted(source.text)}"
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
            f'<label for="{own}">{escape(_quoted(citation.text))}</label><br>'
        )
        cited = "".join(
            f"<li>{source.share:.0%} [{source.span}] {escape(_quoted(source.text))}</li>"
            for source in citation.sources
        )
        routes = analysis.routes(answer_span=n) if analysis.step_routes else []
        picture = draw_routes(routes, analysis.labels, analysis.spec.n_layers) if routes else ""
        panels.append(
            f"<style>#{own}:not(:checked) ~ .{own} {{ display: none }}</style>"
            f'<div class="{own}"><ul>{cited}</ul><p>{citation.describe_rest()}</p>'
            f'<p dir="auto" style="line-height: 1.8; max-height: 24em; overflow: auto">'
            f"{''.join(piece.as_html() for piece in pieces)}</p>"
            f"{picture}</div>"
        )
    heading = f"<p>Choose a sentence of the answer to see its sources. {RULE}</p>"
    return "".join([heading, *choices, *panels])


def _method(analysis: SentenceFlows) -> str:
    return next(iter(analysis.answer_span_scores))


def _quoted(text: str) -> str:
    return f"“{short(' '.join(text.split()), _LONGEST_QUOTE)}”"
