"""Greedy generation, by transformers' `generate`: always the likeliest token.

Prompts are answered in groups. Rounding in a group moves the logits slightly, so in float32 a
prompt whose two best logits nearly tie is answered again alone, and no answer depends on its group.
In 16 bits most answers have such a tie, and are left as their group wrote them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from attnflow.attention.devices import is_out_of_memory, may_fail
from attnflow.attention.explaining.widening import widened
from attnflow.attention.forward.inputs import TextInputs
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
_PROBE_STEPS = 3


class _Written(NamedTuple):
    ids: list[int]  # With any stop token.
    is_finite: bool  # Whether the best logit of every step was.
    has_near_tie: bool


class GreedyWriter:
    def __init__(
        self, network: Any, inputs: TextInputs, dtype: torch.dtype, rope_switch: int | None
    ) -> None:
        self._network, self._inputs = network, inputs
        self._is_float32, self._rope_switch = dtype == torch.float32, rope_switch or 0

    def write(
        self, prompts: Sequence[Encoding], most: int, stops: Collection[int]
    ) -> list[list[int]]:
        """The ids that follow each prompt, with any stop token."""
        answers: dict[int, list[int]] = {}
        for group in self._groups([len(prompt) for prompt in prompts], most):
            found = self._write_within_memory([prompts[n] for n in group], most, stops)
            for n, written in zip(group, found, strict=True):
                is_doubtful = not written.is_finite or (written.has_near_tie and self._is_float32)
                if is_doubtful and len(group) > 1:
                    (written,) = self._write_group([prompts[n]], most, stops)
                if not written.is_finite:
                    raise SentenceError("the model's output is NaN or infinite")
                answers[n] = written.ids
        return [answers[n] for n in range(len(prompts))]

    def _write_within_memory(
        self, prompts: Sequence[Encoding], most: int, stops: Collection[int]
    ) -> list[_Written]:
        """Halve a group until it fits."""
        try:
            return self._write_group(prompts, most, stops)
        except Exception as error:
            if len(prompts) == 1 or not is_out_of_memory(error):
                raise
        # Outside `except`, the traceback no longer keeps the tensors alive.
        halves = prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]
        return [each for half in halves for each in self._write_within_memory(half, most, stops)]

    def _write_group(
        self, prompts: Sequence[Encoding], most: int, stops: Collection[int]
    ) -> list[_Written]:
        finite_steps: list[Tensor] = []
        tied_steps: list[Tensor] = []

        def watch(logits: Tensor) -> None:
            best, second = logits.topk(2).values.unbind(-1)
            finite_steps.append(best.isfinite())
            tied_steps.append(best - second <= _tie_margin(logits))

        rows = self._generate(prompts, most, stops, watch).tolist()
        finite, tied = torch.stack(finite_steps, 1).cpu(), torch.stack(tied_steps, 1).cpu()
        written = []
        for row, ids in enumerate(rows):  # A row goes on, as padding, until the last has stopped.
            end = next((n for n, id_ in enumerate(ids, 1) if id_ in stops), len(ids))
            is_finite, has_near_tie = finite[row, :end].all(), tied[row, :end].any()
            written.append(_Written(ids[:end], bool(is_finite), bool(has_near_tie)))
        return written

    def _generate(
        self,
        prompts: Sequence[Encoding],
        most: int,
        stops: Collection[int],
        watch: Callable[[Tensor], None],
    ) -> Tensor:
        """The new ids, as (row, step). `watch` sees each step's logits, as (row, vocabulary)."""

        def each_step(ids: Tensor, logits: Tensor) -> Tensor:
            check_halt()
            watch(logits)
            return logits

        inputs = self._inputs.of_prompts(prompts)
        given = inputs.get("decoder_input_ids", inputs["input_ids"])
        greedy = GenerationConfig(  # type: ignore[no-untyped-call]
            max_new_tokens=most,
            eos_token_id=list(stops) or None,
            pad_token_id=0,
            decoder_start_token_id=int(given[0, 0]),  # Or it would put another in front.
        )
        with ExitStack() as stack:
            stack.enter_context(_without_own_config(self._network))
            if len(prompts) == 1 and "image_grid_thw" not in inputs:  # Qwen-VL needs its own.
                stack.enter_context(
                    self._network.register_forward_pre_hook(_own_positions, with_kwargs=True)
                )
            ids: Tensor = self._network.generate(
                **inputs, generation_config=greedy, logits_processor=[each_step]
            )
        return ids[:, given.shape[1] :]

    def _groups(self, lengths: Sequence[int], most: int) -> Iterator[list[int]]:
        group: list[int] = []
        for n in sorted(range(len(lengths)), key=lengths.__getitem__):
            rows, width = len(group) + 1, lengths[n]
            full = rows * (width + most) > _GROUP_TOKENS or rows * width**2 > _GROUP_PAIRS
            if group and (full or not self._may_join(lengths[group[0]], width, most)):
                yield group
                group = []
            group.append(n)
        if group:
            yield group

    def _may_join(self, shortest: int, longest: int, most: int) -> bool:
        # LongRoPE chooses every row's frequencies by the highest position in the group.
        if shortest < longest and shortest <= self._rope_switch < longest + most - 1:
            return False
        return self._can_group

    @cached_property
    def _can_group(self) -> bool:
        """Whether a prompt's logits stay the same beside a longer one. Some models take no account
        of padding, or number their tokens in a way of their own, and `generate` does not say so.
        """
        prompt = self._inputs.made_up(4)
        longer = np.concatenate([prompt[:2], prompt])
        longer["id"] = longer["id"][::-1].copy()
        alone: list[Tensor] = []
        together: list[Tensor] = []
        # 16-bit rounding would hide a fault.
        with may_fail(), nullcontext() if self._is_float32 else widened():
            self._generate([prompt], _PROBE_STEPS, (), alone.append)
            self._generate([longer, prompt], _PROBE_STEPS, (), together.append)
            expected, found = torch.stack(alone)[:, 0], torch.stack(together)[:, 1]
            return bool(((found - expected).abs().amax(-1) <= _tie_margin(expected) / 4).all())
        return False


@contextmanager
def _without_own_config(network: Any) -> Iterator[None]:
    """`generate` takes whatever it is not told from the checkpoint's generation config, such as a
    repetition penalty. The tokens would then not be those that the explained logits favour.
    """
    own, network.generation_config = network.generation_config, GenerationConfig()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        network.generation_config = own


def _own_positions(
    network: torch.nn.Module, given: tuple[object, ...], named: dict[str, object]
) -> None:
    """Let the model number its tokens, as it does when the answer is explained. `generate` counts
    from 0, and RoBERTa from 2.
    """
    named.pop("position_ids", None)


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
