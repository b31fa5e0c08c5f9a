"""python -m benchmarks.verdict FILE MODEL [OPTION=VALUE...]

Where the maximum flow adds something to the same weights without it. The options are `evaluate`'s.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import attnflow
from attnflow.helpers.intervals import Estimate
from benchmarks.common import report

# Each ranking by a flow, and the ranking by the same weights with none.
_PAIRS = {
    "pair-flow": "rollout",
    "gradient-flow": "gradient-rollout",
    "net-flow": "net-attention",
    "relevance-flow": "relevance",
}
_OTHERS = ("random", "integrated-gradients", "occlusion", "alti")
_SENTENCES, _EDGES = 100, 10


def rankings(corpus: str, model: str, options: dict[str, str]) -> None:
    methods = [*_PAIRS, *_PAIRS.values(), *_OTHERS]
    found = attnflow.evaluate(corpus, model, methods=methods, progress=True, **options)

    def row(method: str, against: str | None = None) -> list[str]:
        (means,) = (each for each in found.to_list(against) if each["method"] == method)
        name = f"{method} less {against}" if against else method
        cells = (str(Estimate.in_row(means, measure)) for measure in found.names)
        return [name, *cells, "" if against else f"{found.passes[method].round(1)}"]

    rows = [row(method) for method in found.measures]
    rows += [row(*pair) for pair in _PAIRS.items()]
    rows += [row("relevance", other) for other in _OTHERS[1:]]
    title = f"Tokens: {len(found.sentences)} sentences, and {len(found.failures)} left out"
    report(title, ["ranking", *found.names, "passes, and back"], rows)


def edges(corpus: str, model: str, options: dict[str, str]) -> None:
    """Plain attention explains nothing, so its edges are tried on the label of relevance's."""
    reading = {name: value for name, value in options.items() if name != "evidence_field"}
    falls: dict[str, list[list[float]]] = {"attention": [], "relevance": []}
    with tempfile.TemporaryDirectory() as folder:
        run = attnflow.run(
            corpus,
            Path(folder, "a.db"),
            model=model,
            preset="explain",
            sample=_SENTENCES,
            **reading,
        )
        for index in range(run.status().total):
            explained = run.analyze(index)
            plain = attnflow.analyze(explained.text, model, preset="abnar", scores="none")
            for name, found in zip(falls, (plain, explained), strict=True):
                residuals = found.flows.residuals[0, ..., None] * np.eye(len(found.tokens))
                amounts = found.attention[0] - residuals, found.flows.attended_flows()[0]
                falls[name].append([explained.knockout(_top(each)).effect for each in amounts])
    rows = []
    for name, pairs in falls.items():
        by_weight, by_flow = np.transpose(pairs)
        rows.append(
            [name, *(str(Estimate.of(x)) for x in (by_weight, by_flow, by_flow - by_weight))]
        )
    title = f"Edges: the fall in the score without the top {_EDGES}, in {len(pairs)} sentences"
    report(title, ["weights", "by weight", "by flow", "difference"], rows)


def _top(amounts: np.ndarray) -> np.ndarray:
    order = np.argsort(-amounts, axis=None, kind="stable")[:_EDGES]
    return np.transpose(np.unravel_index(order, amounts.shape))


if __name__ == "__main__":
    file, name, *given = sys.argv[1:]
    for part in (edges, rankings):
        part(file, name, dict(option.split("=", 1) for option in given))
