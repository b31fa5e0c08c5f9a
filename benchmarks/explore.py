"""The explorer's pages over HTTP, with 100,000 sentences stored in each of two runs."""

import os
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import attnflow
from attnflow.core.text.words import split_words
from attnflow.db.database import Database
from attnflow.db.runs import all_runs
from benchmarks.common import race, report
from benchmarks.processes import DATABASES, analyse, empty_database, scratch
from benchmarks.queries import STORED, multiply
from support.cluster import ATTNFLOW, Process
from support.servers import free_port

_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SOLVED = 250
_PAGES = [
    "",
    "run?run=each",
    "run?run=joint",
    *(
        f"sentences?run=each&{asked}"
        for asked in (
            *("start=99900", "text=the", "text=%C3%A9t%C3%A9", "word=the", "tag=NOUN", "tag=INTJ"),
            *("meta=label=1", "bottleneck=2", "sort=flow_per_token", "sort=flow_per_token&head=3"),
            *("sort=unusual", "sort=unusual&head=3", "text=a&word=the&meta=label=1&sort=unusual"),
            "text=a&tag=NOUN&meta=label=1&bottleneck=2&head=3&sort=unusual",
        )
    ),
    "sentences?run=joint&prediction=POSITIVE&sort=probability",
    "sentences?run=joint&real_head=2,5&sort=real_head_share",
    "sentence?run=each&sentence=54321",
    "sentence?run=joint&sentence=54321&model=1&token=1",
    "compare?run=each&other=joint",
    "compare?run=each&by=label",
]


def main(lines: list[str]) -> None:
    lines = lines[:: max(len(lines) // _SOLVED, 1)][:_SOLVED]
    columns = [_measure(kind, lines) for kind in DATABASES]
    rows = [[f"/{page}", *(1000 * column[page] for column in columns)] for page in _PAGES]
    report(f"Milliseconds for a page, at {STORED:,} sentences", ["", *DATABASES], rows)


def _measure(kind: str, lines: list[str]) -> dict[str, float]:
    with empty_database(kind) as db, Database(db) as database, scratch() as folder:
        (corpus := Path(folder, "a.conllu")).write_text("".join(_tagged(lines)), encoding="utf-8")
        for heads in ("each", "joint"):
            options = {"model": _MODEL, "weights": "gradient", "heads": heads, "name": heads}
            attnflow.run(corpus, db, progress=False, **options)
        for run in database.transact(all_runs, write=False):
            multiply(database, run.id, len(lines), summed=True)
        analyse(database)
        port = free_port()
        server = Process([*ATTNFLOW, "explore", "--db", db, "--port", port], folder, os.environ)
        try:
            url = server.printed_address("Explorer")
            return race({page: partial(_get, url, page) for page in _PAGES})
        finally:
            server.kill()


def _get(url: str, page: str) -> None:
    with urllib.request.urlopen(f"{url}/{page}") as answer:
        assert b"<h1>" in answer.read()


def _tagged(lines: list[str]) -> Iterator[str]:
    """A treebank whose tags mean nothing, and take the room of real ones."""
    for number, text in enumerate(lines):
        yield f"# label = {number % 2}\n# text = {text}\n"
        for n, word in enumerate(split_words(text), 1):
            tags = (
                f"{word.form.lower()}\t{'NOUN' if len(word.form) > 4 else 'DET'}\tNN\tNumber=Sing"
            )
            yield f"{n}\t{word.form}\t{tags}\t0\tnsubj\t0:nsubj\t_\n"
        yield "\n"
