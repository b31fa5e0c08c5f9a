"""Writes the databases that stand for a released format. Run it once, with that release:

    PYTHONPATH=RELEASE/src:tests python tests/release/write_databases.py tests/release/format-N

Each is kept with the rows that the release showed in its views. Never write a format's again.
"""

import json
import lzma
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import attnflow
from attnflow.workers.kinds import flows
from support.corpora import TREEBANK
from support.programs import find_program
from support.releases import KNOCKED_OUT, MODELS, RUNS, VIEWS, WRITTEN_IN, shown_rows
from support.servers import PostgresServer, RedisServer


def interrupt(corpus, db, **options):
    attend, calls = flows.attend, iter(range(4))

    def fourth_is_last(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return attend(*arguments)

    with mock.patch.object(flows, "attend", fourth_is_last), suppress(KeyboardInterrupt):
        attnflow.run(corpus, db, batch_tokens=1, **options)


def fill(release, db, broker):
    for name, (corpus, model, options) in RUNS[release].items():
        options = {"model": WRITTEN_IN / model, **options}
        run = attnflow.run(corpus, db, name=name, **options)
        for what in KNOCKED_OUT[release].get(name, ()):
            run.knockout(what)
        if name == "pairs":  # Three sentences are patched, and the others wait for the workers.
            run.patch("other", exact=3, sample=3)
            attnflow.load(name, db, broker).patch("other", exact=3, submit=True)
        if name != "treebank":
            interrupt(corpus, db, name=f"{name}-interrupted", **options)
            attnflow.submit(corpus, db, broker, name=f"{name}-submitted", **options)


def dump(db):
    program = Path(find_program("pg_ctl")).with_name("pg_dump")
    script = subprocess.check_output([program, "--no-owner", "--inserts", db], text=True)
    return re.sub(r"(?m)^(--|\\).*\n", "", script).encode()


def main(target):
    target.mkdir()
    shutil.copytree(MODELS, WRITTEN_IN)
    os.chdir(WRITTEN_IN)
    Path("treebank.conllu").write_text(TREEBANK, encoding="utf-8")
    postgres, redis = PostgresServer(), RedisServer()
    try:
        for kind, db in [("sqlite", "flows.db"), ("postgres", postgres.new_database())]:
            fill(target.name, db, redis.url)
            rows = json.dumps(shown_rows(db, VIEWS[target.name])).encode()
            (target / f"{kind}-rows.json.xz").write_bytes(lzma.compress(rows))
            data = dump(db) if kind == "postgres" else Path(db).read_bytes()
            (target / f"{kind}.xz").write_bytes(lzma.compress(data))
    finally:
        postgres.remove(), redis.stop(), shutil.rmtree(WRITTEN_IN)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
