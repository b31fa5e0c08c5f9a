"""A run's summaries; `db/schema/sums.py` says how they are held.

No job writes to them, so no row is one that every worker updates. Now and then one worker adds
the sentences that have been done since, and marks them in the same transaction. A view adds the
unmarked ones itself, so it is exact at every moment.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection, delete, func, select, update

from attnflow.core.arrays import Floats, Ints
from attnflow.db.arrays import ResultArrays, among, chosen, known_mean, share, stretches
from attnflow.db.database import SUMMING_LOCKS, Database
from attnflow.db.runs import RunSpec, read_run
from attnflow.db.schema import tables
from attnflow.db.schema.sums import LONGEST_WORD, MEASURES, MOMENTS
from attnflow.db.schema.tables import UNSUMMED, runs, sentences, sums

# Fewer would cost more for each sentence, and more would slow the views during a run.
_DUE, _AT_ONCE = 4096, 8192
_NAMES_AT_ONCE, _GLANCED = 5000, 500
_MEAN_MAX_FLOW = (
    select(func.avg(tables.heads.c.max_flow))
    .filter_by(run_id=sentences.c.run_id, sentence=sentences.c.sentence)
    .scalar_subquery()
)

# By kind and name.
Sums = dict[tuple[str, str], Floats]


def update_summaries(database: Database, run: RunSpec, *, always: bool = False) -> None:
    """If enough sentences wait, or the run is over. If another worker is at it, that one will."""

    def add_some(connection: Connection) -> bool:
        row = read_run(connection, run.id)
        least = 1 if always or row.finished_at is not None else _DUE
        if row.done - (row.summed or 0) < least:
            return False
        if not database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=False):
            return False
        parts = _unsummed(connection, run, -1)
        if indices := [index for part in parts for index in part]:
            _store(database, connection, run.id, _of(database, connection, run, parts, {}))
            these = update(sentences).filter_by(run_id=run.id).where(among(indices))
            connection.execute(these.values(summed=True, mean_max_flow=_MEAN_MAX_FLOW))
            count = func.coalesce(runs.c.summed, 0) + len(indices)
            connection.execute(update(runs).filter_by(id=run.id).values(summed=count))
        return bool(indices)

    while not (run.refusal or run.parent_id) and database.transact(add_some):
        pass


def read_sums(database: Database, run: RunSpec, kinds: Sequence[str]) -> Sums:
    """Over all of the run's finished sentences. It writes nothing."""
    with database.read(snapshot=True) as connection:
        stored = select(sums).filter_by(run_id=run.id).where(sums.c.kind.in_(kinds))
        found, last = {(r.kind, r.name): r.sums for r in connection.execute(stored)}, -1
        while parts := _unsummed(connection, run, last):
            found, last = _of(database, connection, run, parts, found), parts[-1][-1]
    return {key: series for key, series in found.items() if key[0] in kinds}


def read_partial_sums(database: Database, run: RunSpec, least: int) -> Sums:
    """At once, so perhaps not over all: the stored sums, or if there are none yet, those of the
    first sentences. Of words, only those that occur `least` times.
    """
    with database.read(snapshot=True) as connection:
        if not read_run(connection, run.id).summed:
            found = _of(database, connection, run, _unsummed(connection, run, -1, _GLANCED)[:1], {})
            return {key: s for key, s in found.items() if key[0] != "word" or s[1, 0] >= least}
        stored = select(sums).filter_by(run_id=run.id)
        words = stored.filter_by(kind="word").where(sums.c.n >= least)
        statements = stored.where(sums.c.kind.in_(["head", "layer", "real head"])), words
        return {(r.kind, r.name): r.sums for each in statements for r in connection.execute(each)}


def rarest_allowed(database: Database, run: RunSpec, forms: int) -> int:
    """How often a word must occur for no more than so many `forms` to do so."""
    counts = select(sums.c.n).filter_by(run_id=run.id, kind="word").order_by(sums.c.n.desc())
    with database.read() as connection:
        return 1 + int(connection.scalar(counts.offset(forms).limit(1)) or 0)


def _unsummed(
    connection: Connection, run: RunSpec, after: int, most: int | None = None
) -> list[list[int]]:
    """The next few, in stretches."""
    waiting = select(*sentences.c["sentence", "n_tokens"]).filter_by(run_id=run.id)
    waiting = waiting.where(UNSUMMED, sentences.c.sentence > after).order_by(sentences.c.sentence)
    return stretches(run, connection.execute(waiting.limit(most or _AT_ONCE)).all())[:4]


def _of(
    database: Database, connection: Connection, run: RunSpec, parts: list[list[int]], found: Sums
) -> Sums:
    """Those that were `found`, with these sentences added."""
    for part in parts:
        for key, series in _summarise(ResultArrays(database, connection, run, part)):
            found[key] = _merged(found.get(key), series)
    return found


def _store(database: Database, connection: Connection, run_id: int, added: Sums) -> None:
    for kind in MEASURES:
        names = [name for each, name in added if each == kind]
        for start in range(0, len(names), _NAMES_AT_ONCE):
            some = sums.c.name.in_(names[start : start + _NAMES_AT_ONCE])
            known = (sums.c.run_id == run_id) & (sums.c.kind == kind) & some
            for name, series in connection.execute(select(*sums.c["name", "sums"]).where(known)):
                added[kind, name] = _merged(series, added[kind, name])
            connection.execute(delete(sums).where(known))
    rows = [
        {"run_id": run_id, "kind": kind, "name": name, "n": int(series[1, 0]), "sums": series}
        for (kind, name), series in added.items()
    ]
    database.insert(connection, sums, rows)


def _merged(old: Floats | None, new: Floats) -> Floats:
    """A name's series always has the same groups."""
    if old is not None:
        new[1:] += old[1:]
    return new


def _summarise(stretch: ResultArrays) -> Iterator[tuple[tuple[str, str], Floats]]:
    run, per_token = stretch.run, stretch.max_flows() / stretch.lengths[:, None]
    yield ("head", ""), _series(run.heads, per_token[None])[0]
    means = per_token.mean(1)
    lengths, owners = np.unique(stretch.lengths, return_inverse=True)
    by_length = _series([0], means[None, :, None], owners, len(lengths))
    yield from zip((("length", str(n)) for n in lengths), by_length, strict=True)
    yield ("layer", ""), _series(range(run.n_layers), _by_layer(stretch))[0]
    if run.settings.joint:
        rows, count = stretch.layer_head_flows(), run.n_layers * run.n_heads
        values = np.array([share(rows["flow"], rows["max_flow"]), rows["cut_share"]])
        yield ("real head", ""), _series(range(count), values.reshape(2, -1, count))[0]
    yield from _by_word(stretch)


def _by_layer(stretch: ResultArrays) -> Floats:
    """(measure, sentence, layer)"""
    rows = stretch.layer_flows()
    fall = rows["attention_entropy"] - rows["flow_entropy"]
    rows |= {"entropy_fall": fall, "concentrated": np.where(np.isnan(fall), np.nan, fall > 0)}
    rows |= {f"{what}_special": rows[f"{what}_special_share"] for what in ("flow", "attention")}
    return np.array([stretch.over_heads(rows[name]) for name in MEASURES["layer"]])


def _by_word(stretch: ResultArrays) -> Iterator[tuple[tuple[str, str], Floats]]:
    settings, names = stretch.run.settings, MEASURES["word"]
    if not (present := ["flow_share"] * (settings.store != "heads") + [*settings.scores]):
        return
    read = np.flatnonzero(stretch.words["n_tokens"].to_numpy())
    forms: dict[str, int] = {}
    texts = stretch.words["word"].take(read).to_pylist()
    owners = np.array([forms.setdefault(text[:LONGEST_WORD], len(forms)) for text in texts], int)
    places = [*map(names.index, present)]
    values = np.full((1 + max(places), len(read), len(stretch.run.heads)), np.nan)
    values[places] = stretch.word_values(present)[:, read]
    by_form = _series(stretch.run.heads, values, owners, len(forms))
    yield from zip((("word", form) for form in forms), by_form, strict=True)
    if settings.store != "heads":
        rows = chosen(
            stretch.lowest_words, stretch.lowest_words["level"] == (not settings.keys_first)
        )
        keys = np.array([stretch.by_head(rows, name)[read] for name in MEASURES["key"]])
        by_form = _series([0], known_mean(keys, axis=2)[..., None], owners, len(forms))
        yield from zip((("key", form) for form in forms), by_form, strict=True)


def _series(
    groups: Sequence[int], values: Floats, owners: Ints | None = None, n_names: int = 1
) -> Floats:
    """(name, column, group), from `values` (measure, item, group) and each item's name."""
    owners = np.zeros(values.shape[1], int) if owners is None else owners
    cells = (owners[:, None] * len(groups) + np.arange(len(groups))).ravel()

    def total(amounts: Any) -> Any:
        return np.bincount(cells, amounts, n_names * len(groups)).reshape(n_names, len(groups))

    columns = [np.tile(np.array(groups, float), (n_names, 1)), total(None)]
    for each in values.reshape(len(values), len(cells)):
        numbers = np.where(known := ~np.isnan(each), each, 0)
        columns += map(total, (known, numbers, numbers**2))
    return np.stack(columns, 1, dtype=float)


def moments(kind: str, series: Floats) -> Mapping[str, Floats]:
    """By measure: (moment, group)."""
    return dict(
        zip(MEASURES[kind], series[2:].reshape(-1, len(MOMENTS), series.shape[1]), strict=False)
    )
