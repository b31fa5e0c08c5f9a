"""The part of a `flows` job that concerns answers: generating them, and scoring their steps.

With gradients, each step of an answer has its own weights. They travel to the CPU job in the
batch's tensor, right after the weights of their answer as a whole (see `NetworkSpec.by_step`).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, HeadResults, ModelOutput
from attnflow.core.halt import check_halt
from attnflow.core.network.layout import NUMBER
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import by_words, stack_steps, strongest, up_to_step
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer, Encoding
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError, SolverError
from attnflow.flow.stage import score_step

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
    model: "Model", spec: NetworkSpec, batch: Batch
) -> tuple[Floats, list["Explanation | None"]]:
    """Like `Model.edge_weights`, but each answer's weights are followed by those of its steps."""
    numbers = np.empty(spec.tensor_bytes(batch.encodings) // NUMBER.itemsize, NUMBER)
    tensors, explanations = numbers.reshape(len(spec.tensor_heads), -1), []
    places = spec.by_step(tensors, batch.encodings)
    for encoding, asked, (whole, *steps) in zip(
        batch.encodings, batch.objectives, places, strict=True
    ):
        on_step = partial(_copy_step, steps) if steps else score_step
        whole[:], found = model.edge_weights(spec, [encoding], [asked], on_step)
        assert not steps, "The model left out a step."
        explanations += found
    return tensors, explanations


def _copy_step(
    places: list[Floats], spec: NetworkSpec, weights: Floats, read: Encoding
) -> dict[str, Floats]:
    places.pop(0)[:] = weights
    return {}


def solve_steps(run: RunSpec, batch: Batch, tensor: Floats, results: HeadResults) -> Floats:
    """Score the steps in one head's `tensor`, and add their rows or failures to `results`.

    Returns the rest of the tensor: the weights of the whole answers.
    """
    spec, wholes = run.network, []
    places = spec.by_step(tensor.reshape(spec.heads_per_network, -1), batch.encodings)
    for n, (whole, *steps) in enumerate(places):
        wholes.append(whole)
        try:
            scores = _score_steps(spec, steps, batch.encodings[n], results.head) if steps else {}
        except (SentenceError, SolverError) as error:
            results.failures[batch.sentences[n]] = str(error)
        else:
            one = slice(n, n + 1)
            rows = rows_from_solver(run, batch.sentences[one], batch.objectives[one], scores)
            results.answer_scores += rows
    return np.concatenate(wholes, axis=-1)


def _score_steps(
    spec: NetworkSpec, steps: Sequence[Floats], encoding: Encoding, head: int
) -> dict[str, Floats]:
    found = []
    for step, weights in enumerate(steps):
        check_halt()
        found.append(score_step(spec, weights, up_to_step(encoding, step), head))
    return stack_steps(found, len(encoding))


def rows_from_model(run: RunSpec, sentence: int, found: "Explanation") -> Iterator[dict[str, Any]]:
    """The rows of `answer_scores` for the steps that were scored beside the model."""
    for method, by_head in found.steps.items():
        for head, steps in zip(run.heads, by_head, strict=True):
            series = _series(steps, found.objective, run.settings)
            yield {"sentence": sentence, "head": head, "method": method} | series


def rows_from_solver(
    run: RunSpec,
    sentences: Sequence[int],
    objectives: Sequence[Objective],
    steps: Mapping[str, Iterable[Floats]],
) -> Iterator[dict[str, Any]]:
    """The rows of `answer_scores` for one head. `steps` has a (step, token) for each sentence."""
    for method, by_sentence in steps.items():
        for sentence, objective, each in zip(sentences, objectives, by_sentence, strict=True):
            yield {"sentence": sentence, "method": method} | _series(each, objective, run.settings)


def _series(steps: Floats, objective: Objective, settings: Settings) -> dict[str, Any]:
    """An answer's largest scores, by token and by word. An empty series is stored as NULL."""
    written, read = objective.words[-len(steps) :], objective.words[: -len(steps)]
    n_written, n_read = (1 + max(filter(None, each), default=0) for each in (written, read))
    matrices = {"tokens": steps, "words": by_words(steps, objective.words, (n_written, n_read))}
    series = {name: strongest(each, settings.top_scores) for name, each in matrices.items()}
    return {name: each.astype(np.float32) if each.size else None for name, each in series.items()}
