"""What turns records into a model's tokens, whatever kind of input they are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import TOKEN, Encoding, Record, Tokenized


class Reader(ABC):
    info: ModelInfo
    settings: Settings  # Checked against the model, and completed.
    embeds = False  # Whether the model compares two texts.

    @property
    def needs_pairs(self) -> bool:
        return False

    @abstractmethod
    def tokenize(self, records: Sequence[Record]) -> list[Tokenized]:
        """A record that the model cannot read gets an `error`."""

    def token_names(self, encoding: Encoding) -> list[str]:
        return [*map(str, encoding["id"].tolist())]

    @abstractmethod
    def require_all_that_fits(self, n_unread: int | None) -> None:
        """Raise for an input with so many tokens cut off, if its prediction would mislead."""


def failed(error: Exception) -> Tokenized:
    return Tokenized(np.zeros(0, TOKEN), [], [], [], [], False, str(error))
