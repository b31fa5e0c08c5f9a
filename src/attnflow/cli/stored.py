"""The commands that read a database: `status` and `sql`."""

import json
import sys

import click

from attnflow.cli import options


@click.command()
@click.argument("run", required=False)
@options.as_json
@options.db
def status(run: str | None, as_json: bool, db: str | None) -> None:
    """A run's progress, failures, and what it is waiting for; or every run's."""
    from attnflow.db.database import Database
    from attnflow.db.runs import require_run
    from attnflow.db.status import read_status, run_ids
    from attnflow.figures.status import describe

    with Database(db) as database, database.open().read() as connection:
        ids = run_ids(connection) if run is None else [require_run(connection, run).id]
        statuses = [read_status(connection, run_id) for run_id in ids]
    if as_json:
        objects = [status.to_dict() for status in statuses]
        click.echo(json.dumps(objects if run is None else objects[0]))
    else:
        click.echo("\n".join(map(describe, statuses)) or "No runs yet.")


@click.command()
@click.argument("query")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
)
@click.option(
    "--raw", is_flag=True, help="In CSV, leave text that a spreadsheet would run as it is."
)
@options.db
def sql(query: str, form: str, raw: bool, db: str | None) -> None:
    """Run a read-only QUERY on the views."""
    from attnflow.db import query as queries
    from attnflow.db.database import Database
    from attnflow.figures import tables

    with Database(db) as database, queries.query(database.open(), query) as rows:
        if form == "csv":
            tables.write_csv(sys.stdout, rows.columns, rows.each(), raw=raw)
        else:
            write = tables.write_json if form == "json" else tables.write_table
            write(sys.stdout, rows.columns, rows.each())
        sys.stdout.flush()
