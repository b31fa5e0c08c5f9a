"""A sentence's images with a map, whose cells can be chosen."""

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.explorer.network import Choice
from attnflow.explorer.subjects import Subject
from attnflow.figures.images.markup import as_svg
from attnflow.figures.images.of_sentence import describe_sinks
from attnflow.figures.images.overlay import ImageMap, usual_method
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.pages.visit import Visit, head_control


def patches_section(visit: Visit, subject: Subject, choice: Choice) -> Section:
    """Of an image model. Choosing a cell lights its paths in the network."""
    settings, positions = subject.run.settings, subject.cells["position"].tolist()
    method = visit.choice(
        "shade", methods := {name: name for name in (usual_method(settings), *settings.scores)}
    )

    def scores(name: str) -> Floats:
        return np.array([row[-1] for row in subject.rows.cells(choice.head, name).rows], float)

    found, sinks = subject.rows.cells(choice.head, method), scores("sink")
    shown = ImageMap(
        subject.images,
        subject.cells,
        scores(method),
        settings.weighting.explains and method not in ("sink", "cut-share"),
        np.flatnonzero(sinks).tolist(),
        [cell for cell, position in enumerate(positions) if position in choice.tokens],
    )
    return Section(
        "image",
        "The image",
        f"{shown.key()} {describe_sinks(sinks, scores('cut-share'))} Choose a cell to draw its "
        "paths through the layers.",
        found.columns,
        found.rows,
        picture=as_svg(
            shown, lambda n: visit.near("network", token=positions[n], level=None, model=1)
        ),
        sql=found.sql,
        controls=[
            Control("shade", "Shaded by", method, methods),
            head_control(subject.run, choice.head),
        ],
    )


def prompt_images_section(visit: Visit, subject: Subject) -> Section:
    """Of a vision-language model, for the chosen word of the answer if the run has each word's."""
    settings, words = subject.run.settings, subject.answer.words if subject.answer else ()
    word = None
    if (
        words
        and subject.run.network.has_tokens
        and (settings.scores or not settings.weighting.explains)
    ):
        word = visit.number("answer_word", range(len(words))) or 0
    found = subject.rows.cells(None, usual_method(settings), word)
    scores = np.array([row[-1] for row in found.rows], float) if found.rows else None
    shown = ImageMap(subject.images, subject.cells, scores, settings.weighting.explains)
    positions = subject.cells["position"].tolist()

    def lighting(cell: int) -> str:
        position = positions[cell]
        node = subject.run.network.kind.of_tokens(subject.encoding).groups[position]
        return visit.near("network", token=int(node), level=None, model=1)

    section = Section(
        "image",
        "The image" + ("" if word is None else f", for “{words[word].form}”"),
        f"{shown.key()} In the network an image is one node; choose it to draw its paths.",
        found.columns,
        found.rows,
        picture=as_svg(shown, lighting),
        sql=found.sql,
        chosen={"Score": usual_method(settings)},
    )
    if word is not None:
        choices = {n: f"{n} {each.form}" for n, each in enumerate(words)}
        section.controls = [Control("answer_word", "Answer word", word, choices)]
    return section
