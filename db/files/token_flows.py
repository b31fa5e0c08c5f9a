"""The rows of the files `token_flows`, which are nine tenths of a usual run.

They are the view's own rows, but NumPy makes them several times as fast as the view's SQL does in
DuckDB. A token's heads come together, so that all that is known of the token repeats and takes
next to no room.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow

from attnflow.core.arrays import Floats
from attnflow.core.grouping import NO_GROUP
from attnflow.db.measures import Measures, first_key_level, share


def token_flow_rows(run: str, measures: Measures, tokens: pyarrow.Table) -> Iterator[pyarrow.Table]:
    """A table for each level, so that a query for one skips the rest."""
    spec, texts = measures.spec, measures.texts
    n_tokens, n_heads, owners = len(tokens), len(spec.heads), texts.owners
    words = texts.word_of_token.groups
    is_word = (words != NO_GROUP) & (np.bincount(words + 1)[words + 1] == 1)
    of_token = {
        "run": pyarrow.repeat(run, n_tokens).dictionary_encode(),
        **{name: tokens[name].cast("int32") for name in ("sentence", "position", "word_index")},
        **{name: tokens[name].dictionary_encode() for name in ("token", "role")},
        "is_special": tokens["is_special"],
        "is_word": is_word,
    }
    for_each_head = pyarrow.table(of_token).take(np.arange(n_tokens).repeat(n_heads))
    heads = np.tile(np.array(spec.heads, np.int32), n_tokens)
    max_flows = measures.max_flow[owners]
    totals = np.moveaxis(measures.layers["attention_total"], -1, 0).astype(np.float32, order="C")
    for level in range(spec.n_stored_levels):
        flow, attention = (measures.at_level(name, level) for name in ("flow", "attention"))
        layer = level - first_key_level(spec)  # The one whose keys are on this level.
        has_keys = 0 <= layer < spec.n_layers
        yield pyarrow.table(
            {
                **{name: for_each_head[name] for name in of_token},
                "head": heads,
                "level": np.full(len(heads), level, np.int32),
                "flow": _column(flow),
                "attention": _column(attention),
                "flow_share": _column(share(flow, max_flows)),
                "attention_total": _column(totals[layer].take(owners, 0))
                if has_keys
                else pyarrow.nulls(len(heads), "float32"),
            }
        )


def _column(values: Floats) -> pyarrow.Array:
    """From (token, head), with NULL for NaN."""
    numbers = values.astype(np.float32, copy=False).ravel()
    missing = np.isnan(numbers)
    return pyarrow.array(numbers, mask=missing if missing.any() else None)
