"""Reading and comparing what a run has stored."""

import pandas as pd

import attnflow
from attnflow.db.database import Database
from attnflow.db.query import query

RESULT_VIEWS = ("tokens", "words", "head_flows", "layer_flows", "token_flows", "edge_flows")


def select(db, statement):
    with Database(db) as database, query(database, statement) as rows:
        return list(rows.each())


def execute(db, statement):
    with Database(db) as database, database.write() as connection:
        connection.exec_driver_sql(statement)


def count_done(db):
    """Sentences done in all runs; 0 while there is no database."""
    try:
        with Database(db) as database:
            database.open()
        return select(db, "SELECT coalesce(sum(done), 0) FROM runs")[0][0]
    except attnflow.DatabaseError:
        return 0


def assert_same_rows(run, reference, views=RESULT_VIEWS):
    for view in views:
        found, expected = (each.to_pandas(view).drop(columns="run") for each in (run, reference))
        pd.testing.assert_frame_equal(
            found, expected, check_dtype=False, rtol=0, atol=1e-4, obj=view
        )
