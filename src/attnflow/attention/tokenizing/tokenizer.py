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
from attnflow.attention.checkpoints.task import EXTRACTIVE_QA, SIMILARITY, TAGGER
from attnflow.attention.tokenizing.chat import Chat
from attnflow.attention.tokenizing.labels import Labels
from attnflow.attention.tokenizing.languages import set_languages
from attnflow.attention.tokenizing.marking import Marker
from attnflow.attention.tokenizing.next_words import trimmed
from attnflow.attention.tokenizing.offsets import with_offsets
from attnflow.attention.tokenizing.pairs import Apart
from attnflow.attention.tokenizing.prompts import Prompts, too_long
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.network import first_token
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import TEMPLATE
from attnflow.core.text.records import TOKEN, Encoding, Record, Tokenized
from attnflow.core.text.spans import with_spans
from attnflow.errors import ModelError, SentenceError, SettingsError

log = logging.getLogger(__name__)

_LONGEST_BY_DEFAULT, _LONGEST_PROMPT_BY_DEFAULT = 512, 2048
_LONGEST_DOCUMENT = 1 << 17  # Between spans, for a model that states no limit.


class Tokenizer:
    """A model's tokenizer, bound to settings that it has checked and completed."""

    def __init__(
        self, backend: Any, info: ModelInfo, settings: Settings, generation: Generation
    ) -> None:
        self.info = info = info.under(settings)
        self._languages = set_languages(backend, settings, generation, info.start_id)
        self._backend = backend = with_offsets(self._languages.backend, settings.model)
        if len(backend) <= len(backend.all_special_ids) + 1:
            raise ModelError(
                f"{settings.model} has no tokenizer files; save them there with "
                "tokenizer.save_pretrained."
            )
        self._token_texts = TokenTexts(backend)
        self._task = info.task if settings.weighting.explains and not settings.answers else None
        self.embeds = self._task is not None and self._task.kind == SIMILARITY
        self._has_segments = self.embeds or "token_type_ids" in backend.model_input_names
        self._chat = Chat(backend, settings) if settings.chat else None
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
        self._start = _start_id(backend, generation, settings) if settings.start_token else None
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
        if settings.dtype == "float16" and settings.drop != "none":
            log.warning(
                "float16 rounds attention below 3e-8 to 0, and that may be all that --drop leaves "
                "of a row; --dtype bfloat16 keeps it."
            )

    @classmethod
    def load(cls, pin: Pin, settings: Settings) -> Self:
        # A folder's hash leaves out its template, which may have changed since it was last read.
        read = _read_files.__wrapped__ if settings.chat and pin.is_folder else _read_files
        backend, info = read(pin, settings.chat)
        generation = read_generation(pin) if settings.answers or settings.start_token else {}
        return cls(backend, info, pin.record_in(settings), generation)

    @property
    def needs_pairs(self) -> bool:
        return self._task is not None and self._task.kind == EXTRACTIVE_QA

    def token_names(self, encoding: Encoding) -> list[str]:
        return [*map(self._token_texts.name, encoding["id"].tolist())]

    def tokenize(self, records: Sequence[Record]) -> list[Tokenized]:
        if self.embeds:
            records = [*map(_require_bare_pair, records)]
        plain = [record for record in records if not (record.error or self._chat)]
        encoded, found = iter(self._encode(plain)), []
        for record in records:
            try:
                if record.error:
                    raise SentenceError(record.error)
                pieces = self._tokenize_one(record, next(encoded, None))
                if (kind := self.settings.spans) and not pieces.error:
                    pieces = with_spans(record, pieces, kind, answers=self.settings.answers)
                found.append(pieces)
            except SentenceError as error:
                found.append(Tokenized(np.zeros(0, TOKEN), [], [], [], [], False, str(error)))
        return found

    def _encode(self, records: Sequence[Record], limit: int | None = None) -> list[Any]:
        if not records:
            return []
        texts = [
            (r.text[: r.second - 1], r.text[r.second :]) if r.second else r.text for r in records
        ]
        if self.embeds:
            texts = [text for pair in texts for text in pair]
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
        found = list(encoded.encodings)
        return [*map(Apart.join, found[::2], found[1::2])] if self.embeds else found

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
            if len(prefix) + len(ids) > limit and not self._prompts:
                if record.second and limit < self._n_added(self.settings, pair=True) + 2:
                    raise SentenceError("--max-tokens leaves no room for a pair")
                (encoded,) = self._encode([record], limit - len(prefix))
                ids, spans = encoded.ids, _spans(record, encoded)
            segments = encoded.type_ids if self._has_segments else None
            if prefix:
                ids, spans, whole = prefix + ids, [None, *spans], [None, *whole]
                segments = segments and [0, *segments]
            found = self._marker.mark(record, ids, segments, spans, whole)
        if found.error:
            return found
        if self._prompts:
            return self._prompts.complete(record, found, read, gap)
        return self._with_objective(record, found)

    def _prefix(self, ids: list[int], spans: list[Any]) -> list[int]:
        """A token to put before these: Marian's target language, or a decoder's start token."""
        if not (ids and self.info.causal):
            return self._languages.prefix(ids[0]) if ids else []
        if spans[0] is None or ids[0] in self._marker.special_ids:
            return []
        if self._start is None:
            first_token.warn_once(self.settings, first_token.FIRST_TOKEN_IS_A_WORD)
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
        return int(added or settings.start_token)

    def _limit(self, settings: Settings) -> int:
        wanted, positions = settings.max_tokens, self.info.positions
        if wanted is None:
            uncut = settings.chat or settings.answers
            longest = _LONGEST_PROMPT_BY_DEFAULT if uncut else _LONGEST_BY_DEFAULT
            longest = (positions or _LONGEST_DOCUMENT) if settings.pooled else longest
            longest = (self._task and self._task.longest) or longest
            limit = min(longest, self._backend.model_max_length)
            return int(min(limit, positions or limit))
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


def _start_id(backend: Any, generation: Generation, settings: Settings) -> int:
    """The start token, or else the end token: such a model saw texts begin after one."""
    for id_ in (backend.bos_token_id, generation.get("bos_token_id"), backend.eos_token_id):
        if id_ is not None:
            return int(id_)
    raise SettingsError(f"{settings.model} has no start or end token; leave out --start-token.")


def _require_bare_pair(record: Record) -> Record:
    if not record.error and (record.label or record.versus):
        return record._replace(error="the model gives a similarity, and takes no label")
    if not (record.error or record.second):
        return record._replace(error="the model compares two texts, so it needs a pair")
    return record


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
