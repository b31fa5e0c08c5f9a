"""The ways in which an embedding model compares two texts."""

from typing import NamedTuple


class Similarity(NamedTuple):
    explained: str  # As in the column `sentences.explained`.
    title: str


# By their names in sentence-transformers.
SIMILARITIES = {
    "cosine": Similarity("similarity", "Cosine similarity"),
    "dot": Similarity("dot product", "Dot product"),
    "euclidean": Similarity("negative Euclidean distance", "Negative Euclidean distance"),
    "manhattan": Similarity("negative Manhattan distance", "Negative Manhattan distance"),
}
