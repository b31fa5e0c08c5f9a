"""python -m benchmarks.circuit_cost

What a pass with patched edges costs on GPT-2, and a search's peak memory as its corpus grows.
"""

import subprocess
import sys
from typing import Any

import attnflow
from attnflow.attention.circuits.edge_patching import EdgePatcher
from benchmarks.circuits import EXPLAINED, MODEL, contrast_of
from benchmarks.common import race, report, with_ratio
from benchmarks.processes import scratch
from examples.counterfactuals import agreement, ioi


def passes() -> None:
    record = next(ioi(1))
    found = attnflow.analyze(record["text"], MODEL, preset="explain", label=record["label"])
    model: Any
    with found.origin.open(found.settings) as model:
        patcher, some = EdgePatcher(model), [contrast_of(model, found, record["swapped"])] * 16
        edges = patcher.graph.edges
        seconds = race(
            {
                "plain": lambda: patcher.scores(some),
                "scored": lambda: patcher.scores(some, [edges]),
                "weighed": lambda: patcher.weigh(some, edges),
            }
        )
    plain = seconds["plain"] / 2  # It runs the text and the counterfactual.
    row = [seconds["scored"] / plain - 2, seconds["weighed"] / plain - 1]
    report("A patched pass, in plain forward passes", ["forwards", "and backwards"], [row])


def memory() -> None:
    rows = []
    for n_sentences in (32, 256):
        with scratch() as folder:
            db = str(folder / "flows.db")
            attnflow.run([*agreement(n_sentences)], db, name="a", model=MODEL, **EXPLAINED)
            command = [sys.executable, "-m", "benchmarks.timed", sys.executable, "-m", "attnflow"]
            command += ["circuit", "a", "--counterfactual-field", "swapped", "--edges", "4000"]
            done = subprocess.run(
                [*command, "--db", db], capture_output=True, text=True, check=True
            )
        rows.append([n_sentences, *map(float, done.stdout.split()[-2:])])
    report("A search for 4,000 edges", ["sentences", "s", "MiB"], with_ratio(rows))


if __name__ == "__main__":
    passes()
    memory()
