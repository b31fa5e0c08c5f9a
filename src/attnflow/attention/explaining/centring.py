"""A language model's output matrix with its mean row subtracted, for precise gradients.

A softmax ignores what all logits share, so the probabilities and the true gradients stay the same.
But GPT-2's logits all lie near -100, and in float32 that shared part does not cancel out of a
backward pass through the whole vocabulary: it leaves errors of 0.02 in a score of 4.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

_TRIAL_SHIFT = 20.0


class CentredHead:
    """Keeps a centred copy, since the output matrix is often tied to the embeddings."""

    def __init__(self, head: nn.Linear) -> None:
        self._head = head
        self._weight = head.weight - head.weight.mean(0)
        self._bias = None if head.bias is None else head.bias - head.bias.mean()

    @classmethod
    def of(cls, head: Any, logits: Callable[[], Tensor]) -> Self | None:
        """None if shifting the logits changes the probabilities, as under Gemma's soft cap."""
        if type(head) is not nn.Linear or head.weight.dtype != torch.float32:
            return None
        expected = logits().log_softmax(-1)
        with head.register_forward_hook(lambda module, inputs, output: output + _TRIAL_SHIFT):
            shifted = logits().log_softmax(-1)
        return cls(head) if torch.allclose(shifted, expected, rtol=0, atol=1e-2) else None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        states: list[Tensor] = []

        def take_states(module: Any, inputs: Any) -> Any:
            states.append(inputs[0])
            return inputs[0][:0].detach()  # No rows, so the original matrix does no work.

        def give_logits(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return nn.functional.linear(states.pop().to(output.device), self._weight, self._bias)

        with (
            self._head.register_forward_pre_hook(take_states),
            self._head.register_forward_hook(give_logits),
        ):
            yield
