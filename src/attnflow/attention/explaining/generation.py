"""Greedy generation: always the likeliest token, whatever the model's sampling settings."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from attnflow.attention.tokenizing.next_words import Span, trimmed
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.halt import check_halt
from attnflow.core.text.answers import answer_of
from attnflow.core.text.records import Answer
from attnflow.errors import SentenceError


def write_greedily(
    run: Callable[..., Any], ids: Tensor, most: int, stops: Collection[int]
) -> list[int]:
    """The ids that follow `ids` (1, token), with any stop token. `run` gets only new ids."""
    written: list[int] = []
    cache: dict[str, Cache] = {}
    while len(written) < most and not (written and written[-1] in stops):
        check_halt()
        found = run(ids, **cache, use_cache=True, return_dict=True)
        best, ids = found.logits[:, -1].max(-1, keepdim=True)
        if not torch.isfinite(best):
            raise SentenceError("the model's output is NaN or infinite")
        written.append(int(ids))
        # The cache's key differs between versions of transformers.
        if not (cache := {name: part for name, part in found.items() if isinstance(part, Cache)}):
            raise SentenceError("the model has no KV cache to generate with; give it an answer")
    return written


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
