"""Trying a model on made-up texts, to learn what it can do before any sentence is blamed."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from attnflow.attention.forward.inputs import Inputs
from attnflow.core.arrays import Floats
from attnflow.core.text.records import Encoding
from attnflow.errors import ModelError, first_line

_SHORT = 3  # tokens


def attend_alone_and_padded(
    attend: Callable[[Sequence[Encoding]], Floats],
    inputs: Inputs,
    model: str,
    device: torch.device,
) -> tuple[Floats, Floats]:
    """Every head's attention for a short text, alone and then in a pass with a longer one.

    Raises `ModelError` if the model does not run, or returns something other than attention.
    """
    tokens = inputs.made_up()
    short = tokens[:_SHORT] if inputs.pads else tokens
    try:
        alone = attend([short])
        together = attend([short, tokens]) if inputs.pads else alone
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"{model} does not run on {device}: {first_line(error)}. Choose another --model or "
            "--device."
        ) from error
    # No softmax gives such values, but a banded matrix that happens to be square might.
    if (alone < 0).any() or (alone.reshape(-1, len(short)).sum(-1) > 1.001).any():
        raise ModelError(
            f"{model} returns attention that is not a distribution; choose another --model."
        )
    return alone, together[:, : alone.shape[1]]


def is_same_attention(first: Floats, second: Floats, dtype: torch.dtype) -> bool:
    """Within the rounding of a model that computes in `dtype`."""
    return bool(np.allclose(first, second, rtol=0, atol=max(2e-5, 4 * torch.finfo(dtype).eps)))
