"""The part of a `flows` job that concerns answers: generating them, and the rows of their steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import by_words, strongest
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer
from attnflow.db.runs import RunSpec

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
    steps: Mapping[str, Sequence[Floats]],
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
