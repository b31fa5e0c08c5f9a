"""Maximum flows of layered networks: the functions that validate input and call the kernels."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.core.halt import run_kernel
from attnflow.errors import CapacityError, SolverError
from attnflow.flow.kernels import (
    ALL_STAGES,
    CUT,
    FLOW,
    LARGEST_CAPACITY,
    SINK_SIDE,
    SOURCE_SIDE,
    Progress,
    solve_flows,
    solve_values,
)
from attnflow.flow.simd.vectors import LANES
from attnflow.helpers.machine import usable_cores

UNPROVED = "the solver could not prove its flow right to 1e-6, so it gives none"
SLOW_EDGES = 1 << 20  # Networks with fewer edges in all are solved too fast to need Ctrl-C.
_NO_NARROW, _NO_WIDE = (np.empty((0, 0, 0, 0), kind) for kind in (np.float32, np.float64))


@dataclass(frozen=True, eq=False)
class Flow:
    """The closest maximum flow of one network, or of a stack of them on the leading axes."""

    value: Any
    """(...): a float for one network."""
    edges: Floats
    """(..., L, T, T): the flow on each edge, laid out like the capacities."""
    nodes: Floats
    """(..., L + 1, T): the flow through each node."""
    source_side: Bools
    """(..., L + 1, T): the smallest source side of any minimum cut."""
    cut: Floats
    """(..., L): the capacity of that cut in each layer."""

    @property
    def cut_shares(self) -> Floats:
        """(..., L): each layer's part of the cut's capacity; NaN at zero flow."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.cut / self.cut.sum(-1, keepdims=True))

    @property
    def bottleneck_layer(self) -> Any:
        """(...): the lowest layer with the largest share of the cut; -1 at zero flow."""
        return bottleneck_layer(self.cut)


def bottleneck_layer(cut: Floats) -> Any:
    largest = cut.max(-1, keepdims=True)
    layer = (cut >= largest * (1 - 1e-9)).argmax(-1)
    return np.where(largest[..., 0] > 0, layer, -1)[()]


def node_flows(edges: Floats) -> Floats:
    """(N, L + 1, T): the flow through each node, from the edges' flows (N, L, T, T)."""
    return np.concatenate([edges.sum(-1), edges[:, -1:].sum(-2)], axis=1)


def max_flow(capacities: ArrayLike, targets: ArrayLike | None = None) -> Flow:
    """Of all maximum flows, the one closest to the capacities, with its minimum cut.

    `capacities[..., l, i, j]` joins node `i` of level `l` to node `j` of level `l + 1`. The source
    feeds all of level 0. The sink drains level L, or the nodes where the mask `targets` is true.

    >>> flow = max_flow([[[3, 1], [1, 0]], [[1, 1], [0, 2]]])
    >>> float(flow.value)
    3.0
    >>> flow.nodes.round(3).tolist()
    [[2.5, 0.5], [2.0, 1.0], [1.0, 2.0]]
    """
    array = as_networks(capacities)
    flow = try_max_flow(array, targets)
    if _any_nan(flow.value):
        check_numbers(array)
        index = tuple(np.argwhere(np.isnan(flow.value))[0].tolist())
        network = f"Network {index}" if index else "This network"
        raise SolverError(f"{network}: {UNPROVED}. Please report its capacities.")
    return flow


def try_max_flow(
    capacities: Floats, targets: ArrayLike | None = None, *, threads: bool = False
) -> Flow:
    """`max_flow` for callers that go on past a failure: such a network's value is NaN.

    With `threads`, a single large network is solved on two threads, with the same result.
    """
    *stack, n_layers, n_tokens, _ = capacities.shape
    networks, ends = flatten(capacities, targets)
    levels = (len(networks), n_layers + 1, n_tokens)
    edges, scratch = _edges_and_scratch(*networks.shape)
    results: tuple[Any, ...] = (
        np.empty(len(networks)),
        edges,
        np.zeros(levels),
        np.zeros(levels, np.bool_),
        np.zeros((len(networks), n_layers)),
    )
    slow = networks.size > SLOW_EDGES
    work = np.zeros((4, n_layers + 1, n_tokens + -n_tokens % LANES))
    progress = Progress(work[0], work[1], work[2], work[3], np.zeros(1))

    def run(stages: int, scratch: Floats, halt: Ints) -> None:
        given: Any = (*_by_width(networks), ends, stages, progress, scratch, *results, halt)
        solve_flows(*given)

    in_two = threads and slow and len(networks) == 1 and usable_cores() > 1
    run_kernel(
        partial(_in_two_threads, run) if in_two else partial(run, ALL_STAGES), scratch, slow=slow
    )
    if targets is not None and not ends.all():
        # A last-level node that is no target takes no flow, so any edge to it has spare capacity.
        side = results[3]
        side[:, -1] |= ~ends & (side[:, -2, :, None] & (networks[:, -1] > 0)).any(1)
    if len(stack) == 1:
        return Flow(*results)
    return Flow(*(result.reshape((*stack, *result.shape[1:]))[()] for result in results))


def _in_two_threads(run: Callable[[int, Floats, Ints], None], scratch: Floats, halt: Ints) -> None:
    """Each side of the cut has its own scratch space. Only the filled pages take memory."""
    run(CUT, scratch, halt)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run, SINK_SIDE, np.empty_like(scratch), halt)
        run(SOURCE_SIDE, scratch, halt)
        other.result()
    run(FLOW, scratch, halt)


def _edges_and_scratch(count: int, n_layers: int, *layer: int) -> tuple[Floats, Floats]:
    """The scratch space overlaps the last flow's output, to save a third of the memory."""
    size, width = n_layers * math.prod(layer), -(-layer[0] // LANES) * LANES
    last = max(count - 1, 0) * size
    memory = np.empty(last + n_layers * width**2)
    return memory[: count * size].reshape(count, n_layers, *layer), memory[last:]


def max_flow_value(capacities: ArrayLike, targets: ArrayLike | None = None) -> Any:
    """The value of `max_flow` alone, several times faster.

    >>> max_flow_value(np.full((2, 6, 4, 4), 0.25)).tolist()
    [4.0, 4.0]
    """
    array = as_networks(capacities)
    networks, ends = flatten(array, targets)
    values = np.empty(len(networks))
    run_kernel(solve_values, *_by_width(networks), ends, values, slow=networks.size > SLOW_EDGES)
    if _any_nan(values):
        check_numbers(array)
    return values.reshape(array.shape[:-3])[()]


def _any_nan(values: Any) -> bool:
    """Quicker than NumPy for a sentence's few heads."""
    return math.isnan(sum(values.ravel().tolist()))


def as_networks(capacities: ArrayLike) -> Floats:
    try:
        array = np.asarray(capacities)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CapacityError(
            "Capacities must be a regular array of shape (..., L, T, T); for a torch tensor, "
            "pass tensor.detach().cpu().float()."
        ) from error
    if array.dtype.kind not in "biuf":
        raise CapacityError(f"Capacities must be real numbers, not {array.dtype}.")
    if array.ndim < 3 or array.shape[-1] != array.shape[-2] or 0 in array.shape[-3:]:
        raise CapacityError(
            f"Capacities must have the shape (..., L, T, T), with at least one layer and one "
            f"token, not {array.shape}."
        )
    return array


def flatten(capacities: Floats, targets: ArrayLike | None) -> tuple[Floats, Bools]:
    """The networks (N, L, T, T) and their targets (N, T), as contiguous arrays."""
    *stack, n_layers, n_tokens, _ = capacities.shape
    kind: Any = np.float32 if capacities.dtype == np.float32 else np.float64
    networks = np.ascontiguousarray(capacities, kind).reshape(-1, n_layers, n_tokens, n_tokens)
    if not networks.flags.behaved:  # Numba would compile read-only or unaligned arrays apart.
        networks = networks.copy()
    ends = np.empty((*stack, n_tokens), np.bool_)
    ends.fill(True)
    if targets is not None:
        try:
            if np.shape(targets)[-1:] != (n_tokens,):
                raise ValueError("one flag for each node")
            np.copyto(ends, targets, casting="no")
        except (ValueError, TypeError) as error:
            raise CapacityError(
                "Targets must be a mask of booleans (not of positions), with the shape "
                f"(..., {n_tokens})."
            ) from error
    return networks, ends.reshape(-1, n_tokens)


def _by_width(networks: Floats) -> tuple[Floats, Floats]:
    """The kernels' `narrow` (float32) and `wide` (float64) arguments. One of them is empty."""
    return (networks, _NO_WIDE) if networks.dtype == np.float32 else (_NO_NARROW, networks)


def check_numbers(capacities: Floats) -> None:
    wide = capacities.astype(np.float64)
    invalid = np.argwhere(~((wide >= 0) & (wide <= LARGEST_CAPACITY)))
    if len(invalid):
        index = tuple(invalid[0].tolist())
        raise CapacityError(
            f"The capacity at {index} is {wide[index]}; each must be a number from 0 to "
            f"{LARGEST_CAPACITY:g}."
        )
