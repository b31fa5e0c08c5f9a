"""`attnflow run` on the corpus and on ten times as much, and the quick commands after it."""

from benchmarks.common import report, with_ratio
from benchmarks.processes import attnflow_command, scratch
from support.corpora import write_corpus

_TIMES = 10
_QUERY = "SELECT head, avg(max_flow / n_tokens) FROM head_flows GROUP BY head"


def main(lines: list[str]) -> None:
    rows = []
    with scratch() as folder:
        for texts in (lines, lines * _TIMES):
            file = write_corpus(folder / "corpus.txt", texts)
            db = folder / f"{len(texts)}.db"
            finished = attnflow_command("run", file, "--db", db, "--device", "cpu")
            disk = db.stat().st_size / len(texts) / 1000
            rows.append([f"{len(texts):,}", finished.seconds, finished.peak_mib, disk])
        commands = {
            "--help": ["--help"],
            "status": ["status", "--db", db],
            "sql, a summary of each head": ["sql", _QUERY, "--db", db],
        }
        quick = [
            [name, min(attnflow_command(*arguments).seconds for _ in range(3))]
            for name, arguments in commands.items()
        ]
    columns = ["sentences", "seconds", "peak MiB", "KB a sentence"]
    report("run, into SQLite, start-up included", columns, with_ratio(rows))
    report(f"Commands, with {len(texts):,} sentences stored", ["command", "seconds"], quick)
