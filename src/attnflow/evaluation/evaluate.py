"""`attnflow.evaluate`: rank a corpus's tokens by each attribution method, and test the rankings."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from attnflow.attention.sources import open_model
from attnflow.core.failures import sentence_fault
from attnflow.core.options.settings import PREDICTION_OPTIONS, Settings
from attnflow.core.text.records import Record, Tokenized
from attnflow.errors import CorpusError, DeviceError, ModelError, SentenceError, SettingsError
from attnflow.evaluation.gold import gold_words, reciprocal_rank
from attnflow.evaluation.masking import measure
from attnflow.evaluation.rankings import RANKINGS, Case
from attnflow.evaluation.results import Evaluation
from attnflow.figures.terminal.progress import Progress
from attnflow.helpers.checks import some_of
from attnflow.helpers.text import count
from attnflow.producer.corpus import Source, open_corpus
from attnflow.producer.options import Reading

if TYPE_CHECKING:
    from attnflow.attention.explaining.model import GradientModel
    from attnflow.attention.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ANSWERED_AT_ONCE = 32


def evaluate(
    corpus: Source,
    model: Any,
    *,
    tokenizer: Any = None,
    methods: str | Iterable[str] | None = None,
    evidence_field: str | None = None,
    device: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> Evaluation:
    """How faithful each ranking of tokens is to a model, given as to `analyze`.

    `corpus` is read as for `run`, with its options. `methods` are by default all the rankings that
    suit the model. `evidence_field` holds the word that decides each prediction.
    """
    names = list(RANKINGS if methods is None else some_of("methods", methods, list(RANKINGS)))
    if not names:
        raise SettingsError(f"--methods names at least one of {', '.join(RANKINGS)}.")
    chosen = {name: options.pop(name, None) for name in PREDICTION_OPTIONS} | {
        "weights": "gradient"
    }
    reading = Reading.take_from(options)
    if options:
        raise SettingsError(f"evaluate has no option {next(iter(options))!r}.")
    chosen = reading.with_implied_target(chosen)
    reading.adopt_settings(Settings.from_options(**chosen))
    if evidence_field and reading.shuffle_words:
        raise SettingsError("Evidence refers to the unshuffled text; leave out --shuffle-words.")
    rows: dict[int, dict[str, tuple[float, ...]]] = {}
    sizes, failures, n_truncated = [], {}, 0
    with Progress(progress) as progress_bar:
        reading = replace(reading, on_progress=progress_bar.scanning, evidence_field=evidence_field)
        with (
            open_corpus(corpus, reading) as sentences,
            open_model(model, tokenizer, device, chosen) as (reader, network),
        ):
            reading.check_pairs(reader)
            reading.check_classes(reader)
            explaining, settings = cast("GradientModel", network), reader.settings
            names = [name for name in names if _suits(name, explaining, settings, methods is None)]
            prepared = _prepare(sentences.records(), reader, explaining)
            for index, (record, pieces) in enumerate(prepared):
                try:
                    case = Case(network.with_answers([pieces], settings)[0], settings, explaining)
                    _check(case)
                    rows[index] = _measures(case, record, names)
                    sizes.append(len(case.ordinary))
                    n_truncated += pieces.truncated
                except ModelError:
                    raise
                except Exception as error:
                    failures[index] = str(sentence_fault(error))
                progress_bar.counting("Evaluated", index + 1, sentences.size)
    if not rows:
        raise CorpusError(
            f"No sentence could be evaluated; the first failed: {next(iter(failures.values()))}."
        )
    if n_truncated:
        log.warning("%s truncated at --max-tokens.", count(n_truncated, "sentence"))
    measures = {name: np.array([row[name] for row in rows.values()]) for name in names}
    passes = {name: np.mean([*map(RANKINGS[name].passes, sizes)], 0) for name in names}
    return Evaluation(measures, list(rows), failures, passes)


def _prepare(
    records: Iterator[Record], reader: "Tokenizer", model: "GradientModel"
) -> Iterator[tuple[Record, Tokenized]]:
    """Tokenize the records, and under `--generate` answer several at once. If that fails, they are
    left unanswered, so that each can be tried alone.
    """
    while window := list(islice(records, _ANSWERED_AT_ONCE)):
        prompts = reader.tokenize(window)
        with suppress(SentenceError):
            prompts = model.with_answers(prompts, reader.settings)
        yield from zip(window, prompts, strict=True)


def _check(case: Case) -> None:
    if case.pieces.error:
        raise SentenceError(case.pieces.error)
    if not len(case.ordinary):
        raise SentenceError("it has only special tokens")
    assert case.experiments  # It raises if the model cannot answer for this sentence.


def _suits(name: str, model: "GradientModel", settings: Settings, optional: bool) -> bool:
    """Whether a method works on this model. Decided once, so no one sentence can remove it."""
    try:
        RANKINGS[name].check(model, settings)
    except DeviceError:
        raise
    except (ModelError, SentenceError) as error:
        reason = str(error).split(". Choose")[0]
        if not optional:
            raise ModelError(f"{reason}; leave {name} out of --methods.") from None
        log.warning("Leaving out %s: %s.", name, reason)
        return False
    return True


def _measures(case: Case, record: Record, names: list[str]) -> dict[str, tuple[float, ...]]:
    gold = gold_words(record, case.pieces) if record.evidence else None
    rankings = {name: RANKINGS[name].rank(case)[case.ordinary] for name in names}
    measures: dict[str, tuple[float, ...]] = dict(measure(rankings, case.hiding))
    if gold is not None:
        for name, scores in rankings.items():
            measures[name] += (reciprocal_rank(scores, case.ordinary, case.pieces, gold),)
    return measures
