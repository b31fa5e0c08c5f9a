"""Corpora that are Python objects."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from attnflow.errors import CorpusError
from attnflow.producer.fields.class_names import classes_in
from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.text import read_text


def read_object(corpus: Any, reading: Reading) -> Iterator[Row]:
    """Any iterable of strings or dicts, such as a Hugging Face dataset; or a data frame."""
    if reading.split is not None:
        if not (isinstance(corpus, Mapping) and reading.split in corpus):
            raise CorpusError(f"The corpus has no split {reading.split!r}. Check --split.")
        corpus = corpus[reading.split]
    elif isinstance(corpus, Mapping) and reading.records:
        corpus = [corpus]
    if isinstance(corpus, io.TextIOBase):
        return read_text(corpus, "The corpus", reading)
    if isinstance(corpus, Mapping):
        keys = ", ".join(map(str, list(corpus)[:10]))
        raise CorpusError(
            f"A corpus is not a mapping (this has {keys}); pass one split of it, a data frame, or "
            "a list of dicts."
        )
    features: Any = getattr(corpus, "features", None)
    is_dataset = isinstance(features, dict) and hasattr(features, "to_dict")  # Hugging Face's.
    classes = classes_in(features.to_dict()) if is_dataset else None
    from_arrow = is_dataset or hasattr(corpus, "iter_rows") or _is_arrow_frame(corpus)
    # A line's ending would be a token to some models.
    items = (item.rstrip("\r\n") if isinstance(item, str) else item for item in _items(corpus))
    return (Row(item, from_arrow=from_arrow, classes=classes) for item in items)


def _is_arrow_frame(corpus: Any) -> bool:
    """pandas turns Arrow's lists into NumPy arrays, unless it keeps Arrow's own types."""
    return hasattr(corpus, "itertuples") and any(
        "list<" in str(column.dtype) or any(isinstance(cell, np.ndarray) for cell in column)
        for _, column in corpus.items()
    )


def _items(corpus: Any) -> Any:
    if hasattr(corpus, "itertuples"):  # pandas
        if any(corpus.index.names) and {*corpus.index.names}.isdisjoint(corpus.columns):
            corpus = corpus.reset_index()
        if not corpus.columns.is_unique:
            raise CorpusError("Two of the frame's columns have the same name; rename one.")
        names, rows = list(map(str, corpus.columns)), corpus.itertuples(index=False, name=None)
        return (dict(zip(names, row, strict=True)) for row in rows)
    if hasattr(corpus, "iter_rows"):  # Polars
        return corpus.iter_rows(named=True)
    is_iterable = isinstance(corpus, Iterable) or hasattr(corpus, "__getitem__")
    if isinstance(corpus, bytes) or not is_iterable:
        raise CorpusError(
            f"A corpus is a path, or an iterable of strings or dicts; not {type(corpus).__name__}."
        )
    return corpus
