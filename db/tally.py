"""Adding up sentences' results in memory. `db/schema/sums.py` says what the sums hold."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute

from attnflow.core.arrays import Floats, Ints
from attnflow.core.grouping import NO_GROUP, moments_by_group, number_keys
from attnflow.db.measures import FLOW_SHARE, Measures, first_key_level, known_mean
from attnflow.db.schema.sums import LONGEST_WORD, MEASURES, MOMENTS


class Named(NamedTuple):
    """The sums of one kind of summary, for each name: a word, a sentence length, or ""."""

    names: Sequence[str]
    series: Floats  # (name, column, group)


class Tally:
    """The sums of some sentences, by kind of summary."""

    def __init__(self) -> None:
        self.sentences: list[int] = []
        self._parts: dict[str, list[Named]] = {}

    def __iter__(self) -> Iterator[tuple[str, Named]]:
        return ((kind, merged(parts)) for kind, parts in self._parts.items())

    def of_kind(self, kind: str) -> Named | None:
        return merged(self._parts[kind]) if kind in self._parts else None

    def add_measures(self, measures: Measures) -> None:
        self.sentences += measures.texts.sentences.tolist()
        for kind, named in _summarise(measures):
            self._parts.setdefault(kind, []).append(named)

    def add(self, other: "Tally", but: Container[str] = ()) -> None:
        self.sentences += other.sentences
        for kind, parts in other._parts.items():
            if kind not in but:
                self._parts.setdefault(kind, []).extend(parts)

    @property
    def n_bytes(self) -> int:
        return sum(named.series.nbytes for parts in self._parts.values() for named in parts)


def merged(parts: Sequence[Named]) -> Named:
    """Add up the series of each name. A name occurs at most once in each part."""
    if len(parts) == 1:
        return parts[0]
    numbers: dict[str, int] = {}
    places = [number_keys(part.names, numbers) for part in parts]
    series = np.zeros((len(numbers), *parts[0].series.shape[1:]))
    for rows, part in zip(places, parts, strict=True):
        series[rows] += part.series
        series[rows, 0] = part.series[:, 0]  # That column numbers the groups.
    return Named([*numbers], series)


def moments(kind: str, series: Floats) -> Mapping[str, Floats]:
    """Each measure's count, sum and sum of squares in a stored array, as (3, group)."""
    return dict(
        zip(MEASURES[kind], series[2:].reshape(-1, len(MOMENTS), series.shape[1]), strict=False)
    )


def _summarise(measures: Measures) -> Iterator[tuple[str, Named]]:
    spec, per_token = measures.spec, measures.flow_per_token()
    yield "head", Named([""], _series(spec.heads, per_token[None]))
    means = per_token.mean(1)
    lengths, owners = np.unique(measures.texts.lengths, return_inverse=True)
    by_length = _series([0], means[None, :, None], owners, len(lengths))
    yield "length", Named([*map(str, lengths)], by_length)
    yield "layer", Named([""], _series(range(spec.n_layers), _by_layer(measures.layers)))
    if spec.settings.joint:
        shares = measures.real_head_shares()
        values = np.array([shares[name] for name in MEASURES["real head"]])
        yield "real head", Named([""], _series(range(values.shape[2]), values))
    yield from _by_word(measures)


def _by_layer(layers: Mapping[str, Floats]) -> Floats:
    """(measure, sentence, layer), as the mean over heads."""
    fall = layers["attention_entropy"] - layers["flow_entropy"]
    found = {**layers, "entropy_fall": fall}
    found["concentrated"] = np.where(np.isnan(fall), np.nan, fall > 0)
    found |= {f"{what}_special": layers[f"{what}_special_share"] for what in ("flow", "attention")}
    return np.array([known_mean(found[name], axis=1) for name in MEASURES["layer"]])


def _by_word(measures: Measures) -> Iterator[tuple[str, Named]]:
    spec, texts = measures.spec, measures.texts
    if not (present := spec.word_measures):
        return
    groups = texts.word_of_token.groups
    read = np.flatnonzero(np.bincount(groups[groups != NO_GROUP]))  # The words that have a token.
    written = pyarrow.compute.utf8_slice_codeunits(texts.words["word"].take(read), 0, LONGEST_WORD)
    numbered = written.combine_chunks().dictionary_encode()
    forms, owners = numbered.dictionary.to_pylist(), numbered.indices.to_numpy().astype(int)
    places = [*map(MEASURES["word"].index, present)]
    values = np.full((1 + max(places), len(read), len(spec.heads)), np.nan)
    values[places] = measures.word_values(present)[:, read]
    yield "word", Named(forms, _series(spec.heads, values, owners, len(forms)))
    if FLOW_SHARE in present and (level := first_key_level(spec)) < spec.n_stored_levels:
        keys = np.array([measures.word_shares(each, level)[read] for each in ("flow", "attention")])
        by_form = _series([0], known_mean(keys, axis=2)[..., None], owners, len(forms))
        yield "key", Named(forms, by_form)


def _series(
    groups: Sequence[int], values: Floats, owners: Ints | None = None, n_names: int = 1
) -> Floats:
    """The stored arrays (name, column, group) of `values` (measure, item, group).

    `owners` gives the number of each item's name. By default all items have the same name.
    """
    owners = np.zeros(values.shape[1], int) if owners is None else owners
    cells = (owners[:, None] * len(groups) + np.arange(len(groups))).ravel()
    columns = [np.tile(groups, n_names), np.bincount(owners, minlength=n_names).repeat(len(groups))]
    for each in values:
        columns.extend(moments_by_group(each.ravel(), cells, n_names * len(groups)))
    return np.stack([column.reshape(n_names, len(groups)) for column in columns], 1, dtype=float)
