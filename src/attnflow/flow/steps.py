"""Scoring the steps of an answer, where each has its own weights from a backward pass."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.halt import check_halt
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.scores import SCORES
from attnflow.core.text.records import Encoding
from attnflow.flow.routes import Route
from attnflow.flow.stage import StepScores, solve_sentence, warm_up_for

# The most weights that are solved at once. Solving needs tens of times their memory.
_GROUP_BYTES = 16 << 20
ROUTES_KEPT = 10


class _Step(NamedTuple):
    scores: dict[str, Floats]  # By method: (network, node).
    routes: list[list[Route]]  # By network.


class Steps:
    """Takes the weights of one answer's steps, in order, from the model or from a batch's tensor.

    They are for one `head`, or for all the run's. With several `n_threads`, steps are solved in
    groups while the caller waits: on a CPU, the model's own threads would lose their cores.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        encoding: Encoding,
        head: int | None = None,
        *,
        n_threads: int = 1,
        with_routes: bool = False,
    ) -> None:
        self._spec, self._encoding, self._head = spec, encoding, head
        self._n_threads, self._with_routes = n_threads, with_routes
        self._coming = spec.kind.steps(encoding)
        self._waiting: list[tuple[Floats, Encoding]] = []
        self._solved: list[_Step] = []

    def add(self, weights: Floats) -> None:
        """Raises `SentenceError` or `SolverError` if a step cannot be solved, as `scores` may."""
        check_halt()
        self._waiting.append((weights, next(self._coming)))
        if len(self._waiting) >= min(self._n_threads, _GROUP_BYTES // weights.nbytes):
            self._solve_waiting()

    def scores(self) -> list[StepScores]:
        """For each network. The list is empty if no step was added."""
        self._solve_waiting()
        if not self._solved:
            return []
        shape = len(self._solved), len(self._spec.nodes(self._encoding))
        found: list[StepScores] = [{} for _ in self._solved[0].routes]
        for method, first in self._solved[0].scores.items():
            for n, network in enumerate(found):
                network[method] = stacked = np.full(shape, np.nan, first.dtype)
                for row, step in zip(stacked, self._solved, strict=True):
                    row[: step.scores[method].shape[1]] = step.scores[method][n]
        return found

    def routes(self) -> list[list[list[Route]]]:
        """By step and network, if they were asked for."""
        self._solve_waiting()
        return [step.routes for step in self._solved]

    def _solve_waiting(self) -> None:
        steps, self._waiting = self._waiting, []
        if len(steps) < 2:  # In this thread, Ctrl-C can stop even a large network.
            self._solved += [self._solve(*step) for step in steps]
            return
        warm_up_for(self._spec)
        with ThreadPoolExecutor(len(steps)) as pool:
            self._solved += pool.map(lambda step: self._solve(*step), steps)

    def _solve(self, weights: Floats, tokens: Encoding) -> _Step:
        spec = self._spec
        needed = self._with_routes or any(SCORES[n].needs_closest_flow for n in spec.step_scores)
        solved = solve_sentence(spec, weights, tokens, self._head, with_flows=needed)
        routes = [
            solved.flows.routes(spec, n, ROUTES_KEPT) if self._with_routes else []
            for n in range(len(solved.steps))
        ]
        return _Step({name: each.values for name, each in solved.scores.items()}, routes)
