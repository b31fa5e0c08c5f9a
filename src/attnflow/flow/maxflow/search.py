"""The search back from the sink that begins each round of push-relabel.

It reads no numbers, only sets: for each node, the next level's nodes that it has room to send to,
and those that it carries flow to. One word covers 64 edges.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Ints
from attnflow.flow.jit import entry, kernel
from attnflow.flow.maxflow import bitsets
from attnflow.flow.simd.vectors import LANES

# The columns of `Search.groups`. Ahead and behind are the groups one step nearer the sink, in the
# next level and in the level before, or -1.
LEVEL, DISTANCE, AHEAD, BEHIND = range(4)


class Search(NamedTuple):
    roomy: Ints  # [layer, word, node]: a set for each node
    carrying: Ints  # likewise
    live: Ints  # for each level, the set that can still reach the sink
    groups: Ints  # the nodes of one level and distance, nearest the sink first
    members: Ints  # for each group, its set
    # Work space.
    unseen: Ints  # for each level, a set
    newest: Ints  # for each level, its last group
    found: Ints  # one set
    listed: Ints  # nodes, unsigned so that Numba does not look for negative indices


@entry
def new_search(n_layers: int, width: int) -> Search:
    words, n_groups = -(-width // bitsets.WORD), n_layers * width + 1
    return Search(
        np.zeros((n_layers, words, width), np.int64),
        np.zeros((n_layers, words, width), np.int64),
        np.zeros((n_layers + 1, words), np.int64),
        np.zeros((n_groups, 4), np.int64),
        np.zeros((n_groups, words), np.int64),
        np.zeros((n_layers + 1, words), np.int64),
        np.zeros(n_layers + 1, np.int64),
        np.zeros(words, np.int64),
        np.zeros(width + LANES, np.uint64),
    )


@kernel
def find_groups(search: Search) -> int:
    """Group the nodes that reach the sink, and strand the rest for good. Returns the count."""
    n_layers, words, _ = search.roomy.shape
    for level in range(n_layers):
        search.newest[level] = 0
        for word in range(words):
            search.unseen[level, word], search.live[level, word] = search.live[level, word], 0
    search.groups[0, LEVEL] = n_layers
    for word in range(words):
        search.members[0, word] = search.live[n_layers, word]
    n_groups, group = 1, 0
    while group < n_groups:
        level = search.groups[group, LEVEL]
        if level > 1 and _find_tails(search, level, search.members[group]):
            n_groups = _join(search, n_groups, level - 1, AHEAD, group)
        if level + 1 < n_layers and _find_heads(search, level, search.members[group]):
            n_groups = _join(search, n_groups, level + 1, BEHIND, group)
        group += 1
    return n_groups


@kernel
def _find_tails(search: Search, level: int, heads: Ints) -> bool:
    """Find the unseen nodes of the level before that have room to send to a group."""
    return bitsets.meeting(search.roomy[level - 1], heads, search.unseen[level - 1], search.found)


@kernel
def _find_heads(search: Search, level: int, tails: Ints) -> bool:
    """Find the unseen nodes of the next level that have flow to send back to a group."""
    unseen = search.unseen[level + 1]
    if not bitsets.overlap(unseen, unseen):
        return False
    count = bitsets.list_nodes(tails, search.listed)
    for word in range(len(tails)):
        heads = 0
        for index in range(count):
            heads |= search.carrying[level, word, search.listed[index]]
        search.found[word] = heads & unseen[word]
    return bitsets.overlap(search.found, search.found)


@kernel
def _join(search: Search, n_groups: int, level: int, link: int, nearer: int) -> int:
    """Put the found nodes in the group one step beyond `nearer`. Returns the number of groups."""
    groups, group = search.groups, search.newest[level]
    if groups[group, DISTANCE] != groups[nearer, DISTANCE] + 1:
        group = search.newest[level] = n_groups
        n_groups += 1
        groups[group, LEVEL], groups[group, DISTANCE] = level, groups[nearer, DISTANCE] + 1
        groups[group, AHEAD] = groups[group, BEHIND] = -1
        for word in range(len(search.found)):
            search.members[group, word] = 0
    groups[group, link] = nearer
    for word in range(len(search.found)):
        search.members[group, word] |= search.found[word]
        search.live[level, word] |= search.found[word]
        search.unseen[level, word] &= ~search.found[word]
    return n_groups
