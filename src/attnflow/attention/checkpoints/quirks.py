"""Features of some architectures and checkpoints that a flow has to allow for."""

from typing import Any

from attnflow.errors import SentenceError

SINKS_CAVEAT = (
    "Its heads have learned attention sinks, which take a part of each query's attention and "
    "belong to no token. So a row of attention sums to less than 1, and flows are smaller."
)


def text_config(config: Any) -> Any:
    """Of a multimodal model, the part that describes its language model."""
    return getattr(config, "text_config", None) or config


def has_sinks(stack: Any) -> bool:
    """Whether the attention softmax has a learned sink beside the keys, as in GPT-OSS."""
    return any("sink" in name for name, _ in stack.named_parameters())


def rope_switch(config: Any) -> int | None:
    """The input length above which LongRoPE uses other rotary frequencies at all positions."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # Some models have parameters for each kind of layer.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


def check_one_rope(switch: int | None, n_text: int, n_added: int) -> None:
    """Refuse a text whose answer or label crosses `rope_switch`: one pass must run both."""
    if switch and n_text <= switch < n_text + n_added:
        raise SentenceError(
            f"the model changes its position encoding (LongRoPE) above {switch:,} tokens, which "
            f"its {n_text:,} tokens pass with the {n_added:,} to explain; shorten either"
        )
