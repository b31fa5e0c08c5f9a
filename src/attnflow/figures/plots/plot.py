"""A sentence's picture, put together from its panels."""

import io
import logging
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure, SubFigure

from attnflow.core.options.wording import capacity_name, model_name
from attnflow.errors import SettingsError
from attnflow.figures.answers import AnswerPanel
from attnflow.figures.explanation import left_out
from attnflow.figures.images.names import LONGEST_NAME
from attnflow.figures.images.of_sentence import ImagePanel
from attnflow.figures.plots import panels
from attnflow.figures.plots.citation_panel import CitationPanel
from attnflow.figures.plots.design import Design
from attnflow.figures.plots.fitting import fit
from attnflow.figures.plots.fonts import choose_fonts
from attnflow.figures.plots.shaded_panel import ShadedPanel
from attnflow.figures.real_heads import head_maps
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

log = logging.getLogger(__name__)

# By name: a panel's height in inches, and what draws it.
Panels = dict[str, tuple[float, Callable[[SubFigure], None]]]
_LABEL_LENGTH, _WIDTH, _SCREEN_DPI = 14, 14.0, 80
PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}


NO_FONT = (
    "No installed font has some of these characters, shown as □; install one, such as Noto "
    "Sans CJK."
)


class _ShownFigure(Figure):
    """A notebook shows an ordinary figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return for_screen(self)


def draw(analysis: SentenceFlows, index: int, design: Design) -> Figure:
    """The picture of the head at `index`."""
    longest = LONGEST_NAME if analysis.images else _LABEL_LENGTH
    labels = [printable(token)[:longest] for token in analysis.labels]
    title = _title(analysis) if design.title is None else design.title
    title = "\n".join(map(printable, title.splitlines()))
    width = design.size[0] if design.size else _WIDTH
    found = {
        "image": ImagePanel.of(analysis, index, width),
        "text": None if analysis.settings.of_patches else ShadedPanel.of(analysis, index, width),
        "answer": CitationPanel.of(analysis, index, width)
        if analysis.answer_span_scores and not analysis.answer_scores
        else AnswerPanel.of(analysis, index),
    }
    with_text: dict[str, Any] = {name: panel for name, panel in found.items() if panel}
    texts = (text for panel in with_text.values() for text in panel.texts)
    families, missing = choose_fonts([*labels, *title.splitlines(), *texts])
    if missing:
        log.warning("%s", NO_FONT)
        boxes = dict.fromkeys(map(ord, missing), "□")
        labels, title = [label.translate(boxes) for label in labels], title.translate(boxes)
        with_text = {name: panel.translate(boxes) for name, panel in with_text.items()}
        title += f"\n{NO_FONT}" * (design.title is None)
    chosen = _choose(_panels(analysis, index, labels, with_text, design), design)
    if design.size and design.panels is None:
        chosen = _that_fit(chosen, design.size[1])
    heights = [height for height, _ in chosen.values()]
    natural = (
        with_text["answer"].width if "answer" in chosen else width,
        sum(heights) + 0.8 * bool(title),
    )
    style = {
        "font.family": families,
        "font.size": 9,
        "figure.titlesize": "large" if width > 9 else "medium",
    }
    with matplotlib.rc_context(PLAIN_TEXT | style):
        figure = _ShownFigure(figsize=design.size or natural, layout="constrained")
        if title:
            _set_title(figure, title)
        parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
        for part, (_, fill) in zip(parts, chosen.values(), strict=True):
            fill(part)
            if design.title == "":
                part.suptitle("").set_in_layout(False)
        if design.size:
            fit(figure, "choose fewer --panels or --layers, an empty --title, or a larger --size")
    return figure


def saved(figure: Figure, form: str, description: str = "") -> bytes:
    metadata = {"Subject" if form == "pdf" else "Description": description} if description else {}
    with matplotlib.rc_context(PLAIN_TEXT | {"pdf.fonttype": 42}):  # Journals refuse Type 3.
        small = max(figure.get_size_inches()) < _WIDTH  # As for print.
        figure.savefig(
            out := io.BytesIO(), format=form, dpi=300 if small else 100, metadata=metadata
        )
    return out.getvalue()


def for_screen(figure: Figure) -> bytes:
    with matplotlib.rc_context(PLAIN_TEXT):
        figure.savefig(out := io.BytesIO(), format="png", dpi=_SCREEN_DPI)
    return out.getvalue()


def _set_title(figure: Figure, title: str) -> None:
    """Wraps the title here: Matplotlib's wrapping reads text between two $ as mathematics."""
    points = 12 if figure.get_figwidth() > 9 else 10
    letters = int(figure.get_figwidth() * 72 / (0.56 * points))
    lines = (textwrap.fill(line, letters) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=points)


def _title(analysis: SentenceFlows) -> str:
    text, settings = printable(" ".join(analysis.text.split())), analysis.settings
    solver = "the closest flow" if settings.solver == "closest" else "Dinic's flow"
    facts = [model_name(settings)]
    if not analysis.cell_map:  # That map is no flow.
        facts += [settings.direction, f"{solver} of {capacity_name(settings)}"]
    has_verdict = settings.answers or (settings.signed_score and not settings.of_patches)
    if analysis.prediction is not None and not has_verdict:
        explained = analysis.explained or settings.label or "that"
        explained += f" rather than {analysis.explained_versus}" * bool(analysis.explained_versus)
        facts.append(f"predicts {analysis.prediction}, explains {explained}")
    lines = [text if len(text) <= 110 else text[:107] + "...", printable(", ".join(facts))]
    lines += left_out(analysis)
    return "\n".join([*lines, *textwrap.wrap(analysis.caveat or "", 140)])


def _panels(
    analysis: SentenceFlows,
    index: int,
    labels: list[str],
    with_text: Mapping[str, Any],
    design: Design,
) -> Panels:
    """All the panels that can be drawn for this sentence."""
    n_heads, n_layers, n_tokens, _ = analysis.attention.shape
    if design.layers and design.layers[-1] >= n_layers:
        raise SettingsError(f"--layers are from 0 to {n_layers - 1}; not {design.layers[-1]}.")
    layers = [*(design.layers or panels.default_layers(analysis, index))]
    span = range(layers[0], layers[-1] + 1) if design.layers else range(n_layers)
    about: Any = {"analysis": analysis, "labels": labels}
    found: Panels = {name: (panel.inches, panel.draw) for name, panel in with_text.items()}
    found["matrices"] = (
        4.6 * -(-len(layers) // panels.LAYERS_IN_A_ROW),
        partial(panels.draw_matrices, index=index, layers=layers, **about),
    )
    found["network"] = (
        float(np.clip(1.4 + 0.2 * n_tokens, 3.4, 7.5)),
        partial(panels.draw_network, index=index, layers=span, **about),
    )
    found["heads"] = 2.0 + 0.16 * n_heads, partial(panels.draw_heads, **about)
    if maps := head_maps(analysis):
        height = 1.4 + 0.2 * min(next(iter(maps.values())).shape[1], 24)
        found["real-heads"] = height, partial(panels.draw_real_heads, analysis=analysis)
    return found


def _that_fit(panels: Panels, inches: float) -> Panels:
    """The first panels, as far as each keeps half of its natural height."""
    ends = accumulate(height for height, _ in panels.values())
    names = [name for name, end in zip(panels, ends, strict=True) if end <= 2 * inches]
    names = names or [*panels][:1]
    if omitted := [name for name in panels if name not in names]:
        log.warning("At this --size there is no room for %s; see --panels.", ", ".join(omitted))
    return {name: panels[name] for name in names}


def _choose(possible: Panels, design: Design) -> Panels:
    """The default is all panels or, with an image or an answer, only those and the text."""
    is_brief = "answer" in possible or "image" in possible
    usual = [name for name in possible if not is_brief or name in ("image", "text", "answer")]
    names = usual if design.panels is None else design.panels
    if not names or not possible.keys() >= {*names}:
        raise SettingsError(
            f"With these settings, --panels are some of {', '.join(possible)}. The text takes a "
            "signed score, the answer --generate, and real-heads --heads joint."
        )
    return {name: possible[name] for name in names}
