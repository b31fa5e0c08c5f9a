"""Measuring a circuit or a path of the user's own, on a run's sentences. Nothing is stored."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np

from attnflow.api.counterfactuals import Paired, none_usable, with_counterfactuals
from attnflow.api.experiment import Experiment, choose_sentences
from attnflow.core.arrays import Floats, Ints
from attnflow.core.batches import Batch
from attnflow.core.circuits.faithfulness import Faithfulness
from attnflow.db.circuits import read_search
from attnflow.db.read.circuits import finding_texts
from attnflow.errors import SentenceError
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count
from attnflow.workers.kinds.patch import contrasts_of

if TYPE_CHECKING:
    from attnflow.attention.circuits.edge_patching import EdgePatcher
    from attnflow.attention.explaining.model import GradientModel
    from attnflow.attention.explaining.patching import Contrast

log = logging.getLogger(__name__)

_AT_ONCE = 256  # sentences
# Gives (sentence, 3): the score on the text, on the counterfactual, and under the patch.
_Measure = Callable[["EdgePatcher", list["Contrast"]], Floats]


@dataclass(kw_only=True)
class Measuring(Experiment):
    counterfactual_field: str
    sample: int | None
    seed: int

    def circuit(self, edges: Ints) -> Faithfulness:
        """It leaves out the sentences that found the run's own circuits, and their copies."""
        with self.database.read() as connection:
            stored = read_search(connection, self.run)
            finding = finding_texts(connection, self.run.id)
        seed, keys = stored.request.seed if stored else 0, list[tuple[int, int]]()

        def held_out() -> Iterator[Paired]:
            for each in self._paired():
                own, other = each.keys(seed)
                if own not in finding:
                    keys.append((own, other))
                    yield each

        def measure(patcher: "EdgePatcher", some: list["Contrast"]) -> Floats:
            return patcher.scores(some, [edges])

        own, other, kept = self._scores(held_out(), measure)
        texts, others = (np.array(each) for each in zip(*keys, strict=True))
        families = np.where(np.isin(others, texts), np.minimum(texts, others), texts)
        return Faithfulness.of(len(edges), np.array([kept, own, other]), families)

    def path(self, edges: Ints) -> Estimate:
        def measure(patcher: "EdgePatcher", some: list["Contrast"]) -> Floats:
            return np.array([each.scores for each in patcher.along(some, edges)])

        own, _, patched = self._scores(self._paired(), measure)
        return Estimate.of(own - patched)

    def _paired(self) -> Iterator[Paired]:
        database, run, field = self.database, self.run, self.counterfactual_field
        chosen = self._usable(choose_sentences(database, run, self.sample, self.seed, field))
        return with_counterfactuals(database, run, field, chosen, self.failures)

    def _scores(self, paired: Iterator[Paired], measure: _Measure) -> Floats:
        """(3, sentence), in the order given."""
        from attnflow.attention.circuits.edge_patching import EdgePatcher

        found = []
        with self._model_for(replace(self.run, kind="circuit")) as opened:
            model = cast("GradientModel", opened)
            while some := [*islice(paired, _AT_ONCE)]:
                order = np.argsort([len(each.encoding) for each in some], kind="stable")
                sentences, encodings, objectives = zip(*(some[n] for n in order), strict=True)
                contrasts = contrasts_of(
                    model, self.run, Batch(0, sentences, encodings, objectives)
                )
                found.append(measure(EdgePatcher(model), contrasts)[np.argsort(order)])
        self._tell_of_failures(any_left=bool(found))
        return np.concatenate(found).T

    def _tell_of_failures(self, *, any_left: bool) -> None:
        if not self.failures:
            if not any_left:
                raise SentenceError("These sentences all found the run's circuits; sample more.")
            return
        index, error = next(iter(self.failures.items()))
        if not any_left:
            raise none_usable(self.database, self.run, error)
        left_out = count(len(self.failures), "sentence")
        log.warning("Left out: %s. The first is sentence %d: %s.", left_out, index, error)
