"""Measuring a circuit or a path of the user's own, on a run's sentences. Nothing is stored."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np

from attnflow.api.counterfactuals import Paired, differing, none_usable, with_counterfactuals
from attnflow.api.experiment import Experiment, choose_sentences
from attnflow.core.arrays import Floats, Ints
from attnflow.core.batches import Batch
from attnflow.core.circuits.faithfulness import Faithfulness, ratio_interval
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.relatives import families_of
from attnflow.db.circuits import read_search
from attnflow.db.read.circuits import finding_keys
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
        """It leaves out the sentences that found the run's own circuits, and their relatives."""
        graph = Graph(self.run.n_layers, self.run.n_heads)
        if n_idle := int((~graph.on_whole_paths(edges)).sum()):
            log.warning(
                "On no path from the input to the logits, and so of no effect: %s of %s.",
                f"{n_idle:,}",
                count(len(edges), "edge"),
            )
        with self.database.read() as connection:
            stored = read_search(connection, self.run)
            finding = finding_keys(connection, self.run.id)
        seed, texts = stored.request.seed if stored else 0, {text for text, _ in finding}

        def is_new(each: Paired) -> bool:
            own, other = each.keys(seed)
            return own not in texts and (other, own) not in finding

        def measure(patcher: "EdgePatcher", some: list["Contrast"]) -> Floats:
            return patcher.scores(some, [edges])

        (own, other, kept), families = self._scores(filter(is_new, self._paired()), measure)
        return Faithfulness.of(len(edges), np.array([kept, own, other]), families)

    def path(self, edges: Ints) -> Estimate:
        def measure(patcher: "EdgePatcher", some: list["Contrast"]) -> Floats:
            return np.array([each.scores for each in patcher.along(some, edges)])

        (own, _, patched), families = self._scores(self._paired(), measure)
        falls = own - patched
        return Estimate(float(falls.mean()), ratio_interval(falls, np.ones_like(falls), families))

    def _paired(self) -> Iterator[Paired]:
        database, run, field = self.database, self.run, self.counterfactual_field
        chosen = self._usable(choose_sentences(database, run, self.sample, self.seed, field))
        paired = with_counterfactuals(database, run, field, chosen, self.failures)
        return differing(paired, self.failures)

    def _scores(self, paired: Iterator[Paired], measure: _Measure) -> tuple[Floats, Ints]:
        """The scores as (3, sentence), and each sentence's family."""
        from attnflow.attention.circuits.edge_patching import EdgePatcher

        found, keys = [], []
        with self._model_for(replace(self.run, kind="circuit")) as opened:
            model = cast("GradientModel", opened)
            while some := [*islice(paired, _AT_ONCE)]:
                some.sort(key=lambda each: len(each.encoding))
                keys += [each.keys(self.seed) for each in some]
                sentences, encodings, objectives = zip(*some, strict=True)
                contrasts = contrasts_of(
                    model, self.run, Batch(0, sentences, encodings, objectives)
                )
                found.append(measure(EdgePatcher(model), contrasts))
        self._tell_of_failures(any_left=bool(found))
        return np.concatenate(found).T, families_of(keys)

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
