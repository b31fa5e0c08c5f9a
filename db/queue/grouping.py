"""Grouping sentences of like length into batches."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from attnflow.core.images.families import PROMPTS
from attnflow.db.runs import RunSpec

# On a CPU small batches keep progress smooth. A GPU needs large ones to be busy. So does a cluster,
# where each head of a batch is a message, and must be worth its delivery.
LOCAL_BATCH_TOKENS = 2048
CLUSTER_BATCH_TOKENS = GPU_BATCH_TOKENS = 16384
# The most that a batch's tensors take. The model divides a batch into passes that fit its device.
_TENSOR_BYTES = 128 << 20
# Scores solve a network many times over. This many edges, in all, are a few seconds of one core.
_JOB_EDGES = 1 << 29
_PROMPTS_WITH_IMAGES = 4  # in a batch


class Limits(NamedTuple):
    tokens: int  # with padding
    pairs: int  # of query and key, with padding
    # The part of one job's time that the scores of a sentence of so many tokens take.
    effort: Callable[[int], float] = lambda n_tokens: 0.0

    @classmethod
    def of(cls, run: RunSpec, batch_tokens: int, tensor_budget: int) -> "Limits":
        """A quarter of the budget at most, so that both stages always have a batch to work on. A
        batch with few CPU jobs is smaller, so that the budget holds jobs for many workers.
        """
        most_bytes = min(_TENSOR_BYTES, tensor_budget // 4, tensor_budget // 16 * len(run.heads))
        sends_steps = run.parts and run.network.weighs_steps
        if sends_steps:  # `effort` counts its tensors, with the steps'.
            most_bytes = tensor_budget // 4

        @cache
        def effort(n_tokens: int) -> float:
            part = run.network.count_solves(n_tokens) * run.n_layers * n_tokens**2 / _JOB_EDGES
            if run.settings.images == PROMPTS:  # Its few tokens may stand for a thousand cells.
                part = max(part, 1 / _PROMPTS_WITH_IMAGES)
            if sends_steps and run.network.has_tokens:  # Their weights count in the budget.
                lengths = range(n_tokens - run.network.count_steps(n_tokens), n_tokens + 1)
                return max(part, 4 * run.network.n_bytes(lengths) / tensor_budget)
            return part

        for_pair = run.network.n_bytes([1])  # As if every matrix were whole, and between tokens.
        return cls(batch_tokens, most_bytes // for_pair, effort)


def group_by_length(lengths: Mapping[int, int], limits: Limits) -> Iterator[list[int]]:
    """Groups of the keys of `lengths`. A sentence that is over a limit by itself goes alone.

    >>> list(group_by_length({0: 9, 1: 2, 2: 3, 3: 2}, Limits(tokens=8, pairs=100)))
    [[1, 3], [2], [0]]
    """
    group: list[int] = []
    effort = 0.0
    for key in sorted(lengths, key=lengths.__getitem__):
        tokens = (len(group) + 1) * lengths[key]
        more = limits.effort(lengths[key])
        full = tokens > limits.tokens or tokens * lengths[key] > limits.pairs or effort + more > 1
        if group and full:
            yield group
            group, effort = [], 0.0
        group.append(key)
        effort += more
    if group:
        yield group
