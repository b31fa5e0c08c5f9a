"""An answer joined to its prompt, and the scores of its steps.

A step is the prediction of one token of the answer. It is made at the position before that token,
and those positions are the network's targets.
"""

from collections.abc import Sequence

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.text.objective import Choice, Objective
from attnflow.core.text.records import TOKEN, Answer, Encoding, Tokenized
from attnflow.core.text.spans import mark_answer
from attnflow.core.text.words import assign_words, split_words, word_grouping

ASSISTANT, TEMPLATE = "assistant", "template"
# The parts of the text that a step reads. "template" is all special tokens, even outside a chat.
SOURCES = ("prompt", TEMPLATE, "answer")


def answer_of(
    text: str, ids: Sequence[int], tokens: list[str], spans: list[tuple[int, int] | None]
) -> Answer:
    words = split_words(text)
    return Answer(text, ids, tokens, spans, words, assign_words(spans, words))


def append_answer(
    prompt: Encoding, objective: Objective, answer: Answer
) -> tuple[Encoding, Objective]:
    added = np.zeros(len(answer.ids), TOKEN)
    added["id"], added["decoded"] = answer.ids, prompt["decoded"][-1]
    added["answer"] = added["kept"] = True
    encoding = np.concatenate([prompt, added])
    encoding["target"] = np.roll(encoding["answer"], -1)
    mark_answer(encoding, answer)
    label, words = Choice(answer.text, tuple(answer.ids)), (*objective.words, *answer.word_indices)
    return encoding, Objective(label, words=words)


def answered(prompt: Tokenized, answer: Answer) -> Tokenized:
    """Append an answer to a prompt. Its tokens get no span or word in the prompt's text."""
    encoding, objective = append_answer(prompt.encoding, prompt.objective, answer)
    nowhere = [None] * len(answer.ids)
    return prompt._replace(
        encoding=encoding,
        tokens=prompt.tokens + answer.tokens,
        spans=[*prompt.spans, *nowhere],
        word_indices=[*prompt.word_indices, *nowhere],
        objective=objective,
        roles=prompt.roles and [*prompt.roles, *[ASSISTANT] * len(nowhere)],
        answer=answer,
    )


def up_to_step(encoding: Encoding, step: int) -> Encoding:
    """The tokens that the model has read when it predicts the answer's token `step`."""
    read = encoding[: np.flatnonzero(encoding["answer"])[step]].copy()
    read["target"][:-1] = False
    return read


def steps_by_word(
    steps: Floats,
    owners: Sequence[int | None],
    n_answer_words: int | None = None,
    n_words: int | None = None,
) -> Floats:
    """From (..., step, token) to (..., answer word, prompt word). `owners` has each token's word.

    >>> steps_by_word(np.array([[1.0, 2, np.nan, np.nan], [3, 4, 9, np.nan]]), [0, 1, 0, 0])
    array([[4., 6.]])
    """
    n_prompt = steps.shape[-1] - steps.shape[-2]
    sources = word_grouping(owners[:n_prompt], n_words).sum(steps[..., :n_prompt])
    return word_grouping(owners[n_prompt:], n_answer_words).sum(sources, axis=-2)


def by_source(sizes: Floats, encoding: Encoding) -> Floats:
    """Sum `sizes` (..., token) into shares (..., source) of `SOURCES`; NaN if all are 0."""
    answer, template = encoding["answer"], encoding["special"] & ~encoding["answer"]
    sums = np.nan_to_num(sizes) @ np.stack([~(answer | template), template, answer], -1)
    with np.errstate(invalid="ignore"):
        return np.asarray(sums / sums.sum(-1, keepdims=True))


def strongest(scores: Floats, most: int | None = None) -> Floats:
    """(row, column, score) of each non-NaN entry, or of each row's `most` largest in magnitude.

    >>> strongest(np.array([[1, -3, 2], [4, np.nan, np.nan]]), 2).tolist()
    [[0.0, 0.0, 1.0], [1.0, 2.0, 0.0], [-3.0, 2.0, 4.0]]
    """
    ranks = np.argsort(-abs(scores), kind="stable").argsort()
    rows, columns = np.nonzero(~np.isnan(scores) & (ranks < (most or np.inf)))
    return np.array([rows, columns, scores[rows, columns]])
