"""A sentence in a notebook: its text shaded by a signed score or by flow, above its picture."""

import secrets
from base64 import b64encode
from html import escape

import numpy as np

from attnflow.core.options.wording import head_name
from attnflow.core.text.unread import unread_note
from attnflow.figures.citations import citations_html
from attnflow.figures.explanation import Piece, shade, shaded_text, sides, verdict
from attnflow.figures.images.markup import as_svg, thumbnails
from attnflow.figures.images.of_sentence import map_name, whole_map
from attnflow.figures.plots.design import Design
from attnflow.figures.plots.plot import draw, for_screen
from attnflow.figures.svg.elements import FLOW, tint
from attnflow.flow.measures import shares
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

_MOST_NODES_DRAWN, _MOST_WORDS, _SIDE = 20, 40, 320


def as_html(analysis: SentenceFlows) -> str:
    """The ignore classes keep Jupyter from typesetting a text's dollars as mathematics."""
    note = unread_note(analysis.truncated, analysis.n_unread_tokens)
    opening = '<div class="tex2jax_ignore mathjax_ignore">' + (f"<p>{note}</p>" if note else "")
    if analysis.images:
        opening += _images(analysis)
        if analysis.settings.of_patches or analysis.answer_image_scores:
            return f"{opening}</div>"
    if analysis.answer_span_scores:
        return f"{opening}{citations_html(analysis)}</div>"
    picture = b64encode(for_screen(draw(analysis, 0, Design(_panels(analysis))))).decode()
    return (
        f'{opening}<p style="line-height: 2">{_by_score(analysis) or _by_flow(analysis)}</p>'
        f'<img alt="Attention, flow and the minimum cut" style="max-width: 100%" '
        f'src="data:image/png;base64,{picture}"><p><code>plot()</code> draws more.</p></div>'
    )


def _images(analysis: SentenceFlows) -> str:
    """Choosing a word of the answer lights its cells, with no script."""
    whole, group = whole_map(analysis, 0), f"attnflow-{secrets.token_hex(4)}"
    said = "" if analysis.prediction is None else escape(printable(verdict(analysis)))
    if not (by_word := next(iter(analysis.answer_image_scores.values()), np.zeros(0))).size:
        key = "" if whole.scores is None else f"Shaded by {map_name(analysis, 0)}. {whole.key()}"
        return f"<p>{said}</p>{as_svg(whole)}<p>{key}</p>"
    maps = [whole, *(whole._replace(scores=row) for row in by_word[:_MOST_WORDS])]
    names = ["the whole answer:", *(word.form for word in analysis.answer_words)]
    choices, panels = [], []
    for n, (name, shown) in enumerate(zip(names, maps, strict=False)):
        own = f"{group}-{n}"
        choices.append(
            f'<input type="radio" name="{group}" id="{own}"{" checked" * (n == 0)}>'
            f'<label for="{own}">{escape(printable(name))}</label> '
        )
        panels.append(
            f"<style>#{own}:not(:checked) ~ .{own} {{ display: none }}</style>"
            f'<div class="{own}"><p>{thumbnails(shown, _SIDE)}</p><p>{shown.key()}</p></div>'
        )
    first = f" of the first {_MOST_WORDS}" * (len(by_word) > _MOST_WORDS)
    return "".join(
        [f"<p>{said}</p><p>Choose a word{first} to light its cells.</p>", *choices, *panels]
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
