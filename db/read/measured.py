"""Finished sentences' measures as arrays, in the order asked for: what a comparison is made of."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import select

from attnflow.core.arrays import Floats
from attnflow.core.text.words import ORIGINAL_INDEX
from attnflow.db.arrays import ResultArrays, among, known_mean, share
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import sentences

_ABOUT = "sentence text truncated prediction probability explained explained_score answer"
# By measure, its column. The probability is that of a sentence's own prediction, whichever that is.
OF_PREDICTIONS = {"confidence": "probability", "explained_score": "explained_score"}
OF_LAYERS = ("cut_share", "flow_entropy", "flow_special_share")


class Words(NamedTuple):
    """Of one sentence."""

    forms: list[str]
    originals: list[int] | None  # If it was shuffled: each word's index before.
    values: Floats  # (measure, word), as the mean over heads. NaN for a word with no token.


class Measured(NamedTuple):
    about: list[Any]  # Rows of the sentences.
    # By what they are broken down, and by measure: (sentence, head or layer or real head).
    series: Mapping[tuple[str, str], Floats]
    words: list[Words]


def measure(
    database: Database, run: RunSpec, indices: Sequence[int], of_words: Sequence[str]
) -> Measured:
    """`of_words` are `flow_share`, or the names of scores."""
    with database.read(snapshot=True) as connection:
        stretch = ResultArrays(database, connection, run, indices)
        listed = select(*sentences.c[*_ABOUT.split()]).filter_by(run_id=run.id)
        about = {row.sentence: row for row in connection.execute(listed.where(among(indices)))}
        per_token = stretch.max_flows() / stretch.lengths[:, None]
        series = {("head", "flow_per_token"): per_token}
        layers = stretch.layer_flows()
        series |= {("layer", name): stretch.over_heads(layers[name]) for name in OF_LAYERS}
        if run.settings.joint:
            rows, shape = stretch.layer_head_flows(), (len(per_token), -1)
            series["real_head", "flow_share"] = share(rows["flow"], rows["max_flow"]).reshape(shape)
            series["real_head", "cut_share"] = rows["cut_share"].reshape(shape)
        words = _words(stretch, of_words)
    order = stretch.sentences.searchsorted(indices)
    return Measured(
        [about[index] for index in indices],
        {key: values[order] for key, values in series.items()},
        [words[n] for n in order],
    )


def _words(stretch: ResultArrays, measures: Sequence[str]) -> list[Words]:
    values = known_mean(stretch.word_values(measures), axis=2)
    forms, tags = (stretch.words[name].to_pylist() for name in ("word", "tags"))
    owners = stretch.words["sentence"].to_numpy()
    ends = (owners.searchsorted(stretch.sentences, side) for side in ("left", "right"))
    return [
        Words(forms[start:stop], _originals(tags[start:stop]), np.asarray(values[:, start:stop]))
        for start, stop in zip(*ends, strict=True)
    ]


def _originals(tags: list[str | None]) -> list[int] | None:
    if not (tags and f'"{ORIGINAL_INDEX}":' in (tags[0] or "")):
        return None
    return [json.loads(each or "")[ORIGINAL_INDEX] for each in tags]
