"""A GPU worker's job: run the model on one batch, and upload the output to the tensor store."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from attnflow.core import timers
from attnflow.core.arrays import Floats
from attnflow.core.arriving import Arriving
from attnflow.core.batches import Batch, ModelOutput
from attnflow.db.database import Database
from attnflow.db.provenance import add_provenance
from attnflow.db.queue import jobs
from attnflow.db.runs import RunSpec
from attnflow.errors import (
    BrokerError,
    DatabaseUnavailableError,
    DeviceError,
    InputError,
    ModelError,
    RunStoppedError,
)
from attnflow.helpers.sizes import format_size
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.checkpoints import Checkpoints, device_name
from attnflow.workers.cluster.handler import Handler
from attnflow.workers.cluster.lease import Lease
from attnflow.workers.kinds import kind_of, queue_next_rounds, run_model

log = logging.getLogger(__name__)


class GpuHandler(Handler):
    kind = "gpu"

    def __init__(self, name: str, database: Database, broker: Broker) -> None:
        super().__init__(name, database, broker)
        self._checkpoints = Checkpoints()
        self._refusals: dict[int, tuple[float, str]] = {}  # By run: when its model failed, and why.
        self._recorded: set[int] = set()  # The runs whose provenance names this worker's device.
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    @staticmethod
    def warm_up() -> None:
        from attnflow.attention.devices import choose_devices, cuda_trouble

        device = ",".join(map(str, choose_devices(device_name())))
        if (device, device_name()) != ("cpu", "auto"):
            log.info("Attention runs on %s.", device)
        elif not cuda_trouble():
            log.info("No GPU found: attention runs on the CPU.")

    def prepare(self, run: RunSpec) -> bool:
        since, refusal = self._refusals.pop(run.id, (0.0, ""))
        settings = kind_of(run).model_settings(run)
        loads = not self._checkpoints.holds(settings)
        if not refusal or time.monotonic() - since > timers.BLOCKED:
            if loads and not refusal:
                self.note(run.id, f"loading {run.settings.model}")
            try:
                check = None if run.id in self._recorded else kind_of(run).check_model
                model = self._checkpoints.model_for(settings, check, task_head=run.needs.task_head)
            except InputError as error:
                log.warning("%s", error)
                since, refusal = time.monotonic(), str(error)
                if isinstance(error, DeviceError):
                    self.note(run.id, refusal, blocks=True)
                    self._restart()
            else:
                if loads or refusal:
                    self.note(run.id, None)
                if run.id not in self._recorded:
                    self.database.transact(add_provenance, run.id, model.provenance)
                    self._recorded.add(run.id)
                return True
        self._refusals[run.id] = (since, refusal)
        self.note(run.id, refusal, blocks=True)
        return False

    def work(self, run: RunSpec, lease: Lease) -> str:
        outcome = self._do(run, lease)
        if run.parent_id:
            # If this is cut short, the main process, or else `wait`, makes up for it.
            with suppress(DatabaseUnavailableError, RunStoppedError):
                queue_next_rounds(self.database, run.parent_id)
            self.dispatcher.dispatch()
        return outcome

    def _do(self, run: RunSpec, lease: Lease) -> str:
        with ExitStack() as unless_uploading:
            unless_uploading.enter_context(lease)
            try:
                output = lease.halt.run(self._on_model, run, lease.claim.batch)
                if output.tensors is None:
                    self._complete(run, lease, output)
                    return "answers stored" if output.again else f"{run.kind} stored"
            except ModelError as error:
                log.warning("%s", error)
                try:
                    self.recover(run, lease, error)
                finally:
                    self._restart()
            except Exception as error:
                return self.recover(run, lease, error)
            unless_uploading.pop_all()
        self.close()
        self._upload = self._uploader.submit(self._deliver, run, lease, output, output.tensors)
        # Wait for a suspect batch's upload, or a crash in the next batch would count against it.
        if lease.claim.suspect:
            self.close()
        device = self._checkpoints.model_for(run.settings).device
        return f"{format_size(output.tensors.nbytes)} of attention from {device}"

    def close(self) -> None:
        """Wait for the last upload, which otherwise overlaps with the next forward pass."""
        if self._upload and (error := self._upload.exception()):
            log.warning("%s", error)
        self._upload = None

    def _on_model(self, run: RunSpec, batch: Batch) -> ModelOutput:
        """Run the batch. On an error, unload any other models to free memory, and try once more."""
        settings = kind_of(run).model_settings(run)
        model = self._checkpoints.model_for(settings, task_head=run.needs.task_head)
        attempt = partial(run_model, self.database, model, run, batch)
        try:
            return attempt()
        except DeviceError:
            raise
        except (InputError, MemoryError):
            if not self._checkpoints.make_room(settings):
                raise
        return attempt()

    def _restart(self) -> NoReturn:
        """Exit, since only a new process repairs a broken CUDA context. Celery starts one."""
        self.close()
        os._exit(1)

    def _complete(self, run: RunSpec, lease: Lease, output: ModelOutput) -> None:
        write = self.writer(run, output.results)
        if stored := lease.transact(
            partial(jobs.complete_model_job, write=write, again=output.again)
        ):
            self.note(run.id, None)
        self.dispatcher.dispatch(sweep=not stored)

    def _deliver(self, run: RunSpec, lease: Lease, output: ModelOutput, tensors: Arriving) -> None:
        with lease:
            try:
                if self._put(run, lease, tensors.result()):
                    self._complete(run, lease, output)
                else:
                    self.dispatcher.dispatch(sweep=True)
            except Exception as error:
                self.dispatcher.tensors.discard(lease.claim.tensors, run.parts)
                self.recover(run, lease, error)

    def _put(self, run: RunSpec, lease: Lease, tensors: Floats) -> bool:
        """Upload, retrying a while if the store is down or full. False if the lease was lost."""
        deadline = time.monotonic() + timers.GRACE
        while lease.transact(jobs.renew):
            try:
                self.dispatcher.tensors.put(lease.claim.tensors, run.parts, tensors)
                return True
            except BrokerError:
                if time.monotonic() > deadline:
                    raise
            if len(lease.claim.batch) > 1 and self.dispatcher.tensors.can_never_hold(
                tensors.nbytes
            ):
                lease.transact(
                    partial(jobs.report_failure, reason="too large for the tensor store")
                )
            time.sleep(0.2)
        return False
