"""Grouping sentences of like length into batches."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from attnflow.db.runs import RunSpec

# On one machine small batches keep progress smooth. On a cluster each head of a batch is a
# message, and must be worth its delivery.
LOCAL_BATCH_TOKENS = 2048
CLUSTER_BATCH_TOKENS = 8192
# The model holds every head's attention for a batch at once, whichever heads are kept.
_ATTENTION_BYTES = 128 << 20


class Limits(NamedTuple):
    tokens: int  # with padding
    pairs: int  # of query and key, with padding

    @classmethod
    def of(cls, run: RunSpec, batch_tokens: int, tensor_budget: int) -> "Limits":
        """A quarter of the budget at most, so that both stages always have a batch to work on."""
        on_device = _ATTENTION_BYTES // (4 * run.n_layers * run.n_heads)
        return cls(batch_tokens, min(on_device, tensor_budget // 4 // run.tensor_bytes(1)))


def group_by_length(lengths: Mapping[int, int], limits: Limits) -> Iterator[list[int]]:
    """Groups of the keys of `lengths`. A sentence that is over a limit by itself goes alone.

    >>> list(group_by_length({0: 9, 1: 2, 2: 3, 3: 2}, Limits(tokens=8, pairs=100)))
    [[1, 3], [2], [0]]
    """
    group: list[int] = []
    for key in sorted(lengths, key=lengths.__getitem__):
        tokens = (len(group) + 1) * lengths[key]
        if group and (tokens > limits.tokens or tokens * lengths[key] > limits.pairs):
            yield group
            group = []
        group.append(key)
    if group:
        yield group
