"""A sentence in a notebook: its text shaded by a signed score or by flow, above its picture."""

from base64 import b64encode
from html import escape

import numpy as np

from attnflow.core.options.wording import head_name
from attnflow.core.text.unread import unread_note
from attnflow.figures.citations import citations_html
from attnflow.figures.explanation import Piece, shade, shaded_text, sides, verdict
from attnflow.figures.plots.design import Design
from attnflow.figures.plots.plot import draw, for_screen
from attnflow.figures.svg.elements import FLOW, tint
from attnflow.flow.measures import shares
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

_MOST_NODES_DRAWN = 20


def as_html(analysis: SentenceFlows) -> str:
    """The ignore classes keep Jupyter from typesetting a text's dollars as mathematics."""
    note = unread_note(analysis.truncated, analysis.n_unread_tokens)
    opening = '<div class="tex2jax_ignore mathjax_ignore">' + (f"<p>{note}</p>" if note else "")
    if analysis.answer_span_scores:
        return f"{opening}{citations_html(analysis)}</div>"
    picture = b64encode(for_screen(draw(analysis, 0, Design(_panels(analysis))))).decode()
    return (
        f'{opening}<p style="line-height: 2">{_by_score(analysis) or _by_flow(analysis)}</p>'
        f'<img alt="Attention, flow and the minimum cut" style="max-width: 100%" '
        f'src="data:image/png;base64,{picture}"><p><code>plot()</code> draws more.</p></div>'
    )


def _panels(analysis: SentenceFlows) -> tuple[str, ...]:
    """A long text's network is thousands of thin lines, which take a megabyte and tell little."""
    if analysis.answer_scores and analysis.answer_words and analysis.words:
        return ("answer",)
    if len(analysis.labels) > _MOST_NODES_DRAWN:
        return ("heads",)
    return ("network", "heads") if analysis.settings.chained else ("network",)


def _by_score(analysis: SentenceFlows) -> str:
    if not (pieces := shaded_text(analysis, 0)):
        return ""
    keys = (Piece(side, sign, 1) for side, sign in zip(sides(analysis), (1, -1), strict=True))
    text, said = "".join(piece.as_html() for piece in pieces), escape(printable(verdict(analysis)))
    return f"{text}<br>{said}. {' '.join(key.as_html(titled=False) for key in keys)}"


def _by_flow(analysis: SentenceFlows) -> str:
    first = np.nan_to_num(shares(analysis.flow.nodes[0, 0]))
    spans = " ".join(
        f'<span title="{share:.1%}" style="padding: 2px; border-radius: 3px; '
        f'color: black; background: {tint(FLOW, 0.6 * np.sqrt(share / (first.max() or 1)))}">'
        f"{escape(printable(token))}</span>"
        for token, share in zip(analysis.labels, first, strict=True)
    )
    unread = (
        piece.as_html() for piece in shade(analysis.text, (), analysis.unread) if piece.unread
    )
    name = head_name(analysis.settings, analysis.heads[0])
    return " ".join([f"Flow at level 0, {name}:", spans, *unread])
