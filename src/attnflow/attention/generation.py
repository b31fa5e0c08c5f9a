"""Letting a model answer: always its likeliest token, whatever its own settings for sampling."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedConfig

from attnflow.attention.continuing import Span, trimmed
from attnflow.attention.hub import Pin, loading
from attnflow.attention.spelling import Spelling
from attnflow.core.answers import answer_of
from attnflow.core.halt import check_halt
from attnflow.core.records import Answer
from attnflow.errors import SentenceError

log = logging.getLogger(__name__)

Generation = Mapping[str, Any]  # A model's generation_config.json.
# The settings by which transformers' `generate` departs from the likeliest token even with
# `do_sample=False`, each with the value that does nothing.
_STEERING = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"], 0),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"], []),  # noqa: RUF024
    **dict.fromkeys(["sequence_bias", "exponential_decay_length_penalty", "stop_strings"], []),  # noqa: RUF024
    "min_new_tokens": 0,
}


def read_generation(pin: Pin) -> Generation:
    """As transformers reads it: older checkpoints keep these settings in config.json."""
    files = pin.base or pin
    with loading(files.model):
        try:
            return GenerationConfig.from_pretrained(
                files.model, revision=files.arguments()["revision"]
            ).to_dict()
        except OSError:
            return PreTrainedConfig.get_config_dict(files.model, **files.arguments())[0]


def generation_of(network: Any) -> Generation:
    """Of a model that is loaded."""
    return (getattr(network, "generation_config", None) or network.config).to_dict()  # type: ignore[no-any-return]


def stop_ids(generation: Generation, tokenizer: Any) -> tuple[int, ...]:
    listed = generation.get("eos_token_id")
    ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return tuple(sorted(ids - {None}))


def warn_of_steering(generation: Generation, opening: Sequence[int], model: str) -> None:
    """`opening` is what an encoder-decoder's decoder is given before its answer."""
    names = [name for name, idle in _STEERING.items() if generation.get(name) not in (None, idle)]
    if opening and generation.get("forced_bos_token_id") not in (None, *opening):
        names.append("forced_bos_token_id")
    if names:
        log.warning(
            "%s sets %s in its generation config. attnflow always takes the likeliest token, so "
            "its answer may differ from that of transformers' generate. To explain that one, give "
            "it as --answer or --answer-field.",
            model,
            " and ".join(names),
        )


def write_greedily(
    run: Callable[..., Any], ids: Tensor, most: int, stops: Collection[int]
) -> list[int]:
    """What follows `ids` (1, T), up to and with any stop. `run` takes the ids that are new."""
    written: list[int] = []
    cache: dict[str, Cache] = {}
    while len(written) < most and not (written and written[-1] in stops):
        check_halt()
        found = run(ids, **cache, use_cache=True, return_dict=True)
        best, ids = found.logits[:, -1].max(-1, keepdim=True)
        if not torch.isfinite(best):
            raise SentenceError("the model's output is NaN or infinite")
        written.append(int(ids))
        # Under the name that this version of transformers gives it.
        if not (cache := {name: part for name, part in found.items() if isinstance(part, Cache)}):
            raise SentenceError("the model keeps no cache to write with; give it an answer")
    return written


def as_answer(ids: list[int], spelling: Spelling, stops: Collection[int]) -> Answer:
    """The stop is no part of an answer, unless the model writes nothing else."""
    if ids[-1] in stops:
        if len(ids) == 1:
            return answer_of("", ids, [spelling.name(ids[0])], [None])
        ids = ids[:-1]
    text, start = spelling.join(ids), 0
    spans: list[Span] = []
    for count, id_ in enumerate(ids, 1):
        so_far = spelling.join(ids[:count])
        end = start
        while end < len(text) and so_far[end : end + 1] == text[end]:
            end += 1
        # A token that ends within a character has all of it.
        unfinished = spelling[id_] is None and end < min(len(so_far), len(text))
        spans.append(trimmed(text, (start, end + unfinished)))
        start = end
    tokens = [
        spelling[id_] or text[a:b] or spelling.name(id_)
        for id_, (a, b) in zip(ids, spans, strict=True)
    ]
    return answer_of(text, ids, tokens, [*spans])
