"""A model's generation_config.json: its stop tokens, and the settings that attnflow ignores."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from attnflow.attention.checkpoints.hub import Pin, loading

log = logging.getLogger(__name__)

Generation = Mapping[str, Any]  # A model's generation_config.json.
# The settings by which transformers' `generate` departs from the likeliest token even with
# `do_sample=False`, each with the value that does nothing.
_NON_GREEDY = {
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
            return GenerationConfig.from_pretrained(files.model, **files.arguments()).to_dict()
        except OSError:
            return PreTrainedConfig.get_config_dict(files.model, **files.arguments())[0]


def generation_of(network: Any) -> Generation:
    return (getattr(network, "generation_config", None) or network.config).to_dict()  # type: ignore[no-any-return]


def stop_ids(generation: Generation, tokenizer: Any) -> tuple[int, ...]:
    listed = generation.get("eos_token_id")
    ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return tuple(sorted(ids - {None}))


def warn_if_not_greedy(generation: Generation, opening: Sequence[int], model: str) -> None:
    """Warn of settings that attnflow ignores. `opening` is a seq2seq decoder's start tokens."""
    names = [name for name, off in _NON_GREEDY.items() if generation.get(name) not in (None, off)]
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
