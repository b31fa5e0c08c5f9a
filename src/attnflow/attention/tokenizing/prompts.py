"""Prompts, and the answers that are given for them."""

from typing import Any

import numpy as np

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.checkpoints.quirks import check_one_rope
from attnflow.attention.tokenizing.next_words import following, space_between
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import answer_of, answered
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import TOKEN, Answer, Record, Tokenized
from attnflow.errors import SentenceError
from attnflow.helpers.text import count


class Prompts:
    def __init__(
        self, backend: Any, info: ModelInfo, settings: Settings, opening: list[int] | None
    ) -> None:
        self._backend, self._settings, self._info = backend, settings, info
        self._token_texts = TokenTexts(backend)
        # GPT-2's unknown token is its end-of-text token, and it has a token for every text.
        self._unknown = (
            None if backend.unk_token_id == backend.eos_token_id else backend.unk_token_id
        )
        self.opening = opening or []  # What an encoder-decoder's decoder reads before the answer.
        if info.encoder_layers and not opening:
            (pieces,) = backend(text_target=["a"]).encodings
            self.opening = [info.start_id, *pieces.ids[: pieces.sequence_ids.index(0)]]

    def complete(
        self, record: Record, prompt: Tokenized, before: str, gap: str | None
    ) -> Tokenized:
        """Check that the answer fits, and append it if it is given. `before` is the prompt's text
        as the model reads it, and `gap` the whitespace that a chat template puts after that.
        """
        if not (self.opening or self._settings.chat or prompt.spans[-1]):
            raise SentenceError(
                f"the tokenizer ends it with {prompt.tokens[-1]}, which the answer would follow; "
                "give --no-special-tokens"
            )
        if self._settings.generate:
            self.check_room(len(prompt.tokens), self._settings.generate)
            return self._with_opening(prompt)
        if not (text := record.answer or self._settings.answer):
            raise SentenceError("it has no answer; give one, or --generate N")
        if self._takes_the_last_space(prompt, before, text):
            prompt, before, gap = _without_last_token(prompt), before[:-1], " "
        prompt = self._with_opening(prompt)
        answer = self._answer(before, gap, text.strip() if self._settings.chat else text)
        self.check_room(len(prompt.tokens) - len(self.opening), len(answer.ids))
        return answered(prompt, answer)

    def check_room(self, n_prompt: int, n_answer: int) -> None:
        """Raise if too long. An encoder-decoder's limit applies to each side separately."""
        length = (
            max(n_prompt, len(self.opening) + n_answer) if self.opening else n_prompt + n_answer
        )
        if length > (limit := self._settings.max_tokens or length):
            size = f"its prompt has {count(n_prompt, 'token')} and its answer {n_answer:,}"
            raise too_long(size, length, limit, self._info.positions)
        check_one_rope(self._info.rope_switch, n_prompt, n_answer)

    def _takes_the_last_space(self, prompt: Tokenized, before: str, answer: str) -> bool:
        """Whether a prompt such as "Answer: " loses its last token, a space, to the answer."""
        if self.opening or not before.endswith(" ") or prompt.tokens[-1] != " ":
            return False
        texts = [before, before + answer]
        alone, whole = self._backend(texts, add_special_tokens=False, verbose=False).encodings
        return bool(whole.ids[: len(alone)] != alone.ids)

    def _with_opening(self, prompt: Tokenized) -> Tokenized:
        opening = np.zeros(len(self.opening), TOKEN)
        opening["id"] = self.opening
        opening["special"] = opening["kept"] = opening["decoded"] = True
        encoding, nowhere = np.concatenate([prompt.encoding, opening]), [None] * len(opening)
        encoding["kept"][-1] = encoding["target"][-1] = True  # It predicts the first token.
        owners = [*prompt.word_indices, *nowhere]
        return prompt._replace(
            encoding=encoding,
            tokens=[*prompt.tokens, *map(self._token_texts.name, self.opening)],
            spans=[*prompt.spans, *nowhere],
            word_indices=owners,
            objective=Objective(words=tuple(owners)),
        )

    def _answer(self, before: str, gap: str | None, text: str) -> Answer:
        if self.opening:
            ids, spans = following(self._encode_target, "", "", text)
        else:
            gap = space_between(before, text) if gap is None else gap
            ids, spans = following(self._backend, before, gap, text)
        if not ids:
            raise SentenceError("the tokenizer finds no token in its answer")
        if self._unknown in ids:  # Its unknown token would be explained, under that text's name.
            start, end = spans[ids.index(self._unknown)]
            raise SentenceError(
                f"the model has no token for {text[start:end]!r} in its answer; replace that"
            )
        tokens = [
            self._token_texts[id_] or text[a:b] for id_, (a, b) in zip(ids, spans, strict=True)
        ]
        return answer_of(text, ids, tokens, [*spans])

    def _encode_target(self, texts: list[str], **options: Any) -> Any:
        return self._backend(text_target=texts, **options)


def _without_last_token(prompt: Tokenized) -> Tokenized:
    names = ("encoding", "tokens", "spans", "word_indices", "roles")
    return prompt._replace(**{name: getattr(prompt, name)[:-1] for name in names})


def too_long(size: str, length: int, limit: int, positions: int | None) -> SentenceError:
    """A prompt is never truncated, because its question may be at either end."""
    fix = f"give --max-tokens {length}"
    if positions and length > positions:
        fix = "shorten it, or any answer"
    return SentenceError(f"{size}, which is over the limit of {limit:,}, and is never cut; {fix}")
