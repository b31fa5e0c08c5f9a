"""From an image to an image model's tokens: a few of the model's own, and then the patches."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from attnflow.attention.checkpoints.model_info import ModelInfo, fit_to_model
from attnflow.attention.checkpoints.task import MATCHING
from attnflow.attention.images.processor import Processor
from attnflow.attention.tokenizing.reader import Reader, failed
from attnflow.core.images.families import PATCHES
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import FIELD_TARGET
from attnflow.core.text.objective import Choice, Objective, labels_in
from attnflow.core.text.records import TOKEN, Encoding, Record, Tokenized
from attnflow.core.text.words import assign_words, words_of
from attnflow.errors import SentenceError, SettingsError
from attnflow.helpers.checks import flag

log = logging.getLogger(__name__)

_MOST_TOKENS = 2048  # unless --max-tokens allows more
_ONLY_FOR_TEXT = (
    *("spans", "chat", "generate", "answer", "start_token", "label_ids", "source_lang"),
    "target_lang",
)


class PatchReader(Reader):
    def __init__(self, processor: Processor, info: ModelInfo, settings: Settings) -> None:
        _refuse_options_of_text(settings)
        processor.check(settings.processor_option)
        scores = {*settings.scores, "sink", "cut-share"}
        if settings.solver == "closest":
            scores.add("saliency")
        settings = replace(
            settings,
            images=PATCHES,
            scores=tuple(name for name in SCORES if name in scores),  # As a stored run has them.
            drop=settings.drop or "none",
            start_token=False,
            max_tokens=settings.max_tokens or _MOST_TOKENS,
        )
        self.info, self.settings, self._processor = info, fit_to_model(settings, info), processor
        self._task = info.task if settings.weighting.explains else None
        if info.caveat:
            log.warning("%s: %s", settings.model, info.caveat)

    def tokenize(self, records: Sequence[Record]) -> list[Tokenized]:
        found = []
        for record in records:
            try:
                found.append(self._tokenize_one(record))
            except SentenceError as error:
                found.append(failed(error))
        return found

    def require_all_that_fits(self, n_unread: int | None) -> None:
        """An image is never cut short."""

    def _tokenize_one(self, record: Record) -> Tokenized:
        if record.error or len(record.images) != 1:
            raise SentenceError(
                record.error or f"the model reads 1 image, not {len(record.images)}"
            )
        (picture,), leading = record.images, self._processor.vision.leading
        size = picture.width, picture.height
        cells, columns = self._processor.patches(size, self.settings.processor_option)
        cells, encoding = cells.copy(), np.zeros(len(leading) + len(cells), TOKEN)
        if len(encoding) > (self.settings.max_tokens or 0):
            raise SentenceError(
                f"its image takes {len(encoding):,} tokens; allow that with --max-tokens"
            )
        cells["position"] = range(len(leading), len(encoding))
        encoding["id"], encoding["image"][len(leading) :] = picture.key, True
        encoding["special"] = ~encoding["image"]
        self._mark_targets(encoding)
        tokens = [*leading, *("r{}c{}".format(*divmod(n, columns)) for n in range(len(cells)))]
        place = picture.char_start, picture.char_end
        spans, words = (
            [place if is_cell else None for is_cell in encoding["image"]],
            words_of(record),
        )
        return Tokenized(
            *(encoding, tokens, spans, words, assign_words(spans, words), False, None),
            objective=self._objective(record),
            images=record.images,
            cells=cells,
        )

    def _mark_targets(self, encoding: Encoding) -> None:
        drop, target = self.settings.drop, self.settings.target
        encoding["kept"] = ~encoding["special"] if drop == "special" else True
        encoding["kept"][0] &= drop != "first"
        places = {"all": slice(None), "first": slice(1), "last": slice(-1, None)}
        chosen = slice(target, target + 1) if isinstance(target, int) else places[target]
        encoding["target"][chosen] = encoding["kept"][chosen]
        if not encoding["target"].any():
            raise SentenceError(f"no token is left to be the --target {target}")

    def _objective(self, record: Record) -> Objective:
        (picture,) = record.images
        text = (record.text[: picture.char_start] + record.text[picture.char_end :]).strip()
        matches = bool(self.info.task and self.info.task.kind == MATCHING)
        if text and not matches:
            raise SentenceError("the model reads only an image; leave out the text")
        if not self._task:
            return Objective()
        label, versus = record.label or self.settings.label, record.versus or self.settings.versus
        if matches and not (label := label or text):
            raise SentenceError(
                "the model compares an image with a text; give one, as --label, --label-field or "
                "--text-field"
            )
        choose = self._text if matches else self._classes
        found = Objective(choose(label) if label else None, choose(versus) if versus else None)
        if found.label and found.versus and {*found.label.members} & {*found.versus.members}:
            raise SentenceError(f"to the model, {label!r} and {versus!r} overlap")
        return found

    def _classes(self, typed: str) -> Choice:
        """One class, or a set of them."""
        assert self._task
        try:
            numbers = [self._task.class_number(x.strip(), "its label") for x in labels_in(typed)]
        except SettingsError as error:
            raise SentenceError(str(error).rstrip(".")) from None
        first, *others = numbers = [*dict.fromkeys(numbers)]
        if others and (not self._task.exclusive or len(numbers) == len(self._task.labels)):
            raise SentenceError("its set of classes has no probability to explain; give one class")
        name = " | ".join(self._task.labels[number] for number in numbers)
        return Choice(name, (first,), others=tuple((number,) for number in others))

    def _text(self, text: str) -> Choice:
        """SigLIP was trained on texts that are padded to its limit, and reads the last position."""
        tokenizer = self._processor.tokenizer
        padding = "max_length" if self._processor.vision.family == "siglip" else False
        ids = tokenizer(
            text, padding=padding, max_length=self.info.positions, verbose=False, truncation=False
        )["input_ids"]
        if len(ids) > (self.info.positions or 0):
            raise SentenceError(
                f"its text has {len(ids)} tokens, and the model reads {self.info.positions}"
            )
        return Choice(text, tuple(ids))


def _refuse_options_of_text(settings: Settings) -> None:
    given = [flag(name) for name in _ONLY_FOR_TEXT if getattr(settings, name)]
    if not settings.special_tokens:
        given.append("--no-special-tokens")
    if settings.answers:
        given.append("an answer")
    if settings.target in ("mask", FIELD_TARGET):
        given.append("that --target")
    if given:
        raise SettingsError(
            f"{settings.model} reads only images, so {given[0]} does not apply. For answers, "
            "choose a vision-language model."
        )
