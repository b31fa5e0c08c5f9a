"""The value of a maximum flow, by push-relabel (Goldberg and Tarjan 1988) in rounds.

A round groups the nodes by level and by distance to the sink, then lets the groups push, the
farthest first. Excess that cannot reach the sink stays where it is: neither the value nor the cut
needs it returned.

A round costs O(L T^2) at most, and real heads take 4 to 16. A node that keeps any excess has used
up its admissible edges and is farther away in the next round, so the rounds always end.
"""

from attnflow.core.arrays import Ints
from attnflow.flow.jit import kernel, routine
from attnflow.flow.maxflow import bitsets
from attnflow.flow.maxflow.preflow import DUST, Preflow
from attnflow.flow.maxflow.pushes import drain, find_pushing, push_back, push_forward
from attnflow.flow.maxflow.search import AHEAD, BEHIND, LEVEL, find_groups
from attnflow.flow.simd.rows import row_sum
from attnflow.flow.simd.vectors import is_set


@routine
def push_relabel(state: Preflow, halt: Ints) -> float:
    """Push on what has been fed until the preflow is a maximum one, and return its value."""
    if _has_sets_of_one_word(state):  # LLVM compiles this branch with no loops over words.
        return _push_in_rounds(state, halt)
    return _push_in_rounds(state, halt)


@kernel
def _has_sets_of_one_word(state: Preflow) -> bool:
    roomy, carrying, live, _, members, unseen, _, found, _ = state.search
    return (
        roomy.shape[1] == 1
        and carrying.shape[1] == 1
        and live.shape[1] == 1
        and members.shape[1] == 1
        and unseen.shape[1] == 1
        and len(found) == 1
        and len(state.pushing) == 1
    )


@kernel
def _push_in_rounds(state: Preflow, halt: Ints) -> float:
    while True:
        n_groups = find_groups(state.search)
        value = row_sum(state.excess[-1])
        if is_set(halt) or not _any_active(state, DUST * value):
            return value
        for group in range(n_groups - 1, 0, -1):
            level = state.search.groups[group, LEVEL]
            ahead, behind = state.search.groups[group, AHEAD], state.search.groups[group, BEHIND]
            pushing = find_pushing(state, level, group)
            if pushing and ahead >= 0:
                if ahead == 0:
                    drain(state)
                else:
                    push_forward(state, level, state.search.members[ahead])
                pushing = behind >= 0 and find_pushing(state, level, group)
            if pushing and behind >= 0:
                push_back(state, level, state.search.members[behind])


@kernel
def _any_active(state: Preflow, dust: float) -> bool:
    for level in range(1, len(state.capacity)):
        if bitsets.above(state.excess[level], dust, state.search.live[level], state.pushing):
            return True
    return False
