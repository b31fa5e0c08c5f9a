"""Reading the sums of a run's words, which are in its files and not in the database."""

import numpy as np
import pyarrow

from attnflow.db.database import Database
from attnflow.db.files.folder import Folder
from attnflow.db.files.query import query_files
from attnflow.db.runs import RunSpec, Scope
from attnflow.db.schema.sums import MEASURES, MOMENTS, series_columns
from attnflow.db.tally import Named


def read_word_sums(
    database: Database, folder: Folder, run: RunSpec, kind: str, least: int
) -> Named:
    """Of the words that occur `least` times or more."""
    heads, measures = (
        (run.heads, run.network.word_measures) if kind == "word" else ([0], MEASURES[kind])
    )
    n_measures = 1 + max(map(MEASURES[kind].index, measures), default=-1)
    summed = series_columns(kind)[1 : 2 + n_measures * len(MOMENTS)]
    sums = ", ".join(f"sum({column})" for column in summed)
    found = _select(
        database,
        folder,
        run,
        f"""SELECT name, head, {sums} FROM files.{kind}_sums
        GROUP BY name, head HAVING sum(n) >= {least} ORDER BY name, head""",
    )
    columns = np.array([column.to_numpy() for column in found.columns[1:]], float)
    series = columns.reshape(len(columns), -1, len(heads)).swapaxes(0, 1)
    return Named(found["name"].to_pylist()[:: len(heads)], series)


def count_at_rank(database: Database, folder: Folder, run: RunSpec, rank: int) -> int:
    """The occurrences of the word that has that many more frequent ones; 0 if there is none."""
    counts = f"SELECT sum(n) FROM files.word_sums WHERE head = {run.heads[0]} GROUP BY name"
    found = _select(database, folder, run, f"{counts} ORDER BY 1 DESC LIMIT 1 OFFSET {rank}")
    return int(found[0][0].as_py()) if found else 0


def _select(database: Database, folder: Folder, run: RunSpec, statement: str) -> pyarrow.Table:
    with query_files(database, folder, statement, Scope(run)) as reader:
        return reader.read_all()
