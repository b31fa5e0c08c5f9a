"""The part of a `flows` job that concerns answers: generating them, and sending their steps.

With gradients, each step of an answer has its own weights. They travel to the CPU job in the
batch's tensor, right after the weights of their answer as a whole (see `NetworkSpec.by_step`).
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.network.layout import NUMBER
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.results import ResultsBuilder
from attnflow.core.text.records import Answer
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError, SolverError
from attnflow.flow.results import Networks, add_steps
from attnflow.flow.steps import Steps

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Explanation, Model


class Generated(NamedTuple):
    batch_id: int
    by_sentence: dict[int, Answer]


def generate(model: "Model", run: RunSpec, batch: Batch) -> ModelOutput:
    """Answer the batch's unanswered prompts. The batch then goes through the model again."""
    answers = model.generate([*batch.unanswered.values()], run.settings)
    by_sentence = dict(zip(batch.unanswered, answers, strict=True))
    return ModelOutput(Generated(batch.id, by_sentence), again=True)


def weigh_with_steps(
    model: "Model", spec: NetworkSpec, batch: Batch, rows: ResultsBuilder
) -> tuple[Floats, list["Explanation | None"]]:
    """Like `Model.edge_weights`, but each answer's weights are followed by those of its steps.

    The steps of an answer that is too long for that are scored here, and go to `rows`.
    """
    numbers = np.empty(spec.tensor_bytes(batch.encodings) // NUMBER.itemsize, NUMBER)
    tensors, explanations = numbers.reshape(len(spec.tensor_heads), -1), []
    for n, (whole, *places) in enumerate(spec.by_step(tensors, batch.encodings)):
        steps, unfilled = Steps(spec, batch.encodings[n]), iter(places)
        on_step = partial(_copy_step, unfilled) if places else steps.add
        asked = [batch.encodings[n]], [batch.objectives[n]]
        whole[:], found = model.edge_weights(spec, *asked, on_step)
        assert next(unfilled, None) is None, "The model left out a step."
        explanations += found
        if scores := steps.scores():
            add_steps(rows, spec, Networks.of(batch[n : n + 1], spec.heads), scores)
    return tensors, explanations


def solve_steps(
    spec: NetworkSpec, batch: Batch, head: int, tensor: Floats, rows: ResultsBuilder
) -> Floats:
    """Score the steps in one head's `tensor`, and add their results or failures to `rows`.

    Returns the rest of the tensor: the weights of the whole answers.
    """
    by_answer = spec.by_step(tensor.reshape(spec.heads_per_network, -1), batch.encodings)
    for n, (_, *sent) in enumerate(by_answer):
        steps = Steps(spec, batch.encodings[n], head)
        try:
            for weights in sent:
                steps.add(weights)
            if scores := steps.scores():
                add_steps(rows, spec, Networks.of(batch[n : n + 1], [head]), scores)
        except (SentenceError, SolverError) as error:
            rows.failures[batch.sentences[n]] = str(error)
    return np.concatenate([whole for whole, *_ in by_answer], axis=-1)


def _copy_step(places: Iterator[Floats], weights: Floats) -> None:
    next(places)[:] = weights
