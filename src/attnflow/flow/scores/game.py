"""The cooperative game behind the scores: `v(S)` is the maximum flow from the inputs `S` alone.

Feeding one more input leaves the last preflow valid, so a growing coalition is solved by pushing
on the new excess alone.
"""

import numpy as np
from numpy.typing import ArrayLike

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.core.halt import run_kernel
from attnflow.flow.jit import entry, kernel
from attnflow.flow.maxflow.preflow import empty, feed, new_preflow, on_network, survey
from attnflow.flow.maxflow.rounds import push_relabel
from attnflow.flow.solve import SLOW_EDGES, as_networks, check_numbers, flatten


def checked(capacities: ArrayLike, targets: ArrayLike | None) -> tuple[Floats, Bools, list[int]]:
    """Validate a caller's networks. Returns (N, L, T, T), targets (N, T) and leading axes."""
    array = as_networks(capacities)
    check_numbers(array)
    return *flatten(array.astype(np.float64, copy=False), targets), list(array.shape[:-3])


def coalition_values(networks: Floats, targets: Bools, coalitions: Bools) -> Floats:
    """(N, K): `v` of each row of `coalitions` (K, T), for valid networks (N, L, T, T).

    A coalition that contains the one before it costs a fraction of a solve.
    """
    values = np.empty((len(networks), len(coalitions)))
    stack = flatten(networks.astype(np.float64, copy=False), targets)
    slow = networks.size * len(coalitions) > 16 * SLOW_EDGES
    run_kernel(_play, *stack, np.require(coalitions, np.bool_, ["C", "W"]), values, slow=slow)
    return values


def solo(networks: Floats, targets: Bools) -> Floats:
    """(N, T): `v({i})`, the most that any maximum flow takes from each input."""
    return coalition_values(networks, targets, np.eye(networks.shape[-1], dtype=np.bool_))


def leave_one_out(networks: Floats, targets: Bools) -> Floats:
    """(N, T): `v(all) - v(all but i)`, the least that any maximum flow takes from each input."""
    n_tokens = networks.shape[-1]
    values = coalition_values(networks, targets, np.eye(n_tokens + 1, n_tokens, -1) == 0)
    return np.asarray(np.maximum(values[:, :1] - values[:, 1:], 0))


@entry
def _play(networks: Floats, targets: Bools, coalitions: Bools, values: Floats, halt: Ints) -> None:
    spare = new_preflow(np.empty(networks.shape[1:]))
    for n in range(len(networks)):
        state = on_network(spare, networks[n])
        survey(state, targets[n])
        for k in range(len(coalitions)):
            grows = k > 0 and _contains(coalitions[k], coalitions[k - 1])
            if not grows:
                empty(state)
            for i in range(coalitions.shape[1]):
                if coalitions[k, i] and not (grows and coalitions[k - 1, i]):
                    feed(state, i)
            values[n, k] = push_relabel(state, halt)
            if halt[0]:
                return


@kernel
def _contains(larger: Bools, smaller: Bools) -> bool:
    missing = False
    for i in range(len(larger)):
        missing |= smaller[i] and not larger[i]
    return not missing
