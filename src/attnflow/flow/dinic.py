"""The paper's own solver: SciPy's Dinic, on the CSR matrix of its equation 6.

It returns one maximum flow of many, and which one depends on how the nodes are numbered. SciPy
takes 32-bit whole numbers and wraps larger ones in silence. No edge carries more than the flow's
value, so we scale that value to just under 2^30 and cap the capacities above it.
"""

from dataclasses import replace

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.halt import check_halt
from attnflow.flow.solve import Flow, node_flows, try_max_flow

_VALUE_BITS = 30
_UNLIMITED = 2**31 - 1


def try_dinic(capacities: Floats, targets: Bools) -> Flow:
    """`try_max_flow` for networks (N, L, T, T), with Dinic's flow. The cut is the same."""
    exact = try_max_flow(capacities, targets)
    ends = np.broadcast_to(targets, exact.nodes[:, 0].shape)
    edges, proved = np.zeros(capacities.shape), ~np.isnan(exact.value)
    for n in np.flatnonzero(exact.value > 0):
        check_halt()
        bits = _VALUE_BITS - np.frexp(exact.value[n])[1]
        with np.errstate(over="ignore"):
            whole = np.minimum(np.rint(np.ldexp(capacities[n], bits)), _UNLIMITED)
        edges[n] = np.ldexp(_whole_flow(whole, ends[n]), -bits)
        # Rounding moves each capacity by half a unit at most.
        proved[n] = abs(edges[n, 0].sum() - exact.value[n]) <= np.ldexp(float(whole.size), -bits)
    nodes = node_flows(edges)
    value = np.where(proved, nodes[:, 0].sum(-1), np.nan)
    return replace(exact, value=value, edges=edges, nodes=nodes)


def _whole_flow(capacities: Floats, targets: Bools) -> Floats:
    """The source is node 0, node `i` of level `l` is `1 + T * l + i`, and the sink comes last."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    n_layers, n_tokens, _ = capacities.shape
    nodes = 1 + np.arange((n_layers + 1) * n_tokens).reshape(-1, n_tokens)
    sink, drained = nodes.size + 1, nodes[-1, targets]
    layer, i, j = np.indices(capacities.shape).reshape(3, -1)
    tails, heads = nodes[layer, i], nodes[layer + 1, j]
    rows = np.concatenate([tails, np.full(n_tokens, 0), drained])
    columns = np.concatenate([heads, nodes[0], np.full(len(drained), sink)])
    amounts = np.concatenate([capacities.ravel(), np.full(n_tokens + len(drained), _UNLIMITED)])
    amounts, rows, columns = np.array([amounts, rows, columns], np.int32)[:, amounts > 0]
    matrix = csr_array((amounts, (rows, columns)), (sink + 1, sink + 1))
    flow = maximum_flow(matrix, 0, sink, method="dinic").flow
    return np.asarray(flow[tails, heads], np.float64).reshape(capacities.shape)
