"""The images of a run's sentences, and their cells."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from sqlalchemy import Connection, Table, select

from attnflow.core.images.cells import CELL, Cells
from attnflow.core.images.picture import Picture, showing
from attnflow.core.text.records import Tokenized
from attnflow.db.columns import Row, among
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import cells, images


def image_rows(run_id: int, start: int, found: Sequence[Tokenized]) -> dict[Table, list[Row]]:
    """By table, the rows of the sentences from index `start`."""

    def numbered(name: str, index: int, rows: Iterator[Row]) -> list[Row]:
        return [{"run_id": run_id, "sentence": index, name: n, **row} for n, row in enumerate(rows)]

    rows: dict[Table, list[Row]] = {images: [], cells: []}
    for index, pieces in enumerate(found, start):
        if pieces.images:
            own = (dict(zip(CELL.names or (), cell, strict=True)) for cell in pieces.cells.tolist())
            rows[images] += numbered("image", index, (each._asdict() for each in pieces.images))
            rows[cells] += numbered("cell", index, own)
    return rows


def read_pictures(connection: Connection, run_id: int, sentences: Sequence[int]) -> list[Picture]:
    these = select(*images.c[*Picture._fields]).filter_by(run_id=run_id).where(among(sentences))
    return [Picture(*row) for row in connection.execute(these.order_by("sentence", "image"))]


def read_cells(connection: Connection, run_id: int, sentence: int) -> Cells:
    these = select(*cells.c[*CELL.names or ()]).filter_by(run_id=run_id, sentence=sentence)
    return np.array([*map(tuple, connection.execute(these.order_by(cells.c.cell)))], CELL)


def showing_images(
    database: Database, run: RunSpec, sentences: Sequence[int]
) -> AbstractContextManager[None]:
    """For running the model on these sentences. An experiment has its parent's images."""
    if not run.settings.images:
        return nullcontext()
    found = database.transact(read_pictures, run.parent_id or run.id, sentences, write=False)
    return showing(found, run.settings.processor_option)
