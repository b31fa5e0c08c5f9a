"""The paths that carry most of a flow.

Flow that enters a node leaves it in proportion to its edges. A path is the tokens that some flow
visits, whichever layers it crosses between them: in a deep model, no one choice of layers carries
much. A best-first search finds the largest, since a path carries no more than its own beginning.
"""

import heapq
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats

_MOST_STEPS = 5000
_LEAST_SHARE = 1e-3


class Route(NamedTuple):
    positions: tuple[int, ...]
    """The input token, each token that the flow moves to, and the one where it ends."""
    layers: tuple[int, ...]
    """For each move, the layer where most of it is made."""
    share: float
    """Of the maximum flow."""


def strongest_routes(edges: Floats, most: int, *, causal: bool = False) -> list[Route]:
    """`edges` is a flow (layer, from, to). A flow that never leaves its token is a path of one.

    With `causal`, flow that stays on the first token (the attention sink) in layer 0 is no path.

    >>> flow = np.array([[[3.0, 0], [1, 0]], [[0, 4], [0, 0]]])
    >>> [tuple(route) for route in strongest_routes(flow, 2)]
    [((0, 1), (1,), 0.75), ((1, 0, 1), (0, 1), 0.25)]
    """
    n_layers, n_tokens, _ = edges.shape
    if not (value := edges[0].sum()) > 0:
        return []
    leaving = edges.sum(-1, keepdims=True)
    onward = np.divide(edges, leaving, out=np.zeros(edges.shape), where=leaving > 0)
    if causal and n_tokens > 1:
        onward[0, 0, 0] = 0
    order = count()  # Breaks ties, so that arrays are never compared.
    # A path so far, what arrives at each of its tokens on each level, and whether it ends there.
    heap: list[tuple[float, int, tuple[int, ...], tuple[Floats, ...], bool]] = []
    for position, fed in enumerate(leaving[0, :, 0] / value):
        arrivals = np.eye(1, n_layers + 1)[0] * fed
        heapq.heappush(heap, (-fed, next(order), (position,), (arrivals,), False))
    routes: list[Route] = []
    for _ in range(_MOST_STEPS):
        if not heap or len(routes) == most or -heap[0][0] < _LEAST_SHARE:
            break
        share, _, path, steps, ended = heapq.heappop(heap)
        if ended:
            routes.append(Route(path, _usual_layers(onward, path, steps), float(-share)))
            continue
        here, held = path[-1], steps[-1].copy()
        for layer in range(n_layers):
            held[layer + 1] += held[layer] * onward[layer, here, here]
        heapq.heappush(heap, (-held[-1], next(order), path, steps, True))
        moved = np.pad(held[:-1, None] * onward[:, here], ((1, 0), (0, 0)))
        moved[:, here] = 0
        amounts = moved.sum(0)
        for to in np.flatnonzero(amounts >= _LEAST_SHARE).tolist():
            longer = (*path, to), (*steps, moved[:, to].copy())
            heapq.heappush(heap, (-amounts[to], next(order), *longer, False))
    return routes


def routes_from(edges: Floats, starts: Sequence[int], most: int) -> list[Route]:
    """The strongest routes that begin at one of `starts`. Their shares are of the whole flow."""
    part = paths_through(edges, 0, starts)
    scale = float(part[0].sum() / (edges[0].sum() or 1))
    return [route._replace(share=route.share * scale) for route in strongest_routes(part, most)]


def paths_through(edges: Floats, level: int, positions: Sequence[int]) -> Floats:
    """The part of a flow (layer, from, to) that passes through these nodes of one level.

    >>> flow = np.array([[[3.0, 0], [1, 0]], [[2, 2], [0, 0]]])
    >>> paths_through(flow, 0, [1]).tolist()
    [[[0.0, 0.0], [1.0, 0.0]], [[0.5, 0.5], [0.0, 0.0]]]
    """
    found = np.zeros_like(edges)
    for onward, into in (
        (edges[level:], found[level:]),
        (edges[:level][::-1].mT, found[:level][::-1].mT),
    ):
        share = np.isin(np.arange(edges.shape[-1]), positions).astype(float)
        for layer, part in zip(onward, into, strict=True):
            part[:], arriving = share[:, None] * layer, layer.sum(0)
            share = np.divide(part.sum(0), arriving, out=np.zeros_like(share), where=arriving > 0)
    return found


def _usual_layers(
    onward: Floats, path: tuple[int, ...], arrivals: tuple[Floats, ...]
) -> tuple[int, ...]:
    """For each move, the layer where most of it is made, among flow that finishes the path."""
    layers, later = [], np.zeros(len(onward) + 1)
    for step in range(len(path) - 1, 0, -1):
        here, last = path[step], step == len(path) - 1
        finishing = np.eye(1, len(later), len(onward))[0] * last
        for layer in reversed(range(len(onward))):
            moving = 0 if last else onward[layer, here, path[step + 1]] * later[layer + 1]
            finishing[layer] = onward[layer, here, here] * finishing[layer + 1] + moving
        layers.append(int((arrivals[step] * finishing).argmax()) - 1)
        later = finishing
    return tuple(layers[::-1])
