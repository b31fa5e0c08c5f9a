"""A sentence's objective, put to the model: what it must read, and how its outputs are scored.

| The label | Its score |
|---|---|
| Alone | The log of its odds, summed over its tokens |
| An encoder-decoder's answer | Its logit less the mean logit, summed over its tokens |
| Versus another | The log of the ratio of their probabilities |
| Where outputs do not compete | The output itself, less the other's |
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.task import ANSWER, MASKED, MULTI_LABEL, REGRESSION, Task
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.predictors import NO_MASK
from attnflow.core.text.objective import Choice, Objective, Prediction
from attnflow.core.text.records import UNSTORABLE, Encoding
from attnflow.errors import SentenceError

_LONGEST_ANSWER = 30  # in tokens, when the model chooses


class Row(NamedTuple):
    """One input to the model: a sentence, with any tokens that a long word adds to it."""

    encoding: Encoding
    predicting: Bools
    added: Bools


class Question:
    def __init__(
        self,
        task: Task,
        encoding: Encoding,
        predicting: Bools,
        objective: Objective,
        token_texts: TokenTexts,
    ) -> None:
        self._task, self.token_texts = task, token_texts
        self._answers = bool(encoding["answer"].any())
        self._alone = _above_the_mean if encoding["decoded"].any() else _log_odds
        self.sentence = Row(encoding, predicting, np.zeros(len(encoding), np.bool_))
        self.objective = objective
        sides = [objective.label, objective.versus] if objective.versus else [objective.label]
        additions = [self._addition(side) for side in sides]
        # Further masks change what the model puts in the first, so its own choice needs a row.
        distinct = list(dict.fromkeys(additions + [()] * (task.kind == MASKED)))
        self.rows = [self._row(addition) for addition in distinct]
        self._sides = [distinct.index(addition) for addition in additions]
        self._plain = distinct.index(()) if () in distinct else 0

    def require_prediction(self) -> None:
        if not self.sentence.predicting.any():
            raise SentenceError(NO_MASK)

    def score(self, outputs: Sequence[Tensor]) -> Tensor:
        """`outputs` has each row's (prediction, class). A label that was left open is settled."""
        label, versus = self._settle(outputs), self.objective.versus
        first = self._allowed(outputs[self._sides[0]])
        if not self._task.exclusive:
            return _at(first, label) - (_at(first, versus) if versus else 0)
        if versus:
            second = self._allowed(outputs[self._sides[1]])
            return _at(first.log_softmax(-1), label) - _at(second.log_softmax(-1), versus)
        return self._alone(first, label)

    def step_score(self, outputs: Sequence[Tensor], step: int) -> Tensor:
        """The part of an answer's score that is one token's."""
        label, chosen = self._settle(outputs), slice(step, step + 1)
        return self._alone(outputs[0][chosen], label._replace(ids=label.ids[chosen]))

    def chances(self, outputs: Sequence[Tensor]) -> Floats | None:
        """The probability of each token of an answer."""
        if not self._answers:
            return None
        steps = zip(outputs[0].detach(), self._settle(outputs).ids, strict=True)
        return np.array([logits.cpu().double().softmax(-1)[id_].item() for logits, id_ in steps])

    def confidence(self, outputs: Sequence[Tensor]) -> Tensor:
        """The label's probability, among the two if there is a `versus`. A regression's output.

        An answer's is the geometric mean over its tokens, since their product is next to nothing.
        """
        if self._task.kind == REGRESSION:
            return self.score(outputs)
        if self._task.kind == MULTI_LABEL or self.objective.versus:
            return self.score(outputs).sigmoid()
        first = self._allowed(outputs[self._sides[0]])
        whole = _at(first.log_softmax(-1), self._settle(outputs))
        return (whole / len(first) if self._answers else whole).exp()

    def describe(self, outputs: Sequence[Tensor]) -> Prediction:
        """Several predictions in a sentence are joined, and their probabilities multiplied."""
        label, versus = self._settle(outputs), self.objective.versus
        logits = self._allowed(outputs[self._plain])
        if self._task.writes:
            logits = logits[: self.sentence.predicting.sum()]
        best, probability = self._likeliest(logits), None
        if self._task.kind == REGRESSION:
            best = best._replace(name=f"{_at(logits, label):.6g}")
        elif self._task.kind == MULTI_LABEL:
            probability = float(_at(logits, best).sigmoid())
        else:
            probability = math.exp(_at(logits.log_softmax(-1), best))
        score = float(self.score(outputs))
        return Prediction(best.name, probability, label.name, versus and versus.name, score)

    def _settle(self, outputs: Sequence[Tensor]) -> Choice:
        if label := self.objective.label:
            return label
        logits = self._allowed(outputs[self._sides[0]]).detach()
        if self._task.kind == REGRESSION:  # No output is likelier than another; take the first.
            logits = -torch.arange(logits.shape[-1], dtype=logits.dtype)[None]
        label = self._likeliest(logits, self.objective.versus)
        self.objective = self.objective._replace(label=label)
        return label

    def _likeliest(self, logits: Tensor, but: Choice | None = None) -> Choice:
        if self._task.kind == ANSWER:
            return self._likeliest_answer(logits, but)
        if but and len(but.ids) == len(logits):
            logits = logits.scatter(-1, _index(logits, but), -torch.inf)
        ids = tuple(logits.argmax(-1).tolist())
        if self._answers:
            return Choice(self.token_texts.join(ids), ids)
        names = (
            self._task.labels[n] if self._task.labels else self.token_texts.name(n) for n in ids
        )
        return Choice(UNSTORABLE.sub("\ufffd", " ".join(names)), ids)

    def _likeliest_answer(self, logits: Tensor, but: Choice | None) -> Choice:
        context = self.objective.context
        inside = np.array([piece is not None for piece in context])
        starts, ends = logits.cpu().numpy()
        spans = np.tril(np.triu(inside[:, None] & inside), _LONGEST_ANSWER - 1)
        if but:
            spans[but.ids] = False
        sums = np.where(spans, starts[:, None] + ends, -np.inf)
        first, last = map(int, np.unravel_index(sums.argmax(), sums.shape))
        return Choice("".join(filter(None, context[first : last + 1])).strip(), (first, last))

    def _allowed(self, logits: Tensor) -> Tensor:
        """An answer starts and ends in the context; the first token stands for no answer."""
        if self._task.kind != ANSWER:
            return logits
        barred = [n > 0 and piece is None for n, piece in enumerate(self.objective.context)]
        return logits.masked_fill(torch.tensor(barred, device=logits.device), -torch.inf)

    def _addition(self, word: Choice | None) -> tuple[int, ...]:
        """A next word is read as it is written. A masked one gets a mask for each token."""
        encoding, predicting, _ = self.sentence
        if not (word and self._task.writes) or len(word.ids) == predicting.sum():
            return ()
        if self._task.kind == MASKED:
            return (int(encoding["id"][predicting.argmax()]),) * (len(word.ids) - 1)
        return word.ids[:-1]

    def _row(self, addition: tuple[int, ...]) -> Row:
        if not addition:
            return self.sentence
        encoding, predicting, _ = self.sentence
        place, repeats = int(predicting.argmax()), np.ones(len(encoding), int)
        repeats[place] += len(addition)
        longer = np.repeat(encoding, repeats)
        added = np.zeros(len(longer), np.bool_)
        added[place + 1 : place + repeats[place]] = True
        longer["id"][added] = addition
        return Row(longer, np.repeat(predicting, repeats), added)


def _index(logits: Tensor, choice: Choice) -> Tensor:
    return torch.tensor(choice.ids, device=logits.device)[:, None]


def _log_odds(logits: Tensor, choice: Choice) -> Tensor:
    others = logits.scatter(-1, _index(logits, choice), -torch.inf)
    return _at(logits, choice) - others.logsumexp(-1).sum()


def _above_the_mean(logits: Tensor, choice: Choice) -> Tensor:
    """A source word speaks for all its translations, so it would cancel out of one's odds."""
    return _at(logits, choice) - logits.mean(-1).sum()


def _at(logits: Tensor, choice: Choice) -> Tensor:
    return logits.gather(-1, _index(logits, choice)).sum()
