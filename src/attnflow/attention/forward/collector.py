"""Reducing a pass's weights to what a run keeps, a layer at a time, on the device."""

from collections.abc import Sequence

import torch

from attnflow.core.network.layout import Layout
from attnflow.core.options.values import MEAN_HEAD
from attnflow.core.text.records import Encoding
from attnflow.errors import SentenceError


class Collector:
    """Fills `out`, which has a row for each of `heads`, for the sentences of one pass."""

    def __init__(
        self, out: torch.Tensor, encodings: Sequence[Encoding], heads: Sequence[int], layout: Layout
    ) -> None:
        self._heads, self._device, self._layout = list(heads), out.device, layout
        self._blocks = [
            (rows, len(encodings[rows.start]), block)
            for rows, block in layout.blocks(out, encodings)
        ]
        longest = len(encodings[-1])
        # A shorter sentence's triangle is the start of a longer one's.
        self._triangle = (
            torch.tril_indices(longest, longest, device=out.device) if layout.triangular else None
        )
        self._missing = set(range(layout.n_layers))
        self._missing_residuals = set(self._missing if layout.conserved else ())
        # Whether a decoder attends to later tokens. Reading this would wait for the GPU.
        self.looks_ahead = torch.zeros((), dtype=torch.bool, device=out.device)

    def add(self, layer: int, weights: torch.Tensor, start: int = 0) -> None:
        """`weights` is float32 (sentence, head, query, key), padded on the right."""
        assert start == 0, "Only a network of spans takes its queries in blocks."
        chosen = self._choose(weights).to(self._device).transpose(0, 1)
        for rows, length, block in self._blocks:
            squares, place = chosen[:, rows, :length, :length], block[:, :, layer]
            place = place[..., : self._layout.n_pairs(length)]
            if self._triangle is None:
                place.unflatten(-1, (length, length)).copy_(squares)
                continue
            queries, keys = self._triangle[:, : place.shape[-1]]
            place.copy_(squares[..., queries, keys])
            # NaN does not count here: it fills its whole row, and so fails its sentence alone.
            self.looks_ahead |= (squares.triu(1).abs_() > 0).any()
        self._missing.remove(layer)

    def add_residuals(self, layer: int, residuals: torch.Tensor) -> None:
        """For relevance, store the residual stream's part: (sentence, position)."""
        for rows, length, block in self._blocks:
            block[:, :, layer, -length:].copy_(residuals[rows, :length])
        self._missing_residuals.remove(layer)

    def add_norms(self, norms: torch.Tensor) -> None:
        """(sentence, position)"""
        for rows, length, block in self._blocks:
            self._layout.norms(block, length).copy_(norms[rows, None, :length])

    def check(self) -> None:
        if missing := self._missing | self._missing_residuals:
            raise SentenceError(f"the model gave no weights for layer {min(missing)}")

    def _choose(self, weights: torch.Tensor) -> torch.Tensor:
        if self._heads == [MEAN_HEAD]:
            return (torch.sum if self._layout.conserved else torch.mean)(weights, 1, keepdim=True)
        return weights if self._heads == [*range(weights.shape[1])] else weights[:, self._heads]
