"""`attnflow sql`."""

import sys

import click

from attnflow.cli import options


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
