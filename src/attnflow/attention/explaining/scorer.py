"""The model inputs that a sentence's objective needs, and how their logits become its score.

| The label | Its score |
|---|---|
| Alone | The log of its odds, summed over its tokens |
| An encoder-decoder's answer | Its logit minus the mean logit, summed over its tokens |
| Versus another | The log of the ratio of their probabilities |
| A set | The same, from the sum of its members' probabilities |
| A regression or multi-label output | The output itself, minus that of any `versus` |
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.task import EXTRACTIVE_QA, MASKED, MULTI_LABEL, REGRESSION, Task
from attnflow.attention.devices import in_float64
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.predictors import NO_MASK
from attnflow.core.text.objective import Choice, Ids, Objective, Prediction
from attnflow.core.text.records import UNSTORABLE, Encoding
from attnflow.errors import SentenceError

_LONGEST_SPAN = 30  # in tokens, when the model chooses


class InputRow(NamedTuple):
    """One input to the model: a sentence, with any tokens that a multi-token label adds."""

    encoding: Encoding
    predicting: Bools
    added: Bools
    offset: int = 0  # Its first token's position, if it is only a part of the sentence.
    continued: Bools | None = None  # The positions that share the node of the one before.


class PredictionScorer:
    def __init__(
        self,
        task: Task,
        encoding: Encoding,
        predicting: Bools,
        objective: Objective,
        token_texts: TokenTexts,
    ) -> None:
        self._task, self.token_texts = task, token_texts
        self._is_answer = bool(encoding["answer"].any())
        self._score_alone = _above_the_mean if encoding["decoded"].any() else _log_odds
        self.sentence = InputRow(encoding, predicting, np.zeros(len(encoding), np.bool_))
        self.objective = objective
        additions = self._additions(objective.label)
        if objective.versus:
            additions += self._additions(objective.versus)
        # Extra masks change the prediction at the first mask, so that needs a row without them.
        distinct = list(dict.fromkeys(additions + [()] * (task.kind == MASKED)))
        self.rows = [self._row(addition) for addition in distinct]
        self._row_numbers = {addition: number for number, addition in enumerate(distinct)}

    def require_prediction(self) -> None:
        if not self.sentence.predicting.any():
            raise SentenceError(NO_MASK)

    def score(self, outputs: Sequence[Tensor]) -> Tensor:
        """The explained score of each row's logits. With no label, the likeliest becomes it."""
        label, versus = self._resolve_label(outputs), self.objective.versus
        first = self._allowed(outputs[0])
        if not self._task.exclusive:
            return _sum_at(first, label) - (_sum_at(first, versus) if versus else 0)
        if versus:
            return self._log_probability(outputs, label) - self._log_probability(outputs, versus)
        if label.others:
            inside = self._log_probability(outputs, label)
            return inside - (-inside.expm1()).log()
        return self._score_alone(first, label)

    def token_probabilities(self, outputs: Sequence[Tensor]) -> Floats | None:
        """The probability of each token of an answer."""
        if not self._is_answer:
            return None
        steps = zip(outputs[0].detach(), self._resolve_label(outputs).ids, strict=True)
        return np.array([in_float64(logits).softmax(-1)[id_].item() for logits, id_ in steps])

    def confidence(self, outputs: Sequence[Tensor]) -> Tensor:
        """P(label), or P(label) / (P(label) + P(versus)). For a regression, the output.

        For an answer it is the geometric mean over the tokens, since their product is close to 0.
        """
        if self._task.kind == REGRESSION:
            return self.score(outputs)
        if self._task.kind == MULTI_LABEL or self.objective.versus:
            return self.score(outputs).sigmoid()
        whole = self._log_probability(outputs, self._resolve_label(outputs))
        return (whole / len(outputs[0]) if self._is_answer else whole).exp()

    def describe(self, outputs: Sequence[Tensor]) -> Prediction:
        """Several predictions in a sentence are joined, and their probabilities multiplied."""
        label, versus = self._resolve_label(outputs), self.objective.versus
        logits = self._allowed(outputs[self._row_numbers.get((), 0)])
        if self._task.predicts_tokens:
            logits = logits[: self.sentence.predicting.sum()]
        best, probability = self._likeliest(logits), None
        if self._task.kind == REGRESSION:
            best = best._replace(name=f"{_sum_at(logits, label):.6g}")
        elif self._task.kind == MULTI_LABEL:
            probability = float(_sum_at(logits, best).sigmoid())
        else:
            probability = math.exp(_sum_at(logits.log_softmax(-1), best))
        score = float(self.score(outputs))
        return Prediction(best.name, probability, label.name, versus and versus.name, score)

    def describe_changed(self, outputs: Sequence[Tensor]) -> Prediction:
        """After a knockout or a patch. An answer stays the prediction, with its own probability:
        the likeliest tokens along the old answer would read as a new one, which they are not.
        """
        found, chances = self.describe(outputs), self.token_probabilities(outputs)
        if chances is None:
            return found
        return found._replace(prediction=found.explained, probability=float(chances.prod()))

    def _log_probability(self, outputs: Sequence[Tensor], choice: Choice) -> Tensor:
        """Of a set, the log of the sum. Members that add the same tokens share a row."""
        by_row: dict[int, list[Ids]] = {}
        for ids, addition in zip(choice.members, self._additions(choice), strict=True):
            by_row.setdefault(self._row_numbers[addition], []).append(ids)
        members = []
        for row, listed in by_row.items():
            logs = self._allowed(outputs[row]).log_softmax(-1)
            members.append(logs.gather(-1, torch.tensor(listed, device=logs.device).T).sum(0))
        return torch.cat(members).logsumexp(0)

    def _resolve_label(self, outputs: Sequence[Tensor]) -> Choice:
        if label := self.objective.label:
            return label
        logits = self._allowed(outputs[0]).detach()
        if self._task.kind == REGRESSION:  # No output is likelier than another; take the first.
            logits = -torch.arange(logits.shape[-1], dtype=logits.dtype)[None]
        label = self._likeliest(logits, self.objective.versus)
        self.objective = self.objective._replace(label=label)
        return label

    def _likeliest(self, logits: Tensor, excluded: Choice | None = None) -> Choice:
        if self._task.kind == EXTRACTIVE_QA:
            return self._likeliest_span(logits, excluded)
        members = excluded.members if excluded else ()
        if barred := [ids for ids in members if len(ids) == len(logits)]:
            logits = logits.scatter(-1, torch.tensor(barred, device=logits.device).T, -torch.inf)
        ids = tuple(logits.argmax(-1).tolist())
        if self._is_answer:
            return Choice(self.token_texts.join(ids), ids)
        names = (
            self._task.labels[n] if self._task.labels else self.token_texts.name(n) for n in ids
        )
        return Choice(UNSTORABLE.sub("\ufffd", " ".join(names)), ids)

    def _likeliest_span(self, logits: Tensor, excluded: Choice | None) -> Choice:
        context = self.objective.context
        inside = np.array([piece is not None for piece in context])
        starts, ends = logits.cpu().numpy()
        spans = np.tril(np.triu(inside[:, None] & inside), _LONGEST_SPAN - 1)
        for ends_of_span in excluded.members if excluded else ():
            spans[ends_of_span] = False
        sums = np.where(spans, starts[:, None] + ends, -np.inf)
        first, last = map(int, np.unravel_index(sums.argmax(), sums.shape))
        return Choice("".join(filter(None, context[first : last + 1])).strip(), (first, last))

    def _allowed(self, logits: Tensor) -> Tensor:
        """Mask an extractive answer's logits outside the context. Token 0 means "no answer"."""
        if self._task.kind != EXTRACTIVE_QA:
            return logits
        barred = [n > 0 and piece is None for n, piece in enumerate(self.objective.context)]
        return logits.masked_fill(torch.tensor(barred, device=logits.device), -torch.inf)

    def _additions(self, choice: Choice | None) -> list[Ids]:
        return [self._extra_ids(ids) for ids in choice.members] if choice else [()]

    def _extra_ids(self, word: Ids) -> Ids:
        """The ids to insert: a next word's ids except its last, or a mask for each extra token."""
        encoding, predicting, *_ = self.sentence
        if not self._task.predicts_tokens or len(word) == predicting.sum():
            return ()
        if self._task.kind == MASKED:
            return (int(encoding["id"][predicting.argmax()]),) * (len(word) - 1)
        return word[:-1]

    def _row(self, addition: Ids) -> InputRow:
        if not addition:
            return self.sentence
        encoding, predicting, *_ = self.sentence
        place, repeats = int(predicting.argmax()), np.ones(len(encoding), int)
        repeats[place] += len(addition)
        longer = np.repeat(encoding, repeats)
        added = np.zeros(len(longer), np.bool_)
        added[place + 1 : place + repeats[place]] = True
        longer["id"][added] = addition
        return InputRow(longer, np.repeat(predicting, repeats), added)


def _index(logits: Tensor, choice: Choice) -> Tensor:
    return torch.tensor(choice.ids, device=logits.device)[:, None]


def _log_odds(logits: Tensor, choice: Choice) -> Tensor:
    others = logits.scatter(-1, _index(logits, choice), -torch.inf)
    return _sum_at(logits, choice) - others.logsumexp(-1).sum()


def _above_the_mean(logits: Tensor, choice: Choice) -> Tensor:
    """Not log odds: a source word raises all its translations' logits, so it would cancel."""
    return _sum_at(logits, choice) - logits.mean(-1).sum()


def _sum_at(logits: Tensor, choice: Choice) -> Tensor:
    return logits.gather(-1, _index(logits, choice)).sum()
