"""Pushing a group of nodes' excess forward or back, one edge at a time.

A node fills its edges to the nearest tokens first. In a decoder, flow can only move away from the
first token, towards those with fewer edges out; spread evenly, it takes six times as many rounds.
"""

from numba import uint64
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from attnflow.core.arrays import Ints
from attnflow.flow.jit import kernel
from attnflow.flow.maxflow import bitsets
from attnflow.flow.maxflow.bitsets import WORD
from attnflow.flow.maxflow.preflow import Preflow


@kernel
def find_pushing(state: Preflow, level: int, group: int) -> bool:
    """Set `state.pushing` to a group's nodes with excess. Returns whether there are any."""
    return bitsets.above(state.excess[level], 0.0, state.search.members[group], state.pushing)


@kernel
def drain(state: Preflow) -> None:
    """Push excess through the last layer."""
    excess, passed, roomy = state.excess[-2], state.excess[-1], state.search.roomy[-1]
    for index in range(bitsets.list_nodes(state.pushing, state.search.listed)):
        i = state.search.listed[index]
        room = state.outlets[i] - passed[i]
        full = excess[i] >= room
        passed[i] = state.outlets[i] if full else min(passed[i] + excess[i], state.outlets[i])
        excess[i] = max(excess[i] - room, 0.0)
        for word in range(len(roomy)):
            roomy[word, i] *= not full


@kernel
def push_forward(state: Preflow, level: int, heads: Ints) -> None:
    """Push excess to a group of the next level."""
    excess, words = state.excess[level], len(heads)
    for own in range(words):
        tails = state.pushing[own]
        while tails:
            first = trailing_zeros(tails)
            i = uint64(own * WORD + first)
            left = excess[i]
            if words == 1 and state.edges[level, 0, i] & -2 << first:  # One loop beats two.
                left = _fill(state, level, i, 0, heads[0], first, left, True)
            else:
                for word in range(own, words):
                    offered = heads[word] & (-1 << first if word == own else -1)
                    left = _fill(state, level, i, word, offered, 0, left, True)
                for word in range(own, -1, -1):
                    left = _fill(state, level, i, word, heads[word], 0, left, False)
            excess[i] = left
            tails &= tails - 1


@kernel
def _fill(
    state: Preflow, level: int, i: int, word: int, heads: int, first: int, left: float, up: bool
) -> float:
    """Send what is `left` of a node's excess to a word of heads, and return the rest.

    They are taken in a circle, `up` from the `first` or down from the one before it.
    """
    if left == 0:
        return left
    capacity, flow, gained = state.capacity[level, i], state.flow[level, i], state.excess[level + 1]
    roomy, carrying = state.search.roomy[level, word], state.search.carrying[level, word]
    offered, used = roomy[i] & heads, carrying[i]
    untried = bitsets.rotate(offered, first)
    while untried:
        place = trailing_zeros(untried) if up else WORD - 1 - leading_zeros(untried)
        bit = place + first & 63
        j = uint64(word * WORD + bit)
        held = flow[j] if used >> bit & 1 else 0.0
        room = capacity[j] - held
        if room > left:
            flow[j] = min(held + left, capacity[j])
            gained[j] += left
            used |= int(left > 0) << bit
            left = 0.0
            break
        flow[j] = capacity[j]
        gained[j] += room
        left -= room
        untried = untried & untried - 1 if up else untried ^ 1 << place
    full = offered ^ bitsets.rotate(untried, -first & 63)
    carrying[i] = used | full
    roomy[i] &= ~full
    return left


@kernel
def push_back(state: Preflow, level: int, tails: Ints) -> None:
    """Return excess to a group of the level before."""
    search, excess = state.search, state.excess[level]
    roomy, carrying = search.roomy[level - 1], search.carrying[level - 1]
    if not bitsets.meeting(carrying, state.pushing, tails, search.found):
        return
    for index in range(bitsets.list_nodes(search.found, search.listed)):
        i = search.listed[index]
        flow, gained = state.flow[level - 1, i], 0.0
        for word in range(len(tails)):
            heads, spent, emptied = carrying[word, i] & state.pushing[word], 0, 0
            roomy[word, i] |= heads
            while heads:
                bit = trailing_zeros(heads)
                j = uint64(word * WORD + bit)
                amount = min(flow[j], excess[j])
                flow[j] -= amount
                excess[j] -= amount
                gained += amount
                emptied |= int(flow[j] == 0) << bit
                spent |= int(excess[j] == 0) << bit
                heads &= heads - 1
            carrying[word, i] &= ~emptied
            state.pushing[word] &= ~spent
        state.excess[level - 1, i] += gained
