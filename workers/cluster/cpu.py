"""A CPU worker's job: one head of one batch, from the tensor store to the database."""

from functools import partial

import numpy as np

from attnflow.core.network.layout import NUMBER
from attnflow.db.queue import jobs
from attnflow.db.runs import RunSpec
from attnflow.db.stores import store_of
from attnflow.db.summaries import update_summaries
from attnflow.flow.compiling import working_time
from attnflow.flow.warmup import warm_up
from attnflow.workers.cluster.handler import Handler
from attnflow.workers.cluster.lease import Lease
from attnflow.workers.kinds import kind_of


class CpuHandler(Handler):
    kind = "cpu"

    @staticmethod
    def warm_up() -> None:
        warm_up()

    def prepare(self, run: RunSpec) -> bool:
        return True

    def work(self, run: RunSpec, lease: Lease) -> str:
        with lease:
            try:
                return self._solve(run, lease)
            except Exception as error:
                return self.recover(run, lease, error)

    def _solve(self, run: RunSpec, lease: Lease) -> str:
        batch, name, head = lease.claim.batch, lease.claim.tensors, lease.claim.head
        assert head is not None
        data = self.dispatcher.tensors.get(name, head)
        size = run.tensor_bytes(batch.encodings) // len(run.parts)
        if data is None or len(data) != size:
            fault = data is not None and f"its tensor had {len(data):,} bytes, not {size:,}"
            lease.transact(partial(jobs.recompute, fault=fault or None))
            self.dispatcher.dispatch(sweep=True)
            return f"{fault or 'its tensor is missing'}, and will be computed again"
        began = working_time()
        results = lease.halt.run(kind_of(run).on_cpu, run, batch, head, np.frombuffer(data, NUMBER))
        rows = store_of(self.database, run).encode(results)
        write, solving = self.writer(run, [rows]), working_time() - began
        # Deleted first, since the commit may free these bytes in the budget, or end the run.
        self.dispatcher.tensors.discard(name, [head])
        if not (ended := lease.transact(partial(jobs.complete, write=write, solving=solving))):
            return "dropped: the job was withdrawn meanwhile"
        self.note(run.id, None)
        if ended == jobs.Ended.BATCH:  # Only a finished batch frees any of the budget.
            self.dispatcher.dispatch()
            update_summaries(self.database, run)
        return "flows stored" + f", but {len(results.failures)} failed" * bool(results.failures)
