"""Corpora that are Python objects."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attnflow.errors import CorpusError
from attnflow.producer.fields.class_names import classes_in
from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.text import read_text


def read_object(corpus: Any, reading: Reading) -> Iterator[Row]:
    """Any iterable of strings or dicts, such as a Hugging Face dataset; or a data frame."""
    if isinstance(corpus, io.TextIOBase):
        return read_text(corpus, "The corpus", reading)
    if isinstance(corpus, Mapping):
        raise CorpusError(
            "A corpus is not a mapping (this has "
            f"{', '.join(map(str, list(corpus)[:10]))}); pass one "
            "split of it, a data frame, or a list of dicts."
        )
    features = getattr(corpus, "features", None)  # Those of a Hugging Face dataset.
    classes = (
        classes_in(features.to_dict())
        if isinstance(features, dict) and hasattr(features, "to_dict")
        else None
    )
    # A line's ending would be a token to some models.
    items = (item.rstrip("\r\n") if isinstance(item, str) else item for item in _items(corpus))
    return (Row(item, classes=classes) for item in items)


def _items(corpus: Any) -> Any:
    if hasattr(corpus, "itertuples"):  # pandas
        frame = (
            corpus.reset_index()
            if any(corpus.index.names) and not {*corpus.index.names} & {*corpus.columns}
            else corpus
        )
        if not frame.columns.is_unique:
            raise CorpusError("Two of the frame's columns have the same name; rename one.")
        return (
            dict(zip(map(str, frame.columns), row, strict=True))
            for row in frame.itertuples(index=False, name=None)
        )
    if hasattr(corpus, "iter_rows"):  # Polars
        return iter(corpus.iter_rows(named=True))
    if isinstance(corpus, bytes) or not (
        isinstance(corpus, Iterable) or hasattr(corpus, "__getitem__")
    ):
        raise CorpusError(
            f"A corpus is a path, or an iterable of strings or dicts; not {type(corpus).__name__}."
        )
    return iter(corpus)
