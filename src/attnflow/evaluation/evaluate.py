"""`attnflow.evaluate`: rank a corpus's tokens by each attribution method, and test the rankings."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from attnflow.attention.sources import family_of, open_model
from attnflow.core.failures import sentence_fault
from attnflow.core.images.picture import showing
from attnflow.core.options.options import PREDICTION_OPTIONS
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Record, Tokenized
from attnflow.errors import CorpusError, DeviceError, ModelError, SentenceError, SettingsError
from attnflow.evaluation import citing, images, masking
from attnflow.evaluation.citing import SPAN_RANKINGS, SpanCase, measure_spans
from attnflow.evaluation.gold import gold_words, reciprocal_rank
from attnflow.evaluation.images import IMAGE_RANKINGS, ImageCase, measure_image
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
    from attnflow.attention.tokenizing.reader import Reader

log = logging.getLogger(__name__)

_ANSWERED_AT_ONCE = 32
_OF_MODEL = ("revision", "base_model", "base_revision")


class _Test(NamedTuple):
    """What is ranked, and how the rankings are measured."""

    case: Callable[..., Any]
    rankings: Mapping[str, Any]
    measure: Callable[[Any, Record, list[str]], dict[str, tuple[float, ...]]]
    names: tuple[str, ...]  # Of the measures. The last need evidence.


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
    suit the model. `evidence_field` holds the word that decides each prediction, or the path of an
    image's mask.

    With `spans`, the spans of each prompt are ranked instead, as sources of its answer.
    `context_field` limits them to one field of the `prompt`.
    """
    chosen = {name: options.pop(name, None) for name in (*PREDICTION_OPTIONS, "spans")}
    reading = Reading.take_from(options)
    if options:
        raise SettingsError(f"evaluate has no option {next(iter(options))!r}.")
    chosen = reading.with_implied_target(chosen)
    of_spans = bool(chosen["spans"])
    family = cache(partial(family_of, model, {name: chosen[name] for name in _OF_MODEL}))
    chosen |= {"preset": "cite", "scores": "none"} if of_spans else {"weights": "gradient"}
    reading.adopt_settings(asked := Settings.from_options(**chosen))
    if methods is not None:  # A misspelt name is refused before any work.
        every = SPAN_RANKINGS if of_spans else {**RANKINGS, **IMAGE_RANKINGS}
        if not (methods := some_of("methods", methods, list(every))):
            raise SettingsError(f"--methods names at least one of {', '.join(every)}.")
    if of_spans and not asked.answers:
        raise SettingsError("Spans are tested as an answer's sources; give one, or --generate N.")
    if evidence_field and reading.shuffle_words:
        raise SettingsError("Evidence refers to the unshuffled text; leave out --shuffle-words.")
    rows: dict[int, dict[str, tuple[float, ...]]] = {}
    sizes, failures, n_truncated = [], {}, 0
    with Progress(progress) as progress_bar:
        reading = replace(reading, on_progress=progress_bar.scanning, evidence_field=evidence_field)
        reading.model_type = family
        with (
            open_corpus(corpus, reading) as sentences,
            open_model(
                model, tokenizer, device, chosen | {"images": reading.with_images(asked).images}
            ) as (reader, network),
        ):
            reading.check_pairs(reader)
            reading.check_classes(reader)
            explaining, settings = cast("GradientModel", network), reader.settings
            test = _OF_SPANS if of_spans else _OF_IMAGES if settings.of_patches else _OF_TOKENS
            known = test.rankings
            names = list(known if methods is None else some_of("methods", methods, list(known)))
            if test is _OF_TOKENS:
                names = [n for n in names if _suits(n, explaining, settings, methods is None)]
            prepared = _prepare(sentences.records(), reader, explaining)
            for index, (record, pieces) in enumerate(prepared):
                try:
                    with showing(pieces.images, settings.processor_option):
                        (answered,) = network.with_answers([pieces], settings)
                        case = test.case(answered, settings, explaining)
                        rows[index] = test.measure(case, record, names)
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
        log.warning(
            "%s longer than the model can read, so the end was left out.",
            count(n_truncated, "sentence"),
        )
    measures = {name: np.array([row[name] for row in rows.values()]) for name in names}
    passes = {name: np.mean([*map(known[name].passes, sizes)], 0) for name in names}
    unit = "image" if test is _OF_IMAGES else "sentence"
    return Evaluation(measures, list(rows), failures, passes, test.names, unit)


def _prepare(
    records: Iterator[Record], reader: "Reader", model: "GradientModel"
) -> Iterator[tuple[Record, Tokenized]]:
    """Tokenize the records, and under `--generate` answer several at once. If that fails, they are
    left unanswered, so that each can be tried alone.
    """
    while window := list(islice(records, _ANSWERED_AT_ONCE)):
        prompts = reader.tokenize(window)
        pictures = (picture for each in prompts for picture in each.images)
        with suppress(SentenceError), showing(pictures, reader.settings.processor_option):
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
        if model.head.embedder and RANKINGS[name].passes(1) == (1, 0):
            raise SentenceError("plain attention would read the two texts of a pair as one")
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
    _check(case)
    gold = gold_words(record, case.pieces) if record.evidence else None
    rankings = {name: RANKINGS[name].rank(case)[case.ordinary] for name in names}
    measures: dict[str, tuple[float, ...]] = dict(measure(rankings, case.hiding))
    if gold is not None:
        for name, scores in rankings.items():
            measures[name] += (reciprocal_rank(scores, case.ordinary, case.pieces, gold),)
    return measures


_OF_TOKENS = _Test(Case, RANKINGS, _measures, (*masking.MEASURES, "reciprocal_rank"))
_OF_SPANS = _Test(SpanCase, SPAN_RANKINGS, measure_spans, citing.MEASURES + citing.WITH_EVIDENCE)
_OF_IMAGES = _Test(ImageCase, IMAGE_RANKINGS, measure_image, images.MEASURES + images.WITH_EVIDENCE)
