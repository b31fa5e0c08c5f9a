"""The defaults that keep a decoder's attention sink out of a text's words and out of its flows.

Most decoders park their spare attention on the first token, whatever it is. If that is a word, the
word takes nearly all the flow, and its relevance is understated. So a start token goes before it.
Under plain attention that token alone carries a flow of 1, and leaves the others almost none, so
it is also dropped from the network.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from attnflow.attention.checkpoints.generation_config import Generation
from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.tokenizing.chat import Chat
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Record
from attnflow.errors import SentenceError, SettingsError


def settle_sink(settings: Settings, info: ModelInfo, backend: Any, chat: Chat | None) -> Settings:
    """Fill in `start_token` and `drop`, where the user has left them open."""
    opens_itself = info.causal and _adds_a_first_token(settings, backend, chat)
    if settings.start_token is None:
        fixed = settings.chat or _is_trained_without(info) or not settings.special_tokens
        settings = replace(settings, start_token=info.causal and not (opens_itself or fixed))
    if settings.drop is None:
        has_sink = (opens_itself or settings.start_token) and info.parks_attention
        wanted = settings.weighting.explains or settings.target in ("first", 0)
        settings = replace(settings, drop="first" if has_sink and not wanted else "none")
    return settings


def _is_trained_without(info: ModelInfo) -> bool:
    """A language model has seen texts begin after a start or an end token. An embedding model or a
    fine-tuned head has seen only its tokenizer's tokens, and one more would change its prediction.
    """
    return info.embedder is not None or bool(info.task and not info.task.predicts_tokens)


def start_id(backend: Any, generation: Generation, model: str) -> int:
    """The start token, or else the end token: such a model saw texts begin after one."""
    for id_ in (backend.bos_token_id, generation.get("bos_token_id"), backend.eos_token_id):
        if id_ is not None:
            return int(id_)
    raise SettingsError(
        f"{model} has no start or end token to put before a text; give --no-start-token."
    )


def _adds_a_first_token(settings: Settings, backend: Any, chat: Chat | None) -> bool:
    """Whether the tokenizer or the chat template puts a token of its own before a text."""
    if chat:
        with suppress(SentenceError):
            _, _, _, spans, _ = chat.encode(Record("a"), answered=False)
            return spans[0] is None
        return True  # A template that wants more than one message has an opening too.
    (tokens,) = backend(["a"], add_special_tokens=settings.special_tokens).encodings
    return bool(tokens.sequence_ids[:1] == [None])
