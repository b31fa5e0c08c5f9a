"""Scoring an answer's steps on several cores, when there is no CPU job to send them to."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from attnflow.core.arrays import Floats
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Encoding
from attnflow.core.text.spans import text_nodes
from attnflow.flow.routes import Route, routes_from
from attnflow.flow.stage import Solved, score_step, solve_sentence, warm_up_for
from attnflow.helpers.machine import usable_cores

# The most weights that are solved at once. Solving needs tens of times their memory.
_GROUP_BYTES = 16 << 20
_ROUTES = 10


class Step(NamedTuple):
    scores: dict[str, Floats]  # By method: (head, node).
    routes: list[list[Route]]  # By head, and only between spans.

    @classmethod
    def solve(cls, spec: NetworkSpec, tensors: Floats, read: Encoding) -> Self:
        if spec.settings.pooled:
            return cls.between_spans(solve_sentence(spec, tensors, read))
        return cls(score_step(spec, tensors, read), [])

    @classmethod
    def between_spans(cls, solved: Solved) -> Self:
        starts = text_nodes(solved.flows.encodings[0])
        routes = [routes_from(edges, starts, _ROUTES) for edges in solved.flows.flow.edges]
        return cls({name: each.values for name, each in solved.scores.items()}, routes)


class StepScores:
    """Takes steps from the model, and solves them in groups, with one step on each core.

    The model waits meanwhile: on a CPU, its own threads would otherwise lose their cores.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[NetworkSpec, Floats, Encoding]] = []
        self._solved: list[Step] = []

    def add(self, spec: NetworkSpec, tensors: Floats, read: Encoding) -> dict[str, Floats]:
        """A stand-in for `score_step`. It returns no scores, because `result` has them all."""
        self._waiting.append((spec, tensors, read))
        if len(self._waiting) >= min(usable_cores(), _GROUP_BYTES // tensors.nbytes):
            self._solve_waiting()
        return {}

    def result(self) -> list[Step]:
        self._solve_waiting()
        return self._solved

    def _solve_waiting(self) -> None:
        steps, self._waiting = self._waiting, []
        if len(steps) < 2:  # In this thread, Ctrl-C can stop even a large network.
            self._solved += [Step.solve(*step) for step in steps]
            return
        warm_up_for(steps[0][0].settings)
        with ThreadPoolExecutor(len(steps)) as pool:
            self._solved += pool.map(lambda step: Step.solve(*step), steps)
