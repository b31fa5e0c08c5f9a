"""Greedy generation: always the likeliest token, whatever the model's sampling settings.

Prompts are answered in groups, yet each gets the answer that it would get alone. Rounding in a
group moves the logits slightly, so a prompt whose two best logits nearly tie is answered again
alone. A probe finds out whether the model's logits survive grouping and padding at all.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.devices import is_out_of_memory
from attnflow.attention.explaining.decoding import Decoding
from attnflow.attention.tokenizing.next_words import Span, trimmed
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.halt import check_halt
from attnflow.core.text.answers import answer_of
from attnflow.core.text.records import Answer, Encoding
from attnflow.errors import SentenceError

# Two logits nearly tie if they differ by less than this share of the largest logit's size.
_NEAR_TIE = 5e-5
# A group's tokens bound its KV cache, and its pairs of query and key bound a layer's attention.
_GROUP_TOKENS, _GROUP_PAIRS = 8192, 2048**2
_UNDECIDED = -1


class GreedyWriter:
    """`start` begins decoding some prompts. `probe` is a made-up prompt, or None if the model's
    precision is too low for groups: in 16 bits, most answers have a near tie.
    """

    def __init__(
        self,
        start: Callable[[Sequence[Encoding]], Decoding],
        probe: Encoding | None,
        rope_switch: int | None,
    ) -> None:
        self._start, self._probe, self._rope_switch = start, probe, rope_switch or 0

    def write(
        self, prompts: Sequence[Encoding], most: int, stops: Collection[int]
    ) -> list[list[int]]:
        """The ids that follow each prompt, with any stop token."""
        written: dict[int, list[int]] = {}
        for group in self._groups([len(prompt) for prompt in prompts], most):
            found = self._write_within_memory([prompts[n] for n in group], most, stops)
            for n, ids in zip(group, found, strict=True):
                if ids[-1] == _UNDECIDED and len(group) > 1:
                    (ids,) = self._write_group([prompts[n]], most, stops)
                if ids[-1] == _UNDECIDED:
                    raise SentenceError("the model's output is NaN or infinite")
                written[n] = ids
        return [written[n] for n in range(len(prompts))]

    def _write_within_memory(
        self, prompts: Sequence[Encoding], most: int, stops: Collection[int]
    ) -> list[list[int]]:
        """Halve a group until it fits."""
        try:
            return self._write_group(prompts, most, stops)
        except Exception as error:
            if len(prompts) == 1 or not is_out_of_memory(error):
                raise
        # Outside `except`, the traceback no longer keeps the tensors alive.
        halves = prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]
        return [ids for half in halves for ids in self._write_within_memory(half, most, stops)]

    def _write_group(
        self, prompts: Sequence[Encoding], most: int, stops: Collection[int]
    ) -> list[list[int]]:
        decoding, ends = self._start(prompts), {*stops, _UNDECIDED}
        written: list[list[int]] = [[] for _ in prompts]
        unfinished = written
        for _ in range(most):
            check_halt()
            ids = _likeliest(decoding.next_logits(), alone=len(prompts) == 1)
            for answer, id_ in zip(unfinished, ids.tolist(), strict=True):
                answer.append(id_)
            if not (rows := [n for n, answer in enumerate(unfinished) if answer[-1] not in ends]):
                break
            decoding.append(ids)
            if len(rows) < len(unfinished):
                decoding.keep(torch.tensor(rows))
                unfinished = [unfinished[n] for n in rows]
        return written

    def _groups(self, lengths: Sequence[int], most: int) -> Iterator[list[int]]:
        group: list[int] = []
        for n in sorted(range(len(lengths)), key=lengths.__getitem__):
            rows, width = len(group) + 1, lengths[n]
            full = rows * (width + most) > _GROUP_TOKENS or rows * width**2 > _GROUP_PAIRS
            if group and (full or not self._may_join(lengths[group[0]], width, most)):
                yield group
                group = []
            group.append(n)
        yield from filter(None, [group])

    def _may_join(self, shortest: int, longest: int, most: int) -> bool:
        if shortest == longest:
            return self._can_group
        # LongRoPE chooses every row's frequencies by the highest position in the group.
        return not shortest <= self._rope_switch < longest + most - 1 and self._can_pad

    @cached_property
    def _can_group(self) -> bool:
        return self._probe is not None and self._is_unchanged(
            self._probe, beside=_with_other_ids(self._probe)
        )

    @cached_property
    def _can_pad(self) -> bool:
        return self._probe is not None and self._is_unchanged(
            self._probe, beside=np.concatenate([self._probe[:2], _with_other_ids(self._probe)])
        )

    def _is_unchanged(self, prompt: Encoding, beside: Encoding) -> bool:
        """Whether a prompt's logits are the same in a group, also after the other row has left."""
        alone = self._start([prompt])
        try:
            together = self._start([beside, prompt])
            for rows in ([0, 1], [1], [0]):
                found, expected = together.next_logits(), alone.next_logits()
                if not (found[-1] - expected).abs().max() <= _tie_margin(expected) / 4:
                    return False
                ids = expected.argmax(-1)
                alone.append(ids)
                together.append(ids.expand(len(found)))
                together.keep(torch.tensor(rows))
        except Exception as error:
            if is_out_of_memory(error):  # That says nothing about the model, so try again later.
                raise
            return False
        return True


def _with_other_ids(prompt: Encoding) -> Encoding:
    other = prompt.copy()
    other["id"] = prompt["id"][::-1]
    return other


def _likeliest(logits: Tensor, *, alone: bool) -> Tensor:
    """Each row's best id. `_UNDECIDED` stands for NaN, infinity, or a near tie in a group."""
    best, ids = logits.max(-1)
    decided = best.isfinite()
    if not alone:
        decided &= best - logits.topk(2).values[:, 1] > _tie_margin(logits)
    return ids.where(decided, _UNDECIDED)


def _tie_margin(logits: Tensor) -> Tensor:
    return _NEAR_TIE * logits.abs().amax(-1)


def as_answer(ids: list[int], token_texts: TokenTexts, stops: Collection[int]) -> Answer:
    """The stop token is left out of the answer, unless the model generated nothing else."""
    if ids[-1] in stops:
        if len(ids) == 1:
            return answer_of("", ids, [token_texts.name(ids[0])], [None])
        ids = ids[:-1]
    text, start = token_texts.join(ids), 0
    spans: list[Span] = []
    for count, id_ in enumerate(ids, 1):
        so_far = token_texts.join(ids[:count])
        end = start
        while end < len(text) and so_far[end : end + 1] == text[end]:
            end += 1
        # A token that ends inside a multi-byte character spans the whole character.
        unfinished = token_texts[id_] is None and end < min(len(so_far), len(text))
        spans.append(trimmed(text, (start, end + unfinished)))
        start = end
    tokens = [
        token_texts[id_] or text[a:b] or token_texts.name(id_)
        for id_, (a, b) in zip(ids, spans, strict=True)
    ]
    return answer_of(text, ids, tokens, [*spans])
