"""What the benchmarks share: real heads, fair timing and printing."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from attnflow.core.options.values import DEFAULT_MODEL
from attnflow.figures.terminal.tables import write_table


def long_texts(lines: list[str], n_tokens: int, count: int) -> list[str]:
    """Texts of at least so many tokens, from evenly spread places in the corpus."""
    starts = range(0, len(lines), -(-len(lines) // count))
    return [" ".join((lines[start:] + lines * n_tokens)[:n_tokens]) for start in starts]


def real_heads(text: str, max_tokens: int | None = None, model: str = DEFAULT_MODEL) -> Floats:
    """A model's key-to-query networks for a text: (head, L, T, T), in float32."""
    attention = attnflow.analyze(text, model, max_tokens=max_tokens, device="cpu").attention
    return np.ascontiguousarray(attention.swapaxes(-1, -2), np.float32)


def race(runners: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Each runner's best time in seconds. They take turns, so that noise falls on all alike."""
    best = dict.fromkeys(runners, np.inf)
    for _ in range(rounds):
        for name, runner in runners.items():
            began = time.perf_counter()
            runner()
            best[name] = min(best[name], time.perf_counter() - began)
    return best


def solver_seconds(attention: list[Floats]) -> float:
    """One thread's best time for these sentences' closest flows, in stacks that suit it."""
    alike = defaultdict(list)
    for heads in attention:
        alike[heads.shape[-1]].append(heads.mT)
    stacks = [
        np.ascontiguousarray(sentences[start : start + 16])
        for sentences in alike.values()
        for start in range(0, len(sentences), 16)
    ]
    return race({"": lambda: [attnflow.max_flow(stack).value for stack in stacks]})[""]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def with_ratio(rows: list[list[Any]]) -> list[list[Any]]:
    """Two rows, and below them the second's figures over the first's."""
    small, large = (row[1:] for row in rows)
    return [*rows, ["larger / smaller", *(b / a for a, b in zip(small, large, strict=True))]]


def report(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}")
    write_table(sys.stdout, columns, ([_rounded(value) for value in row] for row in rows))
    sys.stdout.flush()


def _rounded(value: object) -> object:
    """No timing deserves more than three digits."""
    if not isinstance(value, float):
        return "" if value is None else value
    return round(value) if abs(value) >= 100 else float(f"{value:.3g}")
