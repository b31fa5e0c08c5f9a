"""Adding up sentences' results in memory. `db/schema/sums.py` says what the sums hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.core.grouping import moments_by_group, number_keys
from attnflow.db.arrays import ResultArrays, known_mean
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

    def add_results(self, results: ResultArrays) -> None:
        self.sentences += results.sentences.tolist()
        for kind, named in _summarise(results):
            self._parts.setdefault(kind, []).append(named)

    def add(self, other: "Tally") -> None:
        self.sentences += other.sentences
        for kind, parts in other._parts.items():
            self._parts.setdefault(kind, []).extend(parts)

    @property
    def n_bytes(self) -> int:
        return sum(named.series.nbytes for parts in self._parts.values() for named in parts)


def merged(parts: Sequence[Named]) -> Named:
    """Add up the series of each name. A name occurs at most once in each part."""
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


def _summarise(results: ResultArrays) -> Iterator[tuple[str, Named]]:
    run, per_token = results.run, results.flow_per_token()
    yield "head", Named([""], _series(run.heads, per_token[None]))
    means = per_token.mean(1)
    lengths, owners = np.unique(results.lengths, return_inverse=True)
    by_length = _series([0], means[None, :, None], owners, len(lengths))
    yield "length", Named([*map(str, lengths)], by_length)
    yield "layer", Named([""], _series(range(run.n_layers), _by_layer(results)))
    if run.settings.joint:
        shares = results.real_head_shares()
        values = np.array([shares[name] for name in MEASURES["real head"]])
        yield "real head", Named([""], _series(range(values.shape[2]), values))
    yield from _by_word(results)


def _by_layer(results: ResultArrays) -> Floats:
    """(measure, sentence, layer)"""
    rows = results.layer_flows()
    fall = rows["attention_entropy"] - rows["flow_entropy"]
    rows |= {"entropy_fall": fall, "concentrated": np.where(np.isnan(fall), np.nan, fall > 0)}
    rows |= {f"{what}_special": rows[f"{what}_special_share"] for what in ("flow", "attention")}
    return np.array([results.over_heads(rows[name]) for name in MEASURES["layer"]])


def _by_word(results: ResultArrays) -> Iterator[tuple[str, Named]]:
    settings, heads, names = results.run.settings, results.run.heads, MEASURES["word"]
    if not (present := ["flow_share"] * settings.keeps_token_flows + [*settings.word_scores]):
        return
    read = np.unique(results.word_rows[results.word_rows >= 0])
    forms: dict[str, int] = {}
    texts = results.forms["word"].take(read).to_numpy(zero_copy_only=False).tolist()
    owners = number_keys([text[:LONGEST_WORD] for text in texts], forms)
    places = [*map(names.index, present)]
    values = np.full((1 + max(places), len(read), len(heads)), np.nan)
    values[places] = results.word_values(present)[:, read]
    yield "word", Named([*forms], _series(heads, values, owners, len(forms)))
    if settings.keeps_token_flows:
        level = int(not settings.keys_first)
        keys = np.array([results.word_shares(each, level)[read] for each in ("flow", "attention")])
        by_form = _series([0], known_mean(keys, axis=2)[..., None], owners, len(forms))
        yield "key", Named([*forms], by_form)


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
