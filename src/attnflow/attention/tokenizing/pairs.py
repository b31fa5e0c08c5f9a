"""The two texts of a pair, tokenized apart, as an embedding model reads them."""

from typing import Any, NamedTuple, Self


class Apart(NamedTuple):
    """The members of the `tokenizers` library's encoding of a pair. Each text has its own special
    tokens, and the segment says which text a token is in.
    """

    ids: list[int]
    offsets: list[tuple[int, int]]
    sequence_ids: list[int | None]
    type_ids: list[int]

    @classmethod
    def join(cls, first: Any, second: Any) -> Self:
        later = [None if each is None else 1 for each in second.sequence_ids]
        return cls(
            first.ids + second.ids,
            first.offsets + second.offsets,
            first.sequence_ids + later,
            [0] * len(first) + [1] * len(second),
        )
