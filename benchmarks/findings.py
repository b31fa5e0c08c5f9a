"""The figures in docs/measurements.md on what plain flows do and do not show."""

from itertools import product

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from attnflow.core.options.scores import SCORES
from attnflow.core.options.values import DIRECTIONS
from attnflow.flow.dinic import try_dinic
from attnflow.flow.measures import shares
from attnflow.flow.scores.shapley import sampled_shapley
from benchmarks.common import report

_SAMPLE = 100
_DECODER = "distilbert/distilgpt2"
_DECODER_TOKENS = 16

PAIR_SCORES = [name for name, score in SCORES.items() if score.needs_keys_first]


def main(lines: list[str]) -> None:
    sample = lines[:: -(-len(lines) // _SAMPLE)]
    heads = [attnflow.analyze(line, max_tokens=64).attention for line in sample]
    print(f"{len(heads)} sentences")
    _misplaced([stack for stack in heads if 6 <= stack.shape[-1] <= 10])
    _coverage([stack.mT for stack in heads if 11 <= stack.shape[-1] <= 12])
    _renumbered()
    _moved_by_renumbering(heads)
    _lengths(sample, heads)
    _positions([line for line in lines if len(line.split()) >= _DECODER_TOKENS][: _SAMPLE // 2])


def _dinic(networks: Floats) -> attnflow.Flow:
    return try_dinic(networks, np.ones(networks.shape[-1], np.bool_))


_SOLVERS = {"Dinic": _dinic, "closest": attnflow.max_flow}


def _moved(one: Floats, other: Floats) -> Floats:
    """The part of the flow that one network's inputs hold in other places than the other's."""
    return abs(shares(one) - shares(other)).sum(-1) / 2


def _misplaced(heads: list[Floats]) -> None:
    rows = []
    for direction in DIRECTIONS:
        moved = []
        for stack in heads:
            networks = stack.mT if direction == "key-to-query" else stack
            truth = attnflow.shapley(networks).values
            flows = [solve(networks).nodes[:, 0] for solve in (attnflow.max_flow, _dinic)]
            moved.append([_moved(truth, guess) for guess in (*flows, np.ones(truth.shape))])
        rows.append([direction, *np.mean(moved, axis=(0, 2)).round(3).tolist()])
    title = f"Flow misplaced against exact Shapley values, {sum(map(len, heads))} heads"
    report(title, ["direction", "closest", "Dinic", "even split"], rows)


def _coverage(stacks: list[Floats]) -> None:
    rows = []
    for target, samples in product(("all", "first"), (20, 200)):
        covered = []
        for seed, stack in enumerate(stacks):
            ends = np.ones(stack[:, 0, 0].shape, np.bool_)
            ends[:, 1:] = target == "all"
            truth = attnflow.shapley(stack, ends).values
            values, errors = sampled_shapley(stack, ends, samples, seed)
            covered += (abs(values - truth) <= 1.96 * errors + 1e-9).ravel().tolist()
        rows.append([target, samples, len(covered), round(float(np.mean(covered)), 3)])
    title = "Sampled Shapley values within 1.96 errors of the exact ones"
    report(title, ["target", "samples", "values", "covered"], rows)


def _renumbered() -> None:
    analysis = attnflow.analyze("Isabel is pretty cool!", heads=0, preset="paper")
    rows = []
    for (name, solve), step in product(_SOLVERS.items(), (1, -1)):
        inputs = solve(analysis.attention[..., ::step, ::step]).nodes[0, 0, ::step]
        rows.append([name, "forwards" if step > 0 else "backwards", *inputs.round(2).tolist()])
    report("The paper's sentence, head 0, level 0", ["solver", "numbered", *analysis.tokens], rows)


def _moved_by_renumbering(heads: list[Floats]) -> None:
    rows = []
    for name, solve in _SOLVERS.items():
        moved = [
            _moved(solve(stack).nodes[:, 0], solve(stack[..., ::-1, ::-1]).nodes[:, 0, ::-1])
            for stack in heads
        ]
        rows.append([name, round(float(np.mean(moved)), 2)])
    report("Query-to-key: input flow moved by renumbering", ["solver", "moved"], rows)


def _lengths(lines: list[str], heads: list[Floats]) -> None:
    lengths = np.array([stack.shape[-1] for stack in heads])
    values = np.array([attnflow.max_flow_value(stack).mean() for stack in heads])
    dropped = [
        attnflow.analyze(line, max_tokens=64, preset="paper", drop="special") for line in lines
    ]
    per_kept = [analysis.max_flow.mean() / (~analysis.is_special).sum() for analysis in dropped]
    figures = [np.corrcoef(lengths, values)[0, 1], np.mean(values / lengths), np.mean(per_kept)]
    columns = ["correlation with length", "per token", "per token, without special ones"]
    report("Maximum flow, query-to-key", columns, [np.round(figures, 2).tolist()])


def _positions(lines: list[str]) -> None:
    analyses = [
        attnflow.analyze(
            line,
            _DECODER,
            preset="abnar",
            scores=PAIR_SCORES,
            max_tokens=_DECODER_TOKENS,
            start_token=False,
            drop=drop,
        )
        for drop in ("none", "first")
        for line in lines
    ]
    rows, positions = [], [0, 1, 2, 4, 8, 12, 14, 15]
    for drop, method in product(("none", "first"), PAIR_SCORES):
        scores = [a.scores[method].values[0, :, -1] for a in analyses if a.settings.drop == drop]
        rows.append([method, drop, *(100 * np.mean(scores, 0)[positions]).round(1).tolist()])
    title = f"{_DECODER}, {len(lines)} sentences: the mean score at each position, in %"
    report(title, ["score", "drop", *map(str, positions)], rows)
