"""Looking at a database's files from outside."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet

import attnflow
from attnflow.db.schema import views
from attnflow.db.schema.dialects import literal
from support.results import RESULT_VIEWS


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def rows_of(db, view, run):
    """In order, with JSON parsed and booleans as numbers, since the stores differ in those."""
    order = ", ".join(f"{key} NULLS LAST" for key in views.view(view).key.split(", "))
    table = attnflow.sql(f"SELECT * FROM {view} WHERE run = {literal(run)} ORDER BY {order}", db)
    columns = table.drop_columns("run").to_pydict()
    for name in {"meta", "tags"} & {*columns}:
        columns[name] = [each and json.loads(each) for each in columns[name]]
    return columns


def assert_same_views(db, reference, run, names=RESULT_VIEWS):
    """To the precision of float32. Returns the views that have rows."""
    filled = set()
    for view in names:
        found, expected = rows_of(db, view, run), rows_of(reference, view, run)
        assert [*found] == [*expected] == [*views.view(view).columns][1:]
        for name, kind in [*views.view(view).columns.items()][1:]:
            if kind is float:
                assert [x is None for x in found[name]] == [x is None for x in expected[name]]
                numbers = (np.array(each[name], float) for each in (found, expected))
                np.testing.assert_allclose(*numbers, 1e-6, 1e-6, err_msg=f"{view}.{name}")
            else:
                assert found[name] == expected[name], (view, name)
            filled |= {view} if found[name] else set()
    return filled


def assert_holds_exactly(folder, run):
    """A reader that knows nothing of attnflow finds each of a finished run's rows once."""
    db, own = run._database.backend.address, Path(folder, run.name)
    assert run.status().state == "done", run.status()
    assert {path.suffix for path in files_in(own)} <= {".parquet"}
    for view in ("sentences", "tokens", "head_flows", "token_flows", "edge_flows", "token_scores"):
        paths = files_in(own / view)
        found = sorted(pyarrow.parquet.read_table(paths)["sentence"].to_pylist()) if paths else []
        done = f"SELECT sentence FROM sentences WHERE run = {literal(run.name)} AND state = 'done'"
        rows = f"{view} WHERE run = {literal(run.name)} AND sentence IN ({done})"
        assert found == attnflow.sql(f"SELECT sentence FROM {rows} ORDER BY 1", db)[0].to_pylist()
