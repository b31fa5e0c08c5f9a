"""The solver beside SciPy's and OR-Tools', on real heads, one thread each."""

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from benchmarks import peers
from benchmarks.common import long_texts, race, real_heads, report

_SAMPLE = 200


def main(lines: list[str]) -> None:
    cases = {"the corpus": [real_heads(line) for line in lines[:: -(-len(lines) // _SAMPLE)]]}
    for n_tokens, n_texts in ((32, 10), (128, 3), (512, 1)):
        texts = long_texts(lines, n_tokens, n_texts)
        cases[f"{n_tokens} tokens"] = [real_heads(text, n_tokens) for text in texts]
    columns = [
        "heads of",
        "value, µs",
        "x SciPy",
        "x OR-Tools",
        "closest flow, µs",
        "x SciPy",
        "x OR-Tools",
    ]
    report(
        "The solver, per head: its time, and how many times as fast as each peer's arbitrary flow",
        columns,
        [[name, *_compare(stacks)] for name, stacks in cases.items()],
    )


def _compare(stacks: list[Floats]) -> list[float]:
    networks = [network for stack in stacks for network in stack]
    scipy, or_tools = ([peer(n) for n in networks] for peer in (peers.scipy_dinic, peers.or_tools))
    runners = {
        "value": lambda: [attnflow.max_flow_value(stack) for stack in stacks],
        "closest": lambda: [attnflow.max_flow(stack).value for stack in stacks],
        "scipy": lambda: [solve() for solve in scipy],
        "or-tools": lambda: [solve() for solve in or_tools],
    }
    answers = [np.hstack(runner()) for runner in runners.values()]
    for answer in answers[1:]:  # The peers round their capacities.
        np.testing.assert_allclose(answer, answers[0], rtol=1e-4)
    seconds = race(runners)
    row = []
    for ours in (seconds["value"], seconds["closest"]):
        row += [
            round(ours / len(networks) * 1e6),
            round(seconds["scipy"] / ours, 1),
            round(seconds["or-tools"] / ours, 1),
        ]
    return row
