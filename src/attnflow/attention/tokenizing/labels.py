"""Turning a typed label into the class numbers, token ids or positions that it means."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.checkpoints.quirks import check_one_rope
from attnflow.attention.checkpoints.task import CAUSAL, EXTRACTIVE_QA, MASKED, Task
from attnflow.attention.tokenizing.next_words import as_written, following
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.network.predictors import predictors
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Choice, Ids, Objective, labels_in
from attnflow.core.text.records import Record, Tokenized
from attnflow.core.text.words import occurrences, tokens_of
from attnflow.errors import SentenceError, SettingsError

MOST_TOKENS = 32
MOST_LONG_WORDS = 32  # In one set. Each word of several tokens is another input to the model.
_LOOKS_LIKE_A_LIST = re.compile(r"""\[\s*(|['"].*|.*\w.*,.*)\]""", re.DOTALL)

# A record's token ids, and each one's span.
Encode = Callable[[Record], tuple[list[int], list[Any]]]


class Labels:
    def __init__(
        self,
        task: Task,
        settings: Settings,
        backend: Any,
        encode: Encode,
        unknown: int | None,
        info: ModelInfo,
    ) -> None:
        self._task, self._settings, self._encode = task, settings, encode
        self._backend, self._unknown, self._info = backend, unknown, info
        self._control = set(backend.all_special_tokens)
        self._token_texts = TokenTexts(backend)
        if settings.label_ids and not task.predicts_tokens:
            raise SettingsError(
                f"{settings.model} predicts no tokens, so its labels are no token ids; leave out "
                "--label-ids."
            )

    def objective(self, record: Record, pieces: Tokenized) -> Objective:
        typed = (record.label or self._settings.label, record.versus or self._settings.versus)
        positions = np.flatnonzero(predictors(pieces.encoding, self._settings)).tolist()
        context = _context(record, pieces) if self._task.kind == EXTRACTIVE_QA else ()
        label, versus = (
            self._any_of(name, record, pieces, positions) if name and positions else None
            for name in typed
        )
        if label and versus and not {*label.members}.isdisjoint(versus.members):
            relation = "share a member" if label.others or versus.others else "are the same"
            raise SentenceError(f"to the model, {label.name!r} and {versus.name!r} {relation}")
        if versus and not label and len(self._task.labels) == 1:
            raise SentenceError("the model has one output, and nothing to compare it with")
        return Objective(label, versus, context)

    def _any_of(
        self, typed: str, record: Record, pieces: Tokenized, positions: list[int]
    ) -> Choice:
        """One label, or a set of them."""
        names = labels_in(typed)
        if names == [typed] and _LOOKS_LIKE_A_LIST.fullmatch(typed):
            raise SentenceError(
                f"its label {typed[:60]!r} is no JSON list of labels; write a set as "
                """'["he", "him"]', with those quotes"""
            )
        choose = self._token if self._settings.label_ids else self._choice
        members: dict[Ids, Choice] = {}
        for name in names:
            choice = choose(name, record, pieces, positions)
            members.setdefault(choice.ids, choice)
        first, *others = members.values()
        if not others:
            return first
        self._check_set([*members])
        # A next word's probability includes that of the longer words that begin with its tokens.
        counted = [ids for ids in members if not any(ids[:n] in members for n in range(len(ids)))]
        name = " | ".join(each.name for each in members.values())
        written = "|".join(each.written or "" for each in members.values())
        return Choice(name, counted[0], first.written and written, tuple(counted[1:]))

    def _check_set(self, members: list[Ids]) -> None:
        if not self._task.exclusive:
            raise SentenceError(
                "the model's outputs are not the probabilities of one choice, so a set of them "
                "has no sum; give one label"
            )
        if len(members) == len(self._task.labels):
            raise SentenceError("its set holds all of the model's classes; leave one out")
        if self._task.kind == MASKED and len({*map(len, members)}) > 1:
            raise SentenceError(
                "the words of its set take different numbers of masks, so their probabilities "
                "cannot be added; choose words with equally many tokens"
            )
        n_long = sum(len(ids) > 1 for ids in members)
        if self._task.kind == CAUSAL and n_long > MOST_LONG_WORDS:
            raise SentenceError(
                f"a set has at most {MOST_LONG_WORDS} words of several tokens, not {n_long}"
            )

    def _token(self, typed: str, record: Record, pieces: Tokenized, positions: list[int]) -> Choice:
        """A label under --label-ids. pandas writes 5 as 5.0 in a column with gaps."""
        digits, n_tokens = re.fullmatch(r"\s*([0-9]{1,9})(\.0)?\s*", typed), len(self._backend)
        if not digits or (id_ := int(digits[1])) >= n_tokens:
            raise SentenceError(
                f"under --label-ids a label is a number from 0 to {n_tokens - 1:,}, not "
                f"{typed[:60]!r}"
            )
        name = self._token_texts.name(id_)
        if self._task.kind == CAUSAL:
            self._prefix(name, record, pieces, positions)  # It raises if no token can follow.
            return Choice(name, (id_,), self._token_texts.join([id_]))
        if len(positions) > 1:
            raise SentenceError(f"a token id fills one place, and it has {len(positions)}")
        return Choice(name, (id_,))

    def _choice(self, name: str, record: Record, pieces: Tokenized, positions: list[int]) -> Choice:
        name = name.rstrip() or name
        if self._task.labels:
            try:
                number = self._task.class_number(name.strip(), "its label")
            except SettingsError as error:
                raise SentenceError(str(error).rstrip(".")) from None
            count = 1 if self._task.pooled else len(positions)
            return Choice(self._task.labels[number], (number,) * count)
        if self._task.kind == EXTRACTIVE_QA:
            return Choice(name, _answer_span(name, record, pieces))
        written = None
        if self._task.kind == CAUSAL:
            before = self._prefix(name, record, pieces, positions)
            written = name if name in self._control else as_written(before, name)
            ids, _ = following(self._backend, before, "", written)
        else:
            ids = self._masked_word(name, record, pieces, positions)
        if not ids or (self._unknown in ids):
            raise SentenceError(f"the model has no token for {name[:60]!r}")
        if len(ids) > MOST_TOKENS:
            raise SentenceError(f"a label has at most {MOST_TOKENS} tokens, not {len(ids)}")
        room, n_added = self._info.positions, len(ids) - len(positions)
        if room and len(pieces.tokens) + n_added > room:
            raise SentenceError(f"with {name!r} it is longer than the model's {room} tokens")
        check_one_rope(self._info.rope_switch, len(pieces.tokens), n_added)
        return Choice(name, tuple(ids), written)

    def _prefix(self, word: str, record: Record, pieces: Tokenized, positions: list[int]) -> str:
        """The text that a next word follows."""
        if len(positions) > 1:
            raise SentenceError("its target has several tokens, and a next word follows one")
        spans = pieces.spans[: positions[0] + 1]
        if spans[-1] is None and self._settings.chat:
            return ""
        if spans[-1] is None and any(spans):
            raise SentenceError(
                f"the tokenizer ends it with {pieces.tokens[positions[0]]}, which {word!r} would "
                "follow; give --no-special-tokens"
            )
        return record.text[: spans[-1][1] if spans[-1] else 0]

    def _masked_word(
        self, word: str, record: Record, pieces: Tokenized, positions: list[int]
    ) -> list[int]:
        first, last = pieces.spans[positions[0]], pieces.spans[positions[-1]]
        if not (first and last) or positions[-1] - positions[0] >= len(positions):
            raise SentenceError("a label fills one gap, and it has several masks, or none")
        word = word.strip()
        text = record.text[: first[0]] + word + record.text[last[1] :]
        second = record.second
        if second and first[0] < second:
            second += len(text) - len(record.text)
        ids, spans = self._encode(Record(text, second=second))
        inside = tokens_of((first[0], first[0] + len(word)), spans, ())
        ids = [id_ for id_, is_in in zip(ids, inside, strict=True) if is_in]
        one_mask = len(positions) == 1 and pieces.encoding["mask"][positions[0]]
        if len(ids) != len(positions) and not one_mask:
            raise SentenceError(
                f"{word!r} has {len(ids)} tokens, for {len(positions)} places; use one mask"
            )
        return ids


def _context(record: Record, pieces: Tokenized) -> tuple[str | None, ...]:
    if not record.second:
        raise SentenceError("the model takes a question and a context; give the context as --pair")
    context: list[str | None] = []
    done = record.second
    for span in pieces.spans:
        if span and span[0] >= record.second:
            context.append(record.text[done : span[1]])
            done = max(done, span[1])
        else:
            context.append(None)
    if not any(context):
        raise SentenceError("no token of its context is left")
    return tuple(context)


def _answer_span(name: str, record: Record, pieces: Tokenized) -> tuple[int, int]:
    """An extractive answer's first and last token. It must occur in the context once."""
    places = occurrences(name.strip(), record.text, record.second or 0)
    if len(places) != 1:
        fix = "add a word beside it" if places else "only whole words match"
        raise SentenceError(
            f"{name[:60]!r} is in its context {len(places)} times, and an answer must be there "
            f"once; {fix}"
        )
    inside = np.flatnonzero(tokens_of(places[0], pieces.spans, ())).tolist()
    if max(span[1] for span in pieces.spans if span) < places[0][1] or not inside:
        raise SentenceError(f"it was cut short before the end of {name[:60]!r}")
    return inside[0], inside[-1]
