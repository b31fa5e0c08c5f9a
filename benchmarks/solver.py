"""The solver beside SciPy's and OR-Tools', on real heads, one thread each."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from attnflow.core.options.values import DEFAULT_MODEL
from benchmarks import peers
from benchmarks.common import long_texts, race, real_heads, report

_MODELS = (DEFAULT_MODEL, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
_SAMPLE = 200
_TEXTS = {32: 10, 128: 3, 512: 1}  # by their tokens
_COLUMNS = ["heads of", "value, µs", "x SciPy", "x OR-Tools", "closest flow, µs", "x SciPy"]
_COLUMNS += ["x OR-Tools", "slowest head, µs", "worst, in SciPy's times"]


def main(lines: list[str]) -> None:
    logging.getLogger("attnflow").setLevel(logging.ERROR)
    sentences = lines[:: -(-len(lines) // _SAMPLE)]
    for model in _MODELS:
        rows = [["the corpus", *_compare([real_heads(line, None, model) for line in sentences])]]
        for n_tokens, count in _TEXTS.items():
            texts = long_texts(lines, n_tokens, count)
            stacks = [real_heads(text, n_tokens, model) for text in texts]
            rows.append([f"{n_tokens} tokens", *_compare(stacks)])
        report(f"{model}: a head's mean time, and how many times as fast as peers", _COLUMNS, rows)


def _compare(stacks: list[Floats]) -> list[float]:
    """Our solvers are called once for each text, with all its heads."""
    networks = [network for stack in stacks for network in stack]
    scipy, or_tools = ([peer(n) for n in networks] for peer in (peers.scipy_dinic, peers.or_tools))
    runners = {
        "value": lambda: [attnflow.max_flow_value(stack) for stack in stacks],
        "closest": lambda: [attnflow.max_flow(stack).value for stack in stacks],
        "scipy": lambda: [solve() for solve in scipy],
        "or-tools": lambda: [solve() for solve in or_tools],
    }
    value, *others = (np.hstack(runner()) for runner in runners.values())
    for other in others:  # The peers round their capacities.
        np.testing.assert_allclose(other, value, rtol=1e-4)
    rounds = 5 if networks[0].size < 1e5 else 2
    *own, by_scipy, by_or_tools = (s / len(networks) for s in race(runners, rounds).values())
    row = [each for mean in own for each in (mean * 1e6, by_scipy / mean, by_or_tools / mean)]
    ours, theirs = np.transpose([*map(_alone, networks, scipy)])
    return [*row, ours.max() * 1e6, (ours / theirs).max()]


def _alone(network: Floats, scipy: Callable[[], float]) -> list[float]:
    runners = {"closest": partial(attnflow.max_flow, network), "scipy": scipy}
    return [*race(runners, 3 if network.size < 1e5 else 1).values()]
