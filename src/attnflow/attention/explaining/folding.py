"""Folding blocks of weights between a pass's positions into whole layers between its tokens.

A prompt's image is one token, but hundreds of positions. Memory grows only in step with those.
"""

import torch
from torch import Tensor

from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.forward.blockwise import OnBlock


class Folder:
    def __init__(self, rows: PassInputs, take: OnBlock, *, averaging: bool = False) -> None:
        """A token's edges are the sums of its positions'. With `averaging`, as for attention, its
        row is the mean of theirs.
        """
        self._rows, self._take = rows, take
        self._queries = torch.eye(rows.length)[rows.positions]  # (row, position, token)
        self._keys = self._queries * rows.own[..., None]
        if averaging:
            self._queries = self._keys / self._keys.sum(1, keepdim=True)
        self._layer = torch.zeros(())

    def add(self, layer: int, weights: Tensor, start: int) -> None:
        """`weights` is (row, head, query, key). A layer's blocks come in order."""
        stop, n_keys = start + weights.shape[2], weights.shape[3]
        queries, keys = self._queries[:, None, start:stop], self._keys[:, None, :n_keys]
        folded = queries.to(weights).mT @ weights @ keys.to(weights)
        self._layer = self._layer + folded if start else folded
        if stop == self._rows.width:
            self._take(layer, self._layer.sum(0, keepdim=True), 0)  # The rows are one sentence's.
