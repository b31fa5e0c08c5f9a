"""Shapley values of the game in `game.py`: an input's marginal flow, averaged over all orders.

Up to 12 tokens every coalition is solved. Above that, orders are drawn at random and each is also
played backwards: an input gains less the later it comes, so the two errors tend to cancel.
"""

from functools import cache
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.core.options.scores import DEFAULT_SAMPLES, EXACT_TOKENS, LEAST_SAMPLES
from attnflow.flow.scores.game import checked, coalition_values, leave_one_out, solo
from attnflow.helpers.checks import whole_number


class Shapley(NamedTuple):
    values: Floats
    """(..., T): they add up to the maximum flow."""
    errors: Floats
    """(..., T): their standard errors; 0 where they are exact."""


def shapley(
    capacities: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
) -> Shapley:
    """Each input's fair share of the maximum flow, for networks and targets as in `max_flow`.

    Exact up to 12 tokens. Above that it is the mean of `samples` orders, which depend on the
    `seed` and the number of tokens alone.

    >>> shapley([[[3, 0], [1, 0]], [[2, 0], [0, 0]]]).values.tolist()
    [1.5, 0.5]
    """
    samples, seed = whole_number("samples", samples, LEAST_SAMPLES), whole_number("seed", seed, 0)
    networks, ends, stack = checked(capacities, targets)
    n_tokens = networks.shape[-1]
    if n_tokens <= EXACT_TOKENS:
        result = exact_shapley(networks, ends)
    else:
        result = sampled_shapley(networks, ends, samples, seed)
    return Shapley(*(part.reshape(*stack, n_tokens) for part in result))


def exact_shapley(networks: Floats, targets: Bools) -> Shapley:
    n_tokens = networks.shape[-1]
    # A coalition's number has a bit for each input.
    chained, bits = _chains(n_tokens), 1 << np.arange(n_tokens)
    numbers = np.arange(len(chained))
    without = np.array([numbers[numbers & bit == 0] for bit in bits])
    probabilities = 1 / np.array([n_tokens * comb(n_tokens - 1, size) for size in range(n_tokens)])
    weights, members = probabilities[np.bitwise_count(without)], chained[:, None] & bits > 0
    values, worth = np.empty(targets.shape), np.empty(len(chained))
    for n in range(len(networks)):
        (worth[chained],) = coalition_values(networks[n : n + 1], targets[n], members)
        values[n] = (weights * (worth[without + bits[:, None]] - worth[without])).sum(-1)
    # A gain of nothing can come out a rounding error either side of 0.
    idle = solo(networks, targets) == 0
    return Shapley(np.where(idle, 0, np.maximum(values, 0)), np.zeros(targets.shape))


def sampled_shapley(networks: Floats, targets: Bools, samples: int, seed: int) -> Shapley:
    n_pairs, n_tokens = -(-samples // 2), networks.shape[-1]
    # NumPy keeps a bit generator's stream the same in every release, but not its shuffles.
    draws = np.random.PCG64(seed).random_raw((n_pairs, n_tokens))
    gains = np.empty((*targets.shape, n_pairs + 1))
    for pair, turns in enumerate(np.argsort(draws, kind="stable")):
        both = _gains(networks, targets, turns) + _gains(networks, targets, n_tokens - 1 - turns)
        gains[..., pair] = both / 2
    # An input may gain only when it comes first, and never be drawn first: its error would then be
    # 0. So the pair of orders with it first and last counts towards the spread, but not the mean.
    gains[..., -1] = (solo(networks, targets) + leave_one_out(networks, targets)) / 2
    return Shapley(gains[..., :-1].mean(-1), gains.std(-1, ddof=1) / np.sqrt(n_pairs))


def _gains(networks: Floats, targets: Bools, turns: Ints) -> Floats:
    """(N, T): what each input adds to the flow when it is fed at its turn."""
    values = coalition_values(networks, targets, turns <= np.arange(len(turns))[:, None])
    return np.diff(values, prepend=0)[:, turns]


@cache
def _chains(n_tokens: int) -> Ints:
    """Every coalition once, in the fewest chains in which each contains the one before.

    >>> _chains(3).tolist()
    [0, 1, 3, 7, 4, 5, 2, 6]
    """
    chains = [[0]]
    for bit in (1 << i for i in range(n_tokens)):
        halves = (([*c, c[-1] | bit], [coalition | bit for coalition in c[:-1]]) for c in chains)
        chains = [chain for both in halves for chain in both if chain]
    return np.concatenate(chains)
