"""An encoder-decoder as one network.

Every level has the encoder's tokens, and then the decoder's. The encoder's layers come first. Then
each block of the decoder is two layers: its self-attention, and its cross-attention.
"""

from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Bools


class Sides(NamedTuple):
    """For each layer, whether its queries and its keys are the decoder's.

    >>> [side.astype(int).tolist() for side in Sides.of(6, encoder_layers=2)]
    [[0, 0, 1, 1, 1, 1], [0, 0, 1, 0, 1, 0]]
    """

    queries: Bools
    keys: Bools

    @classmethod
    def of(cls, n_layers: int, encoder_layers: int) -> Self:
        depth = np.arange(n_layers) - encoder_layers
        return cls(depth >= 0, (depth >= 0) & (depth % 2 == 0))

    @property
    def crossing(self) -> Bools:
        return np.asarray(self.queries != self.keys)

    def idle(self, decoded: Bools) -> Bools:
        """(..., layer, token): True where a token is not one of a layer's queries. `decoded` (...,
        token) marks the decoder's tokens.
        """
        return np.asarray(self.queries[:, None] != decoded[..., None, :])

    def edges(self, decoded: Bools) -> Bools:
        """(layer, query, key): the pairs that attention may join."""
        keys = self.keys[:, None] == decoded
        earlier = np.tri(len(decoded), dtype=np.bool_) | ~self.queries[:, None, None]
        return np.asarray(~self.idle(decoded)[..., None] & keys[:, None] & earlier)
