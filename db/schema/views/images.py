"""The views of images `i`, their cells `c`, and those cells' scores."""

from attnflow.db.schema.dialects import Dialect
from attnflow.db.schema.tables import SERIES
from attnflow.db.schema.views.view import (
    SENTENCE,
    Definitions,
    View,
    answer_word,
    results,
    sentences,
)

_CELL = "c.image, c.cell, c.tile, c.x0, c.y0, c.x1, c.y1"


def _images(sql: Dialect) -> View:
    return View(
        "sentence, image",
        f"{SENTENCE}, i.image, i.path, i.width, i.height, i.digest, i.char_start, i.char_end",
        f"{sentences(sql)} {sql.below('images', 'i')}",
    )


def _image_cells(sql: Dialect) -> View:
    return View(
        "sentence, cell",
        f"{SENTENCE}, {_CELL}, c.position",
        f"{sentences(sql)} {sql.below('cells', 'c')}",
    )


def _image_scores(sql: Dialect) -> View:
    u = sql.unnest(SERIES["cell_scores"])
    return View(
        "sentence, head, method, cell",
        f"{SENTENCE}, h.head, {_CELL}, h.method, {u.listed('score')}",
        f"""{results(sql, "cell_scores")} {u.join}
        {sql.below("cells", "c", f"c.cell = {u.integer('node')}")}""",
    )


def _answer_image_scores(sql: Dialect) -> View:
    u = sql.unnest(SERIES["cell_steps"])
    return View(
        "sentence, head, method, answer_word_index, cell",
        f"""{SENTENCE}, h.head, {answer_word(u.integer("step"))},
        {_CELL}, h.method, {u.listed("score")}""",
        f"""{results(sql, "cell_scores")} {u.join}
        {sql.below("cells", "c", f"c.cell = {u.integer('node')}")}""",
    )


VIEWS: Definitions = {
    "images": _images,
    "image_cells": _image_cells,
    "image_scores": _image_scores,
    "answer_image_scores": _answer_image_scores,
}
