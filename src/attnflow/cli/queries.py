"""The commands that take results out: `sql`, `export` and `report`."""

import re
import sys
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.helpers.text import printable


class _Query(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Keep a query that starts with an SQL comment (--) from being read as an option."""
        return super().parse_args(ctx, [re.sub(r"^(?=--(\s|[^=]*\n))", " ", arg) for arg in args])


@click.command(cls=_Query)
@click.argument("query")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help="How the rows are printed.",
)
@click.option(
    "--raw", is_flag=True, help="In CSV, leave text that a spreadsheet would run as it is."
)
@options.db
def sql(query: str, form: str, raw: bool, db: str | None) -> None:
    """Run a read-only QUERY on the views."""
    from attnflow.db.database import Database
    from attnflow.db.read import query as queries
    from attnflow.figures.terminal import tables

    with Database(db) as database, queries.query(database.open(), query) as rows:
        if form == "csv":
            tables.write_csv(sys.stdout, rows.columns, rows.each(), raw=raw)
        else:
            write = tables.write_json if form == "json" else tables.write_table
            write(sys.stdout, rows.columns, rows.each())
        sys.stdout.flush()


@click.command()
@click.argument("run")
@click.option(
    "--output",
    "-o",
    required=True,
    metavar="FILE",
    help="Ending in .parquet, .csv, .jsonl or .db; with no ending, a folder of Parquet.",
)
@click.option(
    "--view", metavar="NAME", help="The view; a .db takes them all.  [default: head_flows]"
)
@click.option(
    "--head", multiple=True, metavar="N", help="Only these heads; repeat it, or give 0,3,7."
)
@click.option(
    "--level", "--layer", multiple=True, metavar="N", help="Only these levels, or layers."
)
@click.option("--raw", is_flag=True, help="A CSV for programs, not for a spreadsheet.")
@click.option(
    "--partition-by",
    multiple=True,
    metavar="COLUMN",
    help="The folder's subfolders; repeat it, or give head,level.  [default: head]",
)
@click.option("--files", metavar="DIR", help="A .db keeps its results as Parquet files in DIR.")
@options.db
def export(run: str, output: str, view: str | None, db: str | None, **how: Any) -> None:
    """Export a view as Parquet, CSV or JSON Lines, or a whole run as SQLite."""
    how |= {name: ",".join(how[name]) or None for name in ("head", "level", "partition_by")}
    attnflow.load(run, db).export(output, view, **how)
    click.echo(f"Wrote {printable(output)}.", err=True)


@click.command()
@click.argument("run")
@click.option(
    "--output",
    "-o",
    required=True,
    metavar="FILE",
    help="Ending in .html; with --section, also .pdf, .svg, .png or .csv.",
)
@options.section
@options.db
def report(run: str, output: str, db: str | None, **part: Any) -> None:
    """Write a run's findings as one HTML page, or one of its charts for a paper."""
    attnflow.load(run, db).report(output, **part)
    click.echo(f"Wrote {printable(output)}.", err=True)
