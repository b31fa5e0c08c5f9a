"""One sentence's solved networks again, from `Results` that hold all the edges of its heads."""

from dataclasses import replace

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.results import Flat, Results
from attnflow.core.text.records import Encoding
from attnflow.flow.heads import HeadFlows
from attnflow.flow.joint import LayerHeads
from attnflow.flow.network import orient
from attnflow.flow.scores.stack import Scores
from attnflow.flow.solve import max_flow, node_flows
from attnflow.flow.stage import Solved
from attnflow.flow.warmup import warm_up


def solved_from(results: Results, spec: NetworkSpec, encoding: Encoding) -> Solved:
    """The minimum cut is not stored, so it is found again. The flow is the stored one."""
    settings, keys_first = spec.settings, spec.settings.keys_first
    attention, flows = _edges(results, spec, len(encoding))
    warm_up()
    edges = orient(flows, keys_first)
    flow = max_flow(orient(attention, keys_first), encoding["target"])
    flow = replace(flow, edges=edges, nodes=node_flows(edges))
    residuals = np.broadcast_to(settings.residual * encoding["kept"], attention.shape[:3])
    heads = HeadFlows(attention, flow, encoding[None], keys_first, residuals)
    if settings.joint:
        fields = Flat.of(results.tables["layer_heads"]).columns.values()
        shared = LayerHeads(*(each.reshape(1, spec.n_layers, spec.n_heads) for each in fields))
        heads = replace(heads, layer_heads=shared)
    scores = {name: _scores(results, spec, name, len(encoding)) for name in settings.scores}
    return Solved(heads, scores, [{} for _ in spec.heads], {})


def _edges(results: Results, spec: NetworkSpec, n_tokens: int) -> Floats:
    """The attention and the flow: (2, head, layer, query, key)."""
    table = results.tables["token_edges"]
    flat, edges = Flat.of(table), np.zeros((2, len(spec.heads), spec.n_layers, n_tokens, n_tokens))
    heads, layers = np.searchsorted(spec.heads, table["head"]), table["layer"].to_numpy()
    queries, keys = (flat.columns[name].astype(int) for name in ("query", "key"))
    places = heads[flat.rows], layers[flat.rows], queries, keys
    edges[:, *places] = flat.columns["attention"], flat.columns["flow"]
    return edges


def _scores(results: Results, spec: NetworkSpec, method: str, n_tokens: int) -> Scores:
    table = results.tables["token_scores"].sort_by("head")
    table = table.filter(table["method"].to_numpy() == method)
    return Scores.from_series(Flat.of(table).stacked(0, len(table)), n_tokens)
