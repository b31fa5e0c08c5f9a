"""Scoring an answer's steps on several cores, when there is no CPU job to send them to."""

from concurrent.futures import ThreadPoolExecutor

from attnflow.core.arrays import Floats
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.answers import stack_steps
from attnflow.core.text.records import Encoding
from attnflow.flow.stage import score_step, warm_up_for
from attnflow.helpers.machine import usable_cores

# The most weights that are solved at once. Solving needs tens of times their memory.
_GROUP_BYTES = 16 << 20


class StepScores:
    """Takes steps from the model, and solves them in groups, with one step on each core.

    The model waits meanwhile: on a CPU, its own threads would otherwise lose their cores.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[NetworkSpec, Floats, Encoding]] = []
        self._scores: list[dict[str, Floats]] = []

    def add(self, spec: NetworkSpec, tensors: Floats, read: Encoding) -> dict[str, Floats]:
        """A stand-in for `score_step`. It returns no scores, because `by_method` has them all."""
        self._waiting.append((spec, tensors, read))
        if len(self._waiting) >= min(usable_cores(), _GROUP_BYTES // tensors.nbytes):
            self._solve_waiting()
        return {}

    def by_method(self, n_tokens: int) -> dict[str, Floats]:
        """(head, step, token), with NaN for the tokens that a step has not read."""
        self._solve_waiting()
        return stack_steps(self._scores, n_tokens) if self._scores else {}

    def _solve_waiting(self) -> None:
        steps, self._waiting = self._waiting, []
        if len(steps) < 2:  # In this thread, Ctrl-C can stop even a large network.
            self._scores += [score_step(*step) for step in steps]
            return
        warm_up_for(steps[0][0].settings)
        with ThreadPoolExecutor(len(steps)) as pool:
            self._scores += pool.map(lambda step: score_step(*step), steps)
