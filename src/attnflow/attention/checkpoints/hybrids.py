"""Models in which some layers mix tokens by other means: convolution, recurrence, a state space."""

from typing import Any

# transformers' layer types without an attention matrix. `Model` refuses a model that disagrees.
_NO_MATRIX = {"linear_attention", "conv", "mamba", "recurrent", "mlp", "moe"}


def attention_layers(config: Any) -> tuple[int, ...]:
    """The layers that have a T x T attention matrix."""
    return tuple(n for n, kind in enumerate(_layer_types(config)) if kind not in _NO_MATRIX)


def hybrid_caveat(config: Any) -> str | None:
    kinds, seen = _layer_types(config), attention_layers(config)
    if len(seen) < len(kinds):
        return (
            f"An attention matrix is in only {len(seen)} of its {len(kinds)} layers "
            f"({', '.join(map(str, seen))}), and those are numbered anew from 0 here. The flow "
            "cannot see what the others carry between tokens, so a cut need not be a bottleneck "
            "of the model."
        )
    if any(kind.startswith("hybrid") for kind in kinds):
        return (
            "Its layers also mix tokens beside their attention. The flow cannot see that, so a cut "
            "need not be a bottleneck of the model."
        )
    return None


def _layer_types(config: Any) -> list[str]:
    kinds = [*(getattr(config, "layer_types", None) or ())]
    return kinds if len(kinds) == config.num_hidden_layers else [""] * config.num_hidden_layers
