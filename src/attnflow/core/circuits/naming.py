"""From a user's names for parts, edges and paths to the edges of a graph."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from attnflow.core.arrays import Ints
from attnflow.core.circuits.graph import INPUT, LOGITS, PORTS, Edge, Graph
from attnflow.errors import SettingsError

_NO_PORT = ("", "nan", "<NA>")  # As a CSV file and pandas have it.
_NAME = re.compile(
    rf"(?:(?P<end>{INPUT}|{LOGITS})|mlp *(?P<mlp>\d+)|(?:head *)?(?P<layer>\d+)\.(?P<head>\d+))"
    r"(?: *(?P<port>[qkv]))?"
)


def own_circuit(graph: Graph, edges: Any, parts: Iterable[str] | None) -> Ints:
    """The `edges`, and all edges among the `parts`, the input and the logits."""
    if edges is None and parts is None:
        raise SettingsError("Give the circuit's `edges`, or its `parts`.")
    if hasattr(edges, "itertuples"):  # A table of pandas, such as the view circuit_edges.
        edges = edges.to_dict("records")
    if any(isinstance(x, str) or not isinstance(x, Iterable | None) for x in (edges, parts)):
        raise SettingsError(
            "`edges` and `parts` are lists, such as found.edges(64) or parts=['9.9', 'mlp 0']."
        )
    found = [np.empty(0, int), *(_listed_edge(graph, each) for each in edges or ())]
    if parts is not None:
        inside = [_whole_part(graph, name) for name in (INPUT, *parts, LOGITS)]
        found.append(graph.edges[np.isin(graph.ends(graph.edges), inside).all(0)])
    return np.unique(np.concatenate(found))


def along_path(graph: Graph, path: Sequence[str]) -> Ints:
    """The edges that carry a change from the input along only this path, and on to the logits.

    All that leads to its first part is kept, so that this part changes wholly. From its last part
    the change spreads freely.
    """
    if len(path) == 3 and path[2] in PORTS:  # It is written as an edge.
        path = path[0], f"{path[1]} {path[2]}"
    if len(path) < 2:
        raise SettingsError("A path has a sender and a receiver, or more: '7.9', '9.9 q'.")
    steps = [_between(graph, _part(graph, x)[0], y) for x, y in pairwise(path)]
    first, (last, _) = _whole_part(graph, path[0]), _part(graph, path[-1])
    senders, receivers = graph.ends(graph.edges)
    before = (receivers == first) | (graph.stages[receivers] < graph.stages[first])
    after = graph.stages[senders] >= graph.stages[last]
    return np.unique(np.concatenate([graph.edges[before | after], *steps]))


def _listed_edge(graph: Graph, edge: Any) -> Ints:
    if isinstance(edge, Mapping) and edge.keys() >= {*Edge._fields}:
        edge = [edge[name] for name in Edge._fields]
    if not isinstance(edge, list | tuple) or len(edge) not in (2, 3):
        raise SettingsError(
            f"An edge is (sender, receiver, port), such as ('7.9', '9.9', 'q'); not {edge!r}."
        )
    sender, receiver, port = edge[0], edge[1], edge[2] if len(edge) == 3 else None
    if isinstance(receiver, str) and port is not None and str(port).strip() not in _NO_PORT:
        receiver = f"{receiver} {port}"
    return _between(graph, _whole_part(graph, sender), receiver)


def _between(graph: Graph, start: int, receiver: str) -> Ints:
    """A head with no port receives at all three."""
    end, port = _part(graph, receiver)
    if graph.stages[start] >= graph.stages[end]:
        raise SettingsError(
            f"No edge leads from {graph.parts[start]} to {graph.parts[end]}; a sender runs before "
            "its receiver."
        )
    ports = [port] if port else [*PORTS, None]
    rows = [graph.receiver_numbers.get((end, each)) for each in ports]
    return np.array([row * graph.shape[1] + start for row in rows if row is not None])


def _whole_part(graph: Graph, name: Any) -> int:
    number, port = _part(graph, name)
    if port:
        raise SettingsError(
            f"Only a receiver has a port; write {graph.parts[number]!r} for {name!r}."
        )
    return number


def _part(graph: Graph, name: Any) -> tuple[int, str | None]:
    """A name as a string only, since the numbers 9.1 and 9.10 are the same."""
    if isinstance(name, str) and (found := _NAME.fullmatch(name.strip().lower())):
        part = found["end"] or f"mlp {found['mlp']}"
        if found["head"]:
            part = f"{int(found['layer'])}.{int(found['head'])}"
        if part in graph.parts and (found["head"] or not found["port"]):
            return graph.parts.index(part), found["port"]
    last = graph.n_layers - 1
    raise SettingsError(
        f"A part is 'input', 'logits', a head from '0.0' to '{last}.{graph.n_heads - 1}' with any "
        f"port q, k or v, or from 'mlp 0' to 'mlp {last}'; not {name!r}."
    )
