"""A corpus through a classifier, every ranking and the masking test."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from attnflow.attention.prepared import prepared
from attnflow.core.arrays import Floats
from attnflow.core.failures import sentence_fault
from attnflow.core.records import Encoding
from attnflow.core.settings import MEAN_HEAD, Settings
from attnflow.core.weightings import WEIGHTINGS
from attnflow.errors import CorpusError, ModelError, SentenceError, SettingsError
from attnflow.evaluation.masking import Masked, measure
from attnflow.evaluation.rankings import RANKINGS, Evidence
from attnflow.evaluation.results import Evaluation
from attnflow.figures.progress import Progress
from attnflow.helpers.checks import some_of
from attnflow.producer.corpus import Source, open_corpus
from attnflow.producer.options import Reading

if TYPE_CHECKING:
    from attnflow.attention.gradients import GradientModel

# A sentence is masked in more ways than it has tokens; so many go to the model at once.
_MASKED_TOKENS = 8192


def evaluate(
    corpus: Source,
    model: Any,
    *,
    tokenizer: Any = None,
    methods: str | Iterable[str] | None = None,
    revision: str | None = None,
    base_model: str | None = None,
    base_revision: str | None = None,
    dtype: str | None = None,
    max_tokens: int | None = None,
    special_tokens: bool | None = None,
    device: str = "auto",
    progress: bool | None = None,
    **reading: Any,
) -> Evaluation:
    """How faithful each ranking of tokens is to a classifier, given as to `analyze`.

    `corpus` is read as for `run`. `methods` are all the rankings by default.
    """
    names = list(RANKINGS if methods is None else some_of("methods", methods, list(RANKINGS)))
    if not names:
        raise SettingsError(f"--methods names at least one of {', '.join(RANKINGS)}.")
    options: dict[str, Any] = {
        "weights": "gradient",
        "revision": revision,
        "base_model": base_model,
        "base_revision": base_revision,
        "dtype": dtype,
        "max_tokens": max_tokens,
        "special_tokens": special_tokens,
    }
    how = Reading.take_from(others := dict(reading))
    if others:
        raise SettingsError(f"evaluate has no option {next(iter(others))!r}.")
    rows, failures = {}, {}
    with (
        Progress(progress) as shown,
        open_corpus(corpus, replace(how, watcher=shown.scanning)) as sentences,
        prepared(model, tokenizer, device, options) as (reader, network),
    ):
        trial = _Trial(cast("GradientModel", network), reader.settings, names)
        for index, record in enumerate(sentences.records()):
            (pieces,) = reader.tokenize([record])
            try:
                if pieces.error:
                    raise SentenceError(pieces.error)
                rows[index] = trial.run(index, pieces.encoding)
            except ModelError:
                raise
            except Exception as error:
                failures[index] = str(sentence_fault(error))
            shown.counting("Evaluated", index + 1, sentences.size)
    if not rows:
        raise CorpusError(
            f"No sentence could be evaluated; of the first, {next(iter(failures.values()))}."
        )
    measures = {name: np.array([row[name] for row in rows.values()]) for name in names}
    return Evaluation(measures, list(rows), failures)


class _Trial:
    def __init__(self, model: "GradientModel", settings: Settings, methods: Sequence[str]) -> None:
        if not model.task.labels:
            raise ModelError(
                f"{model.name} is a language model; give --model a sequence classifier."
            )
        if model.mask_id is None:
            raise ModelError(
                f"{model.name} has no mask token to hide words with; choose another --model."
            )
        self._model, self._settings, self._methods = model, settings, methods

    def run(self, index: int, encoding: Encoding) -> dict[str, tuple[float, float, float]]:
        ordinary = np.flatnonzero(~encoding["special"])
        if not len(ordinary):
            raise SentenceError("it has only special tokens")
        evidence = self._examine(index, encoding)
        rankings = {name: RANKINGS[name](evidence)[ordinary] for name in self._methods}

        def log_chances(maskings: list[Masked]) -> Floats:
            variants = np.tile(encoding, (len(maskings), 1))
            for variant, masked in zip(variants, maskings, strict=True):
                variant["id"][ordinary[list(masked)]] = self._model.mask_id
            parts = np.array_split(
                variants, min(-(-variants.size // _MASKED_TOKENS), len(variants))
            )
            logs = np.concatenate([self._model.classify(list(part)) for part in parts])
            if not np.isfinite(logs).all():
                raise SentenceError("the model's output is NaN or infinite")
            return logs[:, logs[maskings.index(frozenset())].argmax()]

        return measure(rankings, log_chances)

    def _examine(self, index: int, encoding: Encoding) -> Evidence:
        model, alone = self._model, [encoding]
        (attention,) = model.sentences(model.attend(alone, range(model.info.n_heads)), alone)
        means = {"attention": attention.mean(0, keepdims=True)}
        for weights in (name for name, each in WEIGHTINGS.items() if each.explains):
            settings = replace(self._settings, weights=weights)
            mean, (explained,) = model.weigh(alone, [MEAN_HEAD], settings)
            (means[weights],) = model.sentences(mean, alone)
        assert explained
        return Evidence(index, encoding, self._settings, attention, means, explained.gradient_norms)
