"""Keeping and reading a run's running sums. `db/schema/sums.py` says how they are stored.

Jobs never write to the sums, or all workers would contend for the same rows. Instead, now and then
one worker adds the newly finished sentences, and marks them as summed in the same transaction. The
summary views add the unmarked sentences themselves, so they are exact at every moment.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select, update

from attnflow.core.arrays import Floats
from attnflow.db.columns import among
from attnflow.db.database import SUMMING_LOCKS, Database
from attnflow.db.files.location import files_of
from attnflow.db.measures import split_by_memory
from attnflow.db.runs import RunSpec, read_run
from attnflow.db.schema import tables
from attnflow.db.schema.sums import MEASURES, OF_WORDS
from attnflow.db.schema.tables import UNSUMMED, sentences, sums
from attnflow.db.stored_sums import add_sums, read_stored
from attnflow.db.stores import read_measures
from attnflow.db.tally import Named, Tally, merged

# Summing is due when `DUE` sentences wait. Summing more often would cost more for each sentence,
# and summing less often would slow the views during a run.
DUE, _AT_ONCE = 4096, 8192
_FIRST_FEW = 500
_MEAN_MAX_FLOW = (
    select(func.avg(tables.heads.c.max_flow))
    .filter_by(run_id=sentences.c.run_id, sentence=sentences.c.sentence)
    .scalar_subquery()
)

# By kind of summary, and by name: a word, a sentence length, or "".
Sums = dict[tuple[str, str], Floats]


def update_summaries(database: Database, run: RunSpec, *, always: bool = False) -> None:
    """Add the unsummed sentences, if enough of them wait or the run is finished.

    If another worker is already summing this run, leave the work to that worker. In files,
    sentences are summed as they are filed, and the run is not done until that has caught up.
    """
    if run.refusal or run.parent_id:
        return
    if run.in_files:
        from attnflow.db.files.filing import catch_up

        catch_up(database, files_of(database), run, eager=always)
        return

    def add_some(connection: Connection) -> bool:
        row = read_run(connection, run.id)
        least = 1 if always or row.finished_at is not None else DUE
        if row.done - (row.summed or 0) < least:
            return False
        if not database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=False):
            return False
        if parts := _unsummed(connection, run, -1):
            _store(database, connection, run.id, _tally(database, connection, run, parts))
        return bool(parts)

    while database.transact(add_some):
        pass


def add_tally(connection: Connection, database: Database, run: RunSpec, tally: Tally) -> None:
    """Add finished sentences whose sums are at hand already, which saves reading their results.

    If another process has summed any of them meanwhile, `update_summaries` adds the rest.
    """
    database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=True)
    waiting = select(func.count()).select_from(sentences).filter_by(run_id=run.id)
    if connection.scalar(waiting.where(UNSUMMED, among(tally.sentences))) == len(tally.sentences):
        _store(database, connection, run.id, tally)


def read_sums(database: Database, run: RunSpec, least: int, *, exact: bool) -> Sums:
    """A run's sums, without the words that occur fewer than `least` times. It writes nothing.

    Unless `exact`, this is fast but may omit sentences that are not yet summed: it gives the stored
    sums or, if there are none yet, those of the first few hundred sentences.
    """
    found: dict[str, Named] = {}

    def add(kind: str, named: Named) -> None:
        found[kind] = merged([found[kind], named]) if kind in found else named

    with database.read(snapshot=True) as connection:
        parts = []
        if exact or not read_run(connection, run.id).summed:
            parts = _unsummed(connection, run, -1, None if exact else _FIRST_FEW)
        while parts:
            for kind, named in _tally(database, connection, run, parts if exact else parts[:1]):
                add(kind, named)
            parts = _unsummed(connection, run, parts[-1][-1]) if exact else []
        least_stored = 0 if found else least  # Unsummed occurrences may make a word common enough.
        for kind in MEASURES:
            fewest = least_stored if kind in OF_WORDS else 0
            common = f"run_id = {run.id} AND kind = '{kind}' AND n >= {fewest}"
            for named in read_stored(database, connection, common):
                add(kind, named)
    if run.in_files:
        from attnflow.db.files.word_sums import read_word_sums

        folder = files_of(database)
        found |= {kind: read_word_sums(database, folder, run, kind, least) for kind in OF_WORDS}
    return {
        (kind, name): series
        for kind, named in found.items()
        for name, series in zip(*named, strict=True)
        if kind not in OF_WORDS or series[1, 0] >= least
    }


def rarest_allowed(database: Database, run: RunSpec, forms: int) -> int:
    """The lowest threshold on occurrences that at most `forms` different words reach."""
    if run.in_files:
        from attnflow.db.files.word_sums import count_at_rank

        return 1 + count_at_rank(database, files_of(database), run, forms)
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


def _tally(
    database: Database, connection: Connection, run: RunSpec, parts: Sequence[Sequence[int]]
) -> Tally:
    tally = Tally()
    for part in parts:
        tally.add_measures(read_measures(database, connection, run, part))
    return tally


def _store(database: Database, connection: Connection, run_id: int, tally: Tally) -> None:
    """Add a tally to the stored sums, and mark its sentences as summed."""
    add_sums(database, connection, run_id, tally)
    these = update(sentences).filter_by(run_id=run_id).where(among(tally.sentences))
    connection.execute(these.values(summed=True, mean_max_flow=_MEAN_MAX_FLOW))
