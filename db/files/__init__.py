"""Results as Parquet files in a folder, for a database that was given `--files`.

A job writes its results as a *part* (`parts.py`), which counts once the job's transaction has
recorded it. Now and then a worker *files* the parts of finished batches (`filing.py`): it writes
their sentences' rows of each view as Parquet (`layout.py`), and replaces the parts by those files
in one transaction. A query reads the files and the remaining parts through DuckDB (`query.py`).

Nothing that the database does not list is ever read, so a stray file shows no row.
"""
