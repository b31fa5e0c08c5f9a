"""The solver beside SciPy's and OR-Tools', on real heads, one thread each."""

import logging
from functools import partial

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from attnflow.core.settings import DEFAULT_MODEL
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
    seconds, alone = zip(*map(_time, stacks), strict=True)
    value, closest, scipy, or_tools = np.sum(seconds, 0) / sum(map(len, stacks))
    ours, theirs = np.concatenate(alone).T
    row = [each for own in (value, closest) for each in (own * 1e6, scipy / own, or_tools / own)]
    return [*row, ours.max() * 1e6, (ours / theirs).max()]


def _time(stack: Floats) -> tuple[list[float], list[list[float]]]:
    """Each solver's seconds for a text's heads; and the closest flow's and SciPy's for each one."""
    scipy, or_tools = ([peer(n) for n in stack] for peer in (peers.scipy_dinic, peers.or_tools))
    runners = {
        "value": lambda: attnflow.max_flow_value(stack),
        "closest": lambda: attnflow.max_flow(stack).value,
        "scipy": lambda: [solve() for solve in scipy],
        "or-tools": lambda: [solve() for solve in or_tools],
    }
    value, *others = (runner() for runner in runners.values())
    for other in others:  # The peers round their capacities.
        np.testing.assert_allclose(other, value, rtol=1e-4)
    rounds = 3 if stack.size < 1e7 else 1
    alone = [
        [*race({"closest": partial(attnflow.max_flow, network), "scipy": peer}, rounds).values()]
        for network, peer in zip(stack, scipy, strict=True)
    ]
    return [*race(runners, rounds).values()], alone
