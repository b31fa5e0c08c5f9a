"""The part of a `flows` job that concerns answers: generating them, and scoring their steps.

With gradients, each step of an answer has its own weights. They travel to the CPU job in the
batch's tensor, right after the weights of their answer as a whole (see `NetworkSpec.by_step`).
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, HeadResults, ModelOutput
from attnflow.core.halt import check_halt
from attnflow.core.network.layout import NUMBER
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import by_words, stack_steps, strongest
from attnflow.core.text.records import Answer, Encoding
from attnflow.core.text.spans import steps_by_span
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
            steps_of_one = {method: {n: each[0]} for method, each in scores.items()}
            results.answer_scores += rows_from_solver(run, batch, steps_of_one)
    return np.concatenate(wholes, axis=-1)


def _score_steps(
    spec: NetworkSpec, steps: Sequence[Floats], encoding: Encoding, head: int
) -> dict[str, Floats]:
    found = []
    for weights, read in zip(steps, spec.steps(encoding), strict=True):
        check_halt()
        found.append(score_step(spec, weights, read, head))
    return stack_steps(found, len(spec.nodes(encoding)))


def rows_from_model(
    run: RunSpec, batch: Batch, n: int, found: "Explanation"
) -> Iterator[dict[str, Any]]:
    """The rows of `answer_scores` for the steps of answer `n` that were scored beside the model."""
    for method, by_head in found.steps.items():
        for head, steps in zip(run.heads, by_head, strict=True):
            yield {"head": head, "method": method} | _row(run.settings, batch, n, steps)


def rows_from_solver(
    run: RunSpec, batch: Batch, steps: Mapping[str, Mapping[int, Floats]]
) -> Iterator[dict[str, Any]]:
    """The rows of `answer_scores` for one head. `steps` has (step, node) by place in the batch."""
    for method, by_answer in steps.items():
        for n, each in by_answer.items():
            yield {"method": method} | _row(run.settings, batch, n, each)


def _row(settings: Settings, batch: Batch, n: int, steps: Floats) -> dict[str, Any]:
    """An answer's largest scores by token and by word, and all by span. An empty series is NULL."""
    series: dict[str, Floats] = dict.fromkeys(("tokens", "words", "spans"), np.empty(0))
    if not settings.pooled:
        owners = batch.objectives[n].words
        written, read = owners[-len(steps) :], owners[: -len(steps)]
        n_written, n_read = (1 + max(filter(None, each), default=0) for each in (written, read))
        series["tokens"] = strongest(steps, settings.top_scores)
        words = by_words(steps, owners, (n_written, n_read))
        series["words"] = strongest(words, settings.top_scores)
    if settings.spans:
        by_span = steps if settings.pooled else steps_by_span(steps, batch.encodings[n])
        series["spans"] = strongest(by_span)
    stored = {name: each.astype(np.float32) if each.size else None for name, each in series.items()}
    return {"sentence": batch.sentences[n], **stored}
