"""How many tokens a text may have, and what becomes of a longer one."""

from typing import Any

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.core.network.spec import NODE_KINDS
from attnflow.core.options.settings import Settings
from attnflow.errors import SentenceError

_LONGEST_BY_DEFAULT, _LONGEST_UNCUT_BY_DEFAULT = 512, 2048
_LONGEST_DOCUMENT = 1 << 17  # For a model that states no limit.


def own_limit(info: ModelInfo, backend: Any) -> int:
    """The most tokens that the model itself reads of a text."""
    stated = min(backend.model_max_length, _LONGEST_DOCUMENT)
    if info.embedder:
        return int(min(info.embedder.longest or stated, info.positions or _LONGEST_DOCUMENT))
    return int(info.positions or stated)


def default_limit(settings: Settings, info: ModelInfo, backend: Any) -> int:
    own = own_limit(info, backend)
    if settings.weighting.explains and info.embedder:
        return own if NODE_KINDS[settings.nodes].summed else min(own, _LONGEST_UNCUT_BY_DEFAULT)
    uncut = settings.chat or settings.answers or settings.weighting.explains
    longest = _LONGEST_UNCUT_BY_DEFAULT if uncut else _LONGEST_BY_DEFAULT
    longest = _LONGEST_DOCUMENT if NODE_KINDS[settings.nodes].summed else longest
    return int(min(longest, backend.model_max_length, info.positions or longest))


def cut_too_soon(n_tokens: int | None, limit: int, own: int) -> SentenceError:
    """For a text that --max-tokens cuts, although the model could read more of it."""
    size = f"{n_tokens:,} tokens" if n_tokens else "more tokens"
    if n_tokens and n_tokens > own:
        size += f", of which the model can read {own:,}"
    return SentenceError(
        f"it has {size}, and the prediction from its first {limit:,} is not the model's "
        f"prediction for it; give --max-tokens {min(n_tokens or own, own)}"
    )
