"""Keeping and reading a run's running sums. `db/schema/sums.py` says how they are stored.

Jobs never write to the sums, or all workers would contend for the same rows. Instead, now and then
one worker adds the newly finished sentences, and marks them as summed in the same transaction. The
summary views add the unmarked sentences themselves, so they are exact at every moment.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from sqlalchemy import Connection, delete, func, select, update

from attnflow.core.arrays import Floats, Ints
from attnflow.core.grouping import moments_by_group, number_keys
from attnflow.db.arrays import ResultArrays, among, chosen, known_mean, split_by_memory
from attnflow.db.database import SUMMING_LOCKS, Database
from attnflow.db.runs import RunSpec, read_run
from attnflow.db.schema import tables
from attnflow.db.schema.sums import LONGEST_WORD, MEASURES, MOMENTS
from attnflow.db.schema.tables import UNSUMMED, runs, sentences, sums

# Summing is due when `_DUE` sentences wait. Summing more often would cost more for each sentence,
# and summing less often would slow the views during a run.
_DUE, _AT_ONCE = 4096, 8192
_NAMES_AT_ONCE, _FIRST_FEW = 5000, 500
_OF_WORDS = ("word", "key")
_MEAN_MAX_FLOW = (
    select(func.avg(tables.heads.c.max_flow))
    .filter_by(run_id=sentences.c.run_id, sentence=sentences.c.sentence)
    .scalar_subquery()
)

# By kind of summary, and by name: a word, a sentence length, or "".
Sums = dict[tuple[str, str], Floats]


def update_summaries(database: Database, run: RunSpec, *, always: bool = False) -> None:
    """Add the unsummed sentences, if enough of them wait or the run is finished.

    If another worker is already summing this run, leave the work to that worker.
    """

    def add_some(connection: Connection) -> bool:
        row = read_run(connection, run.id)
        least = 1 if always or row.finished_at is not None else _DUE
        if row.done - (row.summed or 0) < least:
            return False
        if not database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=False):
            return False
        parts = _unsummed(connection, run, -1)
        if indices := [index for part in parts for index in part]:
            _store(
                database, connection, run.id, _add_sentences(database, connection, run, parts, {})
            )
            these = update(sentences).filter_by(run_id=run.id).where(among(indices))
            connection.execute(these.values(summed=True, mean_max_flow=_MEAN_MAX_FLOW))
            count = func.coalesce(runs.c.summed, 0) + len(indices)
            connection.execute(update(runs).filter_by(id=run.id).values(summed=count))
        return bool(indices)

    while not (run.refusal or run.parent_id) and database.transact(add_some):
        pass


def read_sums(database: Database, run: RunSpec, least: int, *, exact: bool) -> Sums:
    """A run's sums, without the words that occur fewer than `least` times. It writes nothing.

    Unless `exact`, this is fast but may omit sentences that are not yet summed: it gives the stored
    sums or, if there are none yet, those of the first few hundred sentences.
    """
    found: Sums = {}
    with database.read(snapshot=True) as connection:
        if not (exact or read_run(connection, run.id).summed):
            parts = _unsummed(connection, run, -1, _FIRST_FEW)[:1]
            _add_sentences(database, connection, run, parts, found)
        last = -1
        while exact and (parts := _unsummed(connection, run, last)):
            found, last = _add_sentences(database, connection, run, parts, found), parts[-1][-1]
        least_stored = 0 if found else least  # Unsummed occurrences may make a word common enough.
        for kind in MEASURES:
            fewest = least_stored if kind in _OF_WORDS else 0
            stored = select(sums).filter_by(run_id=run.id, kind=kind).where(sums.c.n >= fewest)
            for row in connection.execute(stored):
                found[kind, row.name] = _merged(found.get((kind, row.name)), row.sums)
    return {key: s for key, s in found.items() if key[0] not in _OF_WORDS or s[1, 0] >= least}


def rarest_allowed(database: Database, run: RunSpec, forms: int) -> int:
    """The lowest threshold on occurrences that at most `forms` different words reach."""
    counts = select(sums.c.n).filter_by(run_id=run.id, kind="word").order_by(sums.c.n.desc())
    with database.read() as connection:
        return 1 + int(connection.scalar(counts.offset(forms).limit(1)) or 0)


def _unsummed(
    connection: Connection, run: RunSpec, after: int, most: int | None = None
) -> list[list[int]]:
    """The next unsummed sentences after that index, in parts that fit well in memory."""
    waiting = select(*sentences.c["sentence", "n_tokens"]).filter_by(run_id=run.id)
    waiting = waiting.where(UNSUMMED, sentences.c.sentence > after).order_by(sentences.c.sentence)
    return split_by_memory(run, connection.execute(waiting.limit(most or _AT_ONCE)).all())[:4]


def _add_sentences(
    database: Database, connection: Connection, run: RunSpec, parts: list[list[int]], found: Sums
) -> Sums:
    """Add the sentences of `parts` to the sums in `found`, and return those."""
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
    """Add `old` to `new`. The first column, which numbers the groups, is the same in both."""
    if old is not None:
        new[1:] += old[1:]
    return new


def _summarise(results: ResultArrays) -> Iterator[tuple[tuple[str, str], Floats]]:
    run, per_token = results.run, results.flow_per_token()
    yield ("head", ""), _series(run.heads, per_token[None])[0]
    means = per_token.mean(1)
    lengths, owners = np.unique(results.lengths, return_inverse=True)
    by_length = _series([0], means[None, :, None], owners, len(lengths))
    yield from zip((("length", str(n)) for n in lengths), by_length, strict=True)
    yield ("layer", ""), _series(range(run.n_layers), _by_layer(results))[0]
    if run.settings.joint:
        shares = results.real_head_shares()
        values = np.array([shares[name] for name in MEASURES["real head"]])
        yield ("real head", ""), _series(range(values.shape[2]), values)[0]
    yield from _by_word(results)


def _by_layer(results: ResultArrays) -> Floats:
    """(measure, sentence, layer)"""
    rows = results.layer_flows()
    fall = rows["attention_entropy"] - rows["flow_entropy"]
    rows |= {"entropy_fall": fall, "concentrated": np.where(np.isnan(fall), np.nan, fall > 0)}
    rows |= {f"{what}_special": rows[f"{what}_special_share"] for what in ("flow", "attention")}
    return np.array([results.over_heads(rows[name]) for name in MEASURES["layer"]])


def _by_word(results: ResultArrays) -> Iterator[tuple[tuple[str, str], Floats]]:
    settings, names = results.run.settings, MEASURES["word"]
    if not (present := ["flow_share"] * (settings.store != "heads") + [*settings.scores]):
        return
    read = np.flatnonzero(results.words["n_tokens"].to_numpy())
    forms: dict[str, int] = {}
    texts = results.words["word"].take(read).to_pylist()
    owners = number_keys((text[:LONGEST_WORD] for text in texts), forms)
    places = [*map(names.index, present)]
    values = np.full((1 + max(places), len(read), len(results.run.heads)), np.nan)
    values[places] = results.word_values(present)[:, read]
    by_form = _series(results.run.heads, values, owners, len(forms))
    yield from zip((("word", form) for form in forms), by_form, strict=True)
    if settings.store != "heads":
        rows = chosen(
            results.lowest_words, results.lowest_words["level"] == (not settings.keys_first)
        )
        keys = np.array([results.by_head(rows, name)[read] for name in MEASURES["key"]])
        by_form = _series([0], known_mean(keys, axis=2)[..., None], owners, len(forms))
        yield from zip((("key", form) for form in forms), by_form, strict=True)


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


def moments(kind: str, series: Floats) -> Mapping[str, Floats]:
    """Each measure's count, sum and sum of squares in a stored array, as (3, group)."""
    return dict(
        zip(MEASURES[kind], series[2:].reshape(-1, len(MOMENTS), series.shape[1]), strict=False)
    )
