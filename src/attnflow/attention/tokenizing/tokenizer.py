"""From text to tokens: a model's tokenizer, with templates, limits and labels around it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from attnflow.attention.checkpoints.generation_config import (
    Generation,
    read_generation,
    stop_ids,
    warn_if_not_greedy,
)
from attnflow.attention.checkpoints.hub import Pin, loading
from attnflow.attention.checkpoints.model_info import (
    ModelInfo,
    fit_to_model,
    read_info,
    read_tokenizer,
)
from attnflow.attention.checkpoints.task import CAUSAL, EXTRACTIVE_QA, SIMILARITY, TAGGER
from attnflow.attention.tokenizing.chat import Chat
from attnflow.attention.tokenizing.labels import Labels
from attnflow.attention.tokenizing.languages import set_languages
from attnflow.attention.tokenizing.length import cut_too_soon, default_limit, own_limit
from attnflow.attention.tokenizing.marking import Marker
from attnflow.attention.tokenizing.next_words import trimmed
from attnflow.attention.tokenizing.offsets import with_offsets
from attnflow.attention.tokenizing.pairs import Apart, PairEncoder, lower_casing
from attnflow.attention.tokenizing.prompts import Prompts, too_long
from attnflow.attention.tokenizing.reader import Reader, failed
from attnflow.attention.tokenizing.sink import settle_sink, start_id
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import TEMPLATE
from attnflow.core.text.context import mark_context
from attnflow.core.text.records import Encoding, Record, Tokenized
from attnflow.core.text.spans import with_spans
from attnflow.errors import ModelError, SentenceError, SettingsError

log = logging.getLogger(__name__)


class Tokenizer(Reader):
    """A model's tokenizer, bound to settings that it has checked and completed."""

    def __init__(
        self, backend: Any, info: ModelInfo, settings: Settings, generation: Generation
    ) -> None:
        self.info = info = info.under(settings)
        self._languages = set_languages(backend, settings, generation, info.start_id)
        backend = with_offsets(self._languages.backend, settings.model)
        if info.embedder and info.embedder.lower_case:
            backend = lower_casing(backend)
        self._backend, self.own_limit = backend, own_limit(info, backend)
        if len(backend) <= len(backend.all_special_ids) + 1:
            raise ModelError(
                f"{settings.model} has no tokenizer files; save them there with "
                "tokenizer.save_pretrained."
            )
        self._token_texts = TokenTexts(backend)
        self._task = info.task if settings.weighting.explains and not settings.answers else None
        self.embeds = self._task is not None and self._task.kind == SIMILARITY
        self._pairs = None
        if self.embeds and info.embedder:
            self._pairs = PairEncoder(backend, info.embedder, settings.special_tokens)
        self._has_segments = self.embeds or "token_type_ids" in backend.model_input_names
        self._chat = self._make_chat(backend, settings) if settings.chat else None
        settings = settle_sink(settings, info, backend, self._chat)
        stops = settings.stop_tokens or stop_ids(generation, backend)
        self.settings = replace(
            fit_to_model(settings, info),
            max_tokens=self._limit(settings),
            chat_template=self._chat.digest if self._chat else None,
            source_lang=self._languages.source,
            target_lang=self._languages.target,
            stop_tokens=stops if settings.generate else None,
        )
        self.heads = self.settings.head_ids(info.n_heads)
        self._marker = Marker(backend, self.settings, self._token_texts)
        self._start = (
            start_id(backend, generation, settings.model) if settings.start_token else None
        )
        self._check_target()
        self._prompts = None
        if settings.answers:
            self._prompts = Prompts(backend, info, self.settings, self._languages.opening)
            if settings.generate:
                # A chosen language takes the place of the one that the file forces.
                opening = () if self._languages.opening else self._prompts.opening
                warn_if_not_greedy(generation, opening, settings.model)
        unknown = None if backend.unk_token_id in self._marker.special_ids else backend.unk_token_id
        self._labels = (
            self._task
            and not self.embeds
            and Labels(self._task, self.settings, backend, self._encode_untruncated, unknown, info)
        )
        if info.caveat:
            log.warning("%s: %s", settings.model, info.caveat)

    @classmethod
    def load(cls, pin: Pin, settings: Settings) -> Self:
        # A folder's hash leaves out its template, which may have changed since it was last read.
        read = _read_files.__wrapped__ if settings.chat and pin.is_folder else _read_files
        backend, info = read(pin, settings.chat)
        lacks_start_token = info.causal and backend.bos_token_id is None  # See `start_id`.
        generation = read_generation(pin) if settings.answers or lacks_start_token else {}
        return cls(backend, info, pin.record_in(settings), generation)

    @property
    def needs_pairs(self) -> bool:
        return self._task is not None and self._task.kind == EXTRACTIVE_QA

    def token_names(self, encoding: Encoding) -> list[str]:
        return [*map(self._token_texts.name, encoding["id"].tolist())]

    def require_all_that_fits(self, n_unread: int | None) -> None:
        """Raise for a text with so many tokens cut off, if the model could have read more, or if
        it predicts what follows the text's end.
        """
        limit, task = self.settings.max_tokens or 0, self.info.task
        at_the_end = task and task.kind == CAUSAL and self.settings.target in ("all", "last")
        if at_the_end and limit + (n_unread or 1) > self.own_limit:
            raise SentenceError(
                f"it is longer than the {self.own_limit:,} tokens that the model can read, and a "
                "next word follows the whole text; shorten it"
            )
        if limit < self.own_limit:
            raise cut_too_soon(n_unread and limit + n_unread, limit, self.own_limit)

    def tokenize(self, records: Sequence[Record]) -> list[Tokenized]:
        if self.embeds:
            records = [*map(_require_bare_pair, records)]
        plain = [record for record in records if not (record.error or self._chat)]
        encoded, found = iter(self._encode(plain)), []
        for record in records:
            try:
                if record.error:
                    raise SentenceError(record.error)
                if record.images and not self.settings.images:
                    raise SentenceError("it has an image, and the corpus began without any")
                pieces = self._tokenize_one(record, next(encoded, None))
                if (kind := self.settings.spans) and not pieces.error:
                    pieces = with_spans(
                        record,
                        pieces,
                        kind,
                        self.settings.context_field,
                        answers=self.settings.answers,
                    )
                    if self.settings.answers:
                        mark_context(record, pieces, self.settings.context_field)
                found.append(pieces)
            except SentenceError as error:
                found.append(failed(error))
        return found

    def _make_chat(self, backend: Any, settings: Settings) -> Chat:
        return Chat(backend, settings)

    def _encode(self, records: Sequence[Record], limit: int | None = None) -> list[Any]:
        if not records:
            return []
        if not self._pairs:
            return self._encode_texts([*map(self._texts_of, records)], limit)
        pairs = [*map(_halves, records)]
        texts = [text for pair in pairs for text in self._pairs.with_prompts(pair)]
        found = self._encode_texts(texts, limit)
        return [self._pairs.join(pair, found[2 * n : 2 * n + 2]) for n, pair in enumerate(pairs)]

    def _texts_of(self, record: Record) -> str | tuple[str, str]:
        return _halves(record) if record.second else record.text

    def _encode_texts(self, texts: list[Any], limit: int | None) -> list[Any]:
        side, self._backend.truncation_side = self._backend.truncation_side, "right"
        try:
            encoded = self._backend(
                texts,
                add_special_tokens=self.settings.special_tokens,
                truncation=bool(limit),
                max_length=limit,
                return_attention_mask=False,  # `encodings` has these without a copy.
                return_token_type_ids=False,
                verbose=False,
            )
        finally:
            self._backend.truncation_side = side
        return list(encoded.encodings)

    def _encode_untruncated(self, record: Record) -> tuple[list[int], list[Any]]:
        (pieces,) = self._encode([record])
        return pieces.ids, _spans(record, pieces)

    def _tokenize_one(self, record: Record, encoded: Any) -> Tokenized:
        read, gap, limit = record.text, None, self.settings.max_tokens or 0
        if self._chat:
            answered = self.settings.answers and not self.settings.generate
            read, gap, ids, spans, roles = self._chat.encode(record, answered=answered)
            prefix = self._prefix(ids, spans)
            ids, spans = prefix + ids, [None] * len(prefix) + spans
            if len(ids) > limit and not self._prompts:
                size = f"in its template it has {len(ids):,} tokens"
                raise too_long(size, len(ids), limit, self.info.positions)
            found = self._marker.mark(record, ids, None, spans, spans)
            found = found._replace(roles=[TEMPLATE] * len(prefix) + roles)
        else:
            spans = whole = _spans(record, encoded)
            prefix = self._prefix(ids := encoded.ids, spans)
            length = len(prefix) + _longest_input(encoded)
            if length > limit and not self._prompts:
                if self._task:
                    self.require_all_that_fits(length - limit)
                if record.second and limit < self._n_added(self.settings, pair=True) + 2:
                    raise SentenceError("--max-tokens leaves no room for a pair")
                (encoded,) = self._encode([record], limit - len(prefix))
                ids, spans = encoded.ids, _spans(record, encoded)
            segments = encoded.type_ids if self._has_segments else None
            if prefix:
                ids, spans, whole = prefix + ids, [None, *spans], [None, *whole]
                segments = segments and [0, *segments]
            found = self._marker.mark(record, ids, segments, spans, whole)
            if found.truncated:
                found = found._replace(n_unread_tokens=len(whole) - len(spans))
            if self._pairs:
                found.encoding["unpooled"][len(prefix) :] = encoded.unpooled
        if found.error:
            return found
        if self._prompts:
            return self._prompts.complete(record, found, read, gap)
        return self._with_objective(record, found)

    def _prefix(self, ids: list[int], spans: list[Any]) -> list[int]:
        """A token to put before these: Marian's target language, or a decoder's start token."""
        if not (ids and self.info.causal):
            return self._languages.prefix(ids[0]) if ids else []
        if self._start is None or spans[0] is None or ids[0] in self._marker.special_ids:
            return []
        return [self._start]

    def _with_objective(self, record: Record, pieces: Tokenized) -> Tokenized:
        """Add the label to explain. For a tagger, also narrow the target to first tokens."""
        if self._task and self._task.kind == TAGGER:  # A word's tag is its first token's.
            marked, owners = pieces.encoding["target"], np.array(pieces.word_indices)
            marked[1:] &= ~(marked[:-1] & (owners[1:] == owners[:-1]))
        if not self._labels:
            return pieces
        try:
            return pieces._replace(objective=self._labels.objective(record, pieces))
        except SentenceError as error:
            return pieces._replace(error=str(error))

    def _n_added(self, settings: Settings, *, pair: bool = False) -> int:
        added = settings.special_tokens and self._backend.num_special_tokens_to_add(pair)
        return int(added or bool(settings.start_token))

    def _limit(self, settings: Settings) -> int:
        wanted, positions = settings.max_tokens, self.info.positions
        if wanted is None:
            return default_limit(settings, self.info, self._backend)
        if positions and wanted > positions:
            raise SettingsError(
                f"{settings.model} takes at most {positions} tokens; lower --max-tokens."
            )
        if wanted <= (added := self._n_added(settings)):
            raise SettingsError(
                f"{settings.model} adds {added} tokens of its own; --max-tokens must be more."
            )
        return wanted

    def _check_target(self) -> None:
        """Refuse at once a target that every sentence would lack."""
        model, target, limit = self.settings.model, self.settings.target, self.settings.max_tokens
        if target == "mask" and self._backend.mask_token_id is None:
            raise SettingsError(f"{model} has no mask token; choose another --target.")
        if isinstance(target, int) and limit and target >= limit:
            raise SettingsError(f"--target {target} lies past the limit of {limit} tokens.")
        if self.settings.drop == "special" and target in ("first", "last", 0):
            (pieces,) = self._encode([Record("a")])
            started = self.settings.start_token and target != "last"
            if started or pieces.special_tokens_mask[-1 if target == "last" else 0]:
                raise SettingsError(
                    f"With {model}, --target {target} is a special token, which --drop special "
                    "removes; change either."
                )


@lru_cache(maxsize=2)
def _read_files(pin: Pin, chat: bool) -> tuple[Any, ModelInfo]:
    info = read_info(pin)
    with loading(pin.model):
        return read_tokenizer(pin, chat), info


def _require_bare_pair(record: Record) -> Record:
    if not record.error and (record.label or record.versus):
        return record._replace(error="the model gives a similarity, and takes no label")
    if not (record.error or record.second):
        return record._replace(error="the model compares two texts, so it needs a pair")
    return record


def _halves(record: Record) -> tuple[str, str]:
    assert record.second
    return record.text[: record.second - 1], record.text[record.second :]


def _longest_input(encoded: Any) -> int:
    """An embedding model reads a pair's texts one at a time, so its limit is for each."""
    if isinstance(encoded, Apart):
        return max(map(encoded.type_ids.count, (0, 1)))
    return len(encoded)


def _spans(record: Record, pieces: Any) -> list[tuple[int, int] | None]:
    text, spans, sequences = record.text, pieces.offsets, pieces.sequence_ids
    if shift := record.second:
        spans = [
            (a + shift, b + shift) if n else (a, b)
            for n, (a, b) in zip(sequences, spans, strict=True)
        ]
    return [
        None
        if sequence is None
        else trimmed(text, span)
        if text[span[0] : span[0] + 1].isspace()
        else span
        for sequence, span in zip(sequences, spans, strict=True)
    ]
