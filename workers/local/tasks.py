"""Dividing a batch's solving into tasks, and doing one task."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch
from attnflow.core.network.layout import NUMBER
from attnflow.core.results import Results
from attnflow.db.database import Database
from attnflow.db.files.folder import Folder
from attnflow.db.measures import Measures, Texts
from attnflow.db.results import EncodedResults
from attnflow.db.runs import RunSpec
from attnflow.db.stores import Encode
from attnflow.db.tally import Tally
from attnflow.workers.kinds import kind_of

# The edges that one task solves: about a tenth of a second of work, and 16 MB of tensors.
_TASK_EDGES = 1 << 22


class SolverTask(NamedTuple):
    """Some sentences with all their heads or, if it is `heavy`, one head of one sentence."""

    batch: Batch
    heads: Sequence[int]
    tensors: Floats  # A row for each of `heads`.
    heavy: bool = False


class Share(NamedTuple):
    """A task before its batch's tensors have arrived, and its place in them."""

    batch: Batch
    rows: slice
    columns: slice  # Within each real head.
    heavy: bool = False

    def take(self, run: RunSpec, tensors: Floats) -> SolverTask:
        # A joint network's row holds its real heads one after another, each with all the sentences.
        by_head = tensors.reshape(len(run.parts), run.network.heads_per_network, -1)
        own = by_head[self.rows, :, self.columns]
        return SolverTask(self.batch, run.parts[self.rows], own.reshape(len(own), -1), self.heavy)


class Finished(NamedTuple):
    rows: EncodedResults
    tally: Tally


def divide(run: RunSpec, batch: Batch, n_bytes: int) -> Iterator[Share]:
    """`n_bytes` is the size of the batch's tensors."""

    @cache
    def edges(length: int) -> int:
        networks = len(run.network.tensor_heads) * (1 + run.network.count_solves(length))
        return networks * run.n_layers * length**2

    column_bytes = len(run.parts) * run.network.heads_per_network * NUMBER.itemsize
    start = offset = work = 0
    lengths = [len(run.network.nodes(encoding)) for encoding in batch.encodings]
    for stop in range(1, len(batch) + 1):
        work += edges(lengths[stop - 1])
        if stop < len(batch) and work + edges(lengths[stop]) <= _TASK_EDGES:
            continue
        some = batch[start:stop]
        size = run.tensor_bytes(some.encodings) // column_bytes
        columns = slice(offset, offset + size)
        if work <= _TASK_EDGES:
            yield Share(some, slice(None), columns)
        else:
            yield from (Share(some, slice(n, n + 1), columns, True) for n in range(len(run.parts)))
        start, offset, work = stop, offset + size, 0
    assert offset * column_bytes == n_bytes


def perform(
    run: RunSpec,
    encode: Encode,
    task: SolverTask,
    texts: Texts | None,
    on_head: Callable[[], object] = lambda: None,
) -> Finished:
    """Solve a task, and prepare all that the writer needs. Without `texts`, nothing is summed."""
    by_head, tally = [], Tally()
    for head, tensor in zip(task.heads, task.tensors, strict=True):
        by_head.append(kind_of(run).on_cpu(run, task.batch, head, tensor))
        on_head()
    results = Results.joined(by_head)
    if texts and not results.failures:
        tally.add_measures(Measures(run.network, texts, results))
    return Finished(encode(results), tally)


def file_by_address(address: str, folder: Folder, run: RunSpec, batches: Sequence[int]) -> None:
    """File some batches over a connection of its own, so that a solver process can do it too."""
    from attnflow.db.files.filing import file_batches

    with Database(address) as database:
        file_batches(database, folder, run, batches)
