"""What a command says when its run ends, or is interrupted."""

import os
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import click

from attnflow.cli.exits import Exit
from attnflow.core.images.families import PATCHES
from attnflow.core.options.wording import CHAINS
from attnflow.figures.terminal.status import describe, how_to_explain
from attnflow.helpers.text import printable
from attnflow.helpers.urls import redact

if TYPE_CHECKING:
    from attnflow.api.run import Run


def summarise(run: "Run", db: str | None) -> Exit:
    status = run.status()
    click.echo(describe(status), err=True)
    if status.done and run.settings["heads"] not in ("mean", "joint"):
        click.echo(f"In the views, `head` numbers a chain. {CHAINS}", err=True)
    if status.done and run.settings["weights"] == "attention":
        click.echo(how_to_explain(run.provenance["task"]), err=True)
    if status.done:
        click.echo(f"A first query:\n  {printable(_first_query(run, db))}", err=True)
    failed = any(each.failed for each in (status, *status.experiments))
    return Exit.SOME_FAILED if failed else Exit.DONE


def resumable(*, replace: bool = False) -> AbstractContextManager[None]:
    again = "the same command without --replace" if replace else "the same command"
    return _on_interrupt(f"Interrupted. What was finished is stored; {again} resumes.")


def waiting() -> AbstractContextManager[None]:
    return _on_interrupt("No longer waiting. The run goes on; `attnflow cancel` would stop it.")


@contextmanager
def _on_interrupt(message: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo(f"\n{message}", err=True)
        raise click.Abort from None


def _first_query(run: "Run", db: str | None) -> str:
    from attnflow.db.schema.dialects import literal

    name = run.name
    has_span_scores = run.settings["spans"] and run.settings["scores"]
    if run.settings["images"] == PATCHES:
        method = literal("saliency" if "saliency" in run.settings["scores"] else "cut-share")
        query = (
            "SELECT x0, y0, x1, y1, avg(score) AS score FROM image_scores WHERE run = "
            f"{literal(name)} AND sentence = 0 AND method = {method} "
            "GROUP BY 1, 2, 3, 4 ORDER BY 5 DESC LIMIT 5"
        )
    elif (
        has_span_scores
        and run.settings["target"] == "answer"
        and run.settings["weights"] != "attention"
    ):
        query = (
            "SELECT sentence, answer_text, share, text FROM citations "
            f"WHERE run = {literal(name)} AND sentence < 5 "
            "ORDER BY sentence, head, answer_span, rank"
        )
    elif has_span_scores:
        query = (
            "SELECT name, text, score FROM span_scores "
            f"WHERE run = {literal(name)} AND sentence = 0 AND method = "
            f"{literal(run.settings['scores'][0])} ORDER BY score DESC LIMIT 10"
        )
    elif run.settings["spans"] and run.settings["store"] != "heads":
        query = (
            "SELECT name, avg(flow_share) AS share FROM span_flows WHERE run = "
            f"{literal(name)} AND level = 0 GROUP BY name ORDER BY share DESC"
        )
    elif run.settings["target"] == "answer" and run.settings["scores"]:
        query = (
            "SELECT answer_word, word, method, score FROM answer_word_scores WHERE run = "
            f"{literal(name)} AND sentence = 0 ORDER BY score DESC LIMIT 20"
        )
    elif "relevance" in run.settings["scores"]:
        query = (
            "SELECT word, sum(score) AS relevance FROM word_scores WHERE run = "
            f"{literal(name)} AND sentence = 0 AND method = 'relevance' GROUP BY word_index, word "
            "ORDER BY word_index"
        )
    elif run.settings["target"] == "all" or run.settings["store"] == "heads":
        query = (
            "SELECT head, avg(max_flow / n_tokens) AS flow_per_token FROM head_flows "
            f"WHERE run = {literal(name)} GROUP BY head ORDER BY head"
        )
    else:  # To one target, every head's maximum flow is 1.
        query = (
            "SELECT position, token, avg(flow_share) AS share FROM token_flows WHERE run = "
            f"{literal(name)} AND sentence = 0 AND level = 0 GROUP BY 1, 2 ORDER BY 1"
        )
    quoted = shlex.quote(query) if any(mark in name for mark in '"$`\\!') else f'"{query}"'
    where = (
        ""
        if db in (None, os.environ.get("ATTNFLOW_DB"))
        else f" --db {shlex.quote(redact(str(db)))}"
    )
    return f"attnflow sql{where} {quoted}"
