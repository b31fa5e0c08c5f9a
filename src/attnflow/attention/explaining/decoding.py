"""Running a language model a token at a time, on several prompts, with a KV cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from attnflow.errors import SentenceError


class Decoding:
    """A decoder's prompts. `ids` and `mask` are (row, token), and padded on the left."""

    def __init__(self, network: Any, ids: Tensor, mask: Tensor | None) -> None:
        self._network, self._ids, self._mask = network, ids, mask
        self._caches: dict[str, Cache] = {}

    def next_logits(self) -> Tensor:
        """(row, vocabulary). Call `append` before calling this again."""
        found = self._network(**self._inputs(), **self._caches, use_cache=True, return_dict=True)
        # The cache's key differs between versions of transformers.
        self._caches = {name: part for name, part in found.items() if isinstance(part, Cache)}
        if not self._caches:
            raise SentenceError("the model has no KV cache to generate with; give it an answer")
        return found.logits[:, -1]  # type: ignore[no-any-return]

    def append(self, ids: Tensor) -> None:
        """Add one token to each row."""
        self._ids = ids[:, None].to(self._ids.device)

    def keep(self, rows: Tensor) -> None:
        """Drop all other rows."""
        rows = rows.to(self._ids.device)
        self._ids = self._ids[rows]
        self._mask = None if self._mask is None else self._mask[rows]
        for cache in self._caches.values():
            cache.reorder_cache(rows)  # type: ignore[arg-type]

    def _inputs(self) -> dict[str, Any]:
        if self._mask is None:
            return {"input_ids": self._ids}
        if self._caches:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -self._ids.shape[1] :]
        return {"input_ids": self._ids, "attention_mask": self._mask, "position_ids": positions}


class TwoSidedDecoding(Decoding):
    """An encoder-decoder's prompts. `ids` are the decoder's start tokens. `encoded` is the
    encoder's output, and `mask` belongs to its source texts, which are padded on the right.
    """

    def __init__(self, network: Any, ids: Tensor, mask: Tensor | None, encoded: Any) -> None:
        super().__init__(network, ids, mask)
        self._encoded = encoded

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        states = self._encoded.last_hidden_state
        self._encoded.last_hidden_state = states[rows.to(states.device)]

    def _inputs(self) -> dict[str, Any]:
        source = {"encoder_outputs": self._encoded, "attention_mask": self._mask}
        return {"decoder_input_ids": self._ids, **source}
