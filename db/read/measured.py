"""What a comparison reads: finished sentences' measures as arrays, in the order asked for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import select

from attnflow.core.arrays import Floats
from attnflow.core.text.words import ORIGINAL_INDEX
from attnflow.db.arrow import read_table
from attnflow.db.columns import among
from attnflow.db.database import Database
from attnflow.db.measures import Measures, known_mean
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import sentences, words
from attnflow.db.stores import read_measures

_ABOUT = "sentence text truncated prediction probability explained explained_score answer"
_ABOUT += " answer_log_probability"
# Each measure's column in `sentences`. The probability is that of a sentence's own prediction.
OF_PREDICTIONS = {"confidence": "probability", "explained_score": "explained_score"}
OF_PREDICTIONS["answer_log_probability"] = "answer_log_probability"
OF_LAYERS = ("cut_share", "flow_entropy", "flow_special_share")


class Words(NamedTuple):
    """The words of one sentence."""

    forms: list[str]
    originals: list[int] | None  # If it was shuffled: each word's original index.
    values: Floats  # (measure, word), as the mean over heads. NaN for a word with no token.


class Measured(NamedTuple):
    about: list[Any]  # Each sentence's row, with the columns in `_ABOUT`.
    # Keyed by "head", "layer" or "real_head", and by measure. Each is (sentence, that axis).
    series: Mapping[tuple[str, str], Floats]
    words: list[Words]


def measure(
    database: Database, run: RunSpec, indices: Sequence[int], of_words: Sequence[str]
) -> Measured:
    """`of_words` are `flow_share`, or the names of scores."""
    with database.read(snapshot=True) as connection:
        results = read_measures(database, connection, run, indices)
        listed = select(*sentences.c[*_ABOUT.split()]).filter_by(run_id=run.id)
        about = {row.sentence: row for row in connection.execute(listed.where(among(indices)))}
        series = {("head", "flow_per_token"): results.flow_per_token()}
        series |= {("layer", name): known_mean(results.layers[name], axis=1) for name in OF_LAYERS}
        if run.settings.joint:
            series |= {("real_head", name): x for name, x in results.real_head_shares().items()}
        tags = read_table(database, connection, run.id, indices, words, ["tags"])[0].to_pylist()
    by_sentence = _words(results, tags, of_words)
    order = results.texts.sentences.searchsorted(indices)
    return Measured(
        [about[index] for index in indices],
        {key: values[order] for key, values in series.items()},
        [by_sentence[n] for n in order],
    )


def _words(results: Measures, tags: list[str | None], measures: Sequence[str]) -> list[Words]:
    values = known_mean(results.word_values(measures), axis=2)
    texts = results.texts
    forms, owners = texts.words["word"].to_pylist(), texts.words["sentence"].to_numpy()
    ends = (owners.searchsorted(texts.sentences, side) for side in ("left", "right"))
    return [
        Words(forms[start:stop], _originals(tags[start:stop]), np.asarray(values[:, start:stop]))
        for start, stop in zip(*ends, strict=True)
    ]


def _originals(tags: list[str | None]) -> list[int] | None:
    if not (tags and f'"{ORIGINAL_INDEX}":' in (tags[0] or "")):
        return None
    return [json.loads(each or "")[ORIGINAL_INDEX] for each in tags]
