"""Parts: what each job has found, until it is filed.

A part holds the tables of one `Results`, as Arrow streams one after another. That costs a job
next to nothing, and Parquet's encoding is paid only once, in large files.

A sentence's results are in the parts of the batch that it was `solved_in`. The parts of other
batches may have rows for it too, if it failed there and was retried.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow
from sqlalchemy import Connection, bindparam, delete, func, insert, select

from attnflow.core.results import Results
from attnflow.db.files.folder import Folder, Written
from attnflow.db.schema.tables import parts, sentences

WRITTEN = parts.c[*Written._fields]
_BATCH = (
    select(func.coalesce(sentences.c.batch_id, sentences.c.solved_in))
    .filter_by(run_id=bindparam("run"), sentence=bindparam("member"))
    .scalar_subquery()
)
_RECORD = insert(parts).values(run_id=bindparam("run"), batch_id=_BATCH)
_FORGET_THE_MODELS = delete(parts).where(parts.c.batch_id == _BATCH, parts.c.from_model)


class Part(NamedTuple):
    file: Written
    member: int  # Any one of its sentences, which tells its batch.


def write_part(folder: Folder, run_id: int, results: Results) -> Part:
    with folder.incoming(run_id, "part") as path:
        with pyarrow.OSFile(str(path), "wb") as file:
            for name, table in results.tables.items():
                schema = table.schema.with_metadata({"name": name})
                with pyarrow.ipc.new_stream(file, schema) as stream:
                    stream.write_table(table)
        written = folder.make_durable(path)
    member = next(table["sentence"][0].as_py() for table in results.tables.values() if table)
    return Part(written, member)


def record_parts(
    connection: Connection, run_id: int, found: Sequence[Part], *, from_model: bool
) -> None:
    """For a locked batch. A part `from_model` has the steps that were scored beside the model, and
    replaces that of an earlier attempt.
    """
    keys = [{"run": run_id, "member": part.member} for part in found]
    if from_model:
        connection.execute(_FORGET_THE_MODELS, keys[0])
    rows = [
        key | part.file._asdict() | {"from_model": from_model}
        for key, part in zip(keys, found, strict=True)
    ]
    connection.execute(_RECORD, rows)


def read_parts(
    folder: Folder,
    connection: Connection,
    run_id: int,
    solved_in: Mapping[int, int],
    names: Collection[str] | None = None,
) -> Results:
    """All tables, or the named ones, of finished sentences that are not filed yet."""
    members = defaultdict(list)
    for sentence, batch in solved_in.items():
        members[batch].append(sentence)
    listed = select(parts.c.batch_id, *WRITTEN).filter_by(run_id=run_id)
    found = []
    for batch, *file in connection.execute(listed.where(parts.c.batch_id.in_(members))).all():
        tables = dict(_tables(folder.read(Written(*file))))
        wanted = tables.keys() if names is None else tables.keys() & {*names}
        found.append(Results({name: _only(tables[name], members[batch]) for name in wanted}))
    return Results.joined(found)


def _tables(data: bytes) -> Iterator[tuple[str, pyarrow.Table]]:
    source = pyarrow.BufferReader(data)
    while source.tell() < len(data):
        table = pyarrow.ipc.open_stream(source).read_all()
        yield table.schema.metadata[b"name"].decode(), table.replace_schema_metadata()


def _only(table: pyarrow.Table, wanted: Iterable[int]) -> pyarrow.Table:
    kept = np.isin(table["sentence"].to_numpy(), [*wanted])
    return table if kept.all() else table.filter(kept)
