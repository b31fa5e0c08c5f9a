"""A GPU worker's job: one batch through the model, and its tensors into Redis."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from attnflow.attention.hub import Pin
from attnflow.core.arrays import Floats
from attnflow.core.records import Attended
from attnflow.db.database import Database
from attnflow.db.queue import jobs
from attnflow.db.queue.presence import BLOCKED_SECONDS
from attnflow.db.runs import RunSpec
from attnflow.errors import BrokerError, InputError, ModelError, NoRoomError
from attnflow.helpers.sizes import format_size
from attnflow.workers import stages
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.handler import Handler
from attnflow.workers.cluster.lease import Lease
from attnflow.workers.cluster.tensors import memory

if TYPE_CHECKING:
    from attnflow.attention.model import Model

log = logging.getLogger(__name__)

# Runs take turns, so a worker that kept one model would reload for every batch.
_MODELS_KEPT = 3
_UPLOAD_SECONDS = 10.0


class _Wanted(NamedTuple):
    """Gradients need a model loaded with its task head."""

    pin: Pin
    gradients: bool

    @classmethod
    def by(cls, run: RunSpec) -> "_Wanted":
        return cls(Pin.of(run.settings), run.settings.weighting.explains)


def _device_name() -> str:
    return os.environ.get("ATTNFLOW_DEVICE") or "auto"


class GpuHandler(Handler):
    kind = "gpu"

    def __init__(self, name: str, database: Database, broker: Broker) -> None:
        super().__init__(name, database, broker)
        self._models: dict[_Wanted, Model] = {}  # The last used comes last.
        self._refusals: dict[_Wanted, tuple[float, str]] = {}
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    @staticmethod
    def warm_up() -> None:
        from attnflow.attention.devices import choose_device

        device = choose_device(_device_name())
        fallback = device.type == "cpu" and _device_name() == "auto"
        log.info(
            "No GPU found: attention runs on the CPU."
            if fallback
            else f"Attention runs on {device}."
        )

    def prepare(self, run: RunSpec) -> bool:
        wanted = _Wanted.by(run)
        since, refusal = self._refusals.get(wanted, (0.0, ""))
        if wanted in self._models:
            self._models[wanted] = self._models.pop(wanted)
            return True
        if not refusal or time.monotonic() - since > BLOCKED_SECONDS:
            if not refusal:
                self.note(run.id, f"loading {wanted.pin.model}")
            refusal = self._load(wanted)
            self._refusals[wanted] = (time.monotonic(), refusal)
        self.note(run.id, refusal or None, blocks=True)
        return not refusal

    def work(self, run: RunSpec, lease: Lease) -> str:
        model = self._models[_Wanted.by(run)]
        try:
            attended = stages.attend(model, run, lease.claim.batch)
        except Exception as error:
            with lease:
                answer = self.recover(run, lease, error)
            if isinstance(error, ModelError) and model.device.type != "cpu":
                # A broken GPU context lasts as long as its process; Celery starts another.
                self.close()
                os._exit(1)
            return answer
        self.close()
        self._upload = self._uploader.submit(self._deliver, run, lease, attended)
        # If the next batch kills this process, one that has failed before must not be blamed.
        if lease.claim.suspect:
            self.close()
        return f"{format_size(attended.tensors.nbytes)} of attention from {model.device}"

    def close(self) -> None:
        """Wait for the last upload, which runs beside the next forward pass."""
        if self._upload and (error := self._upload.exception()):
            log.warning("%s", error)
        self._upload = None

    def _load(self, wanted: _Wanted) -> str:
        """Returns why the model would not load, or nothing."""
        from attnflow.attention.loading import load_model

        for kept in (_MODELS_KEPT - 1, 0):
            while len(self._models) > kept:
                del self._models[next(iter(self._models))]
            try:
                self._models[wanted] = load_model(wanted.pin, _device_name(), wanted.gradients)
                log.info("Loaded %s on %s.", wanted.pin.model, self._models[wanted].device)
                return ""
            except InputError as error:
                refusal, crowded = str(error), isinstance(error, NoRoomError)
            if not (self._models and crowded):
                break
        log.warning("%s", refusal)
        return refusal

    def _deliver(self, run: RunSpec, lease: Lease, attended: Attended) -> None:
        hand_over = partial(jobs.hand_over, predictions=attended.predictions)
        with lease:
            try:
                if self._put(run, lease, attended.tensors) and lease.settle(hand_over):
                    self.note(run.id, None)
                    self.dispatcher.dispatch()
                else:
                    self.dispatcher.dispatch(sweep=True)
            except Exception as error:
                self.dispatcher.tensors.discard(lease.claim.tensors, run.heads)
                self.recover(run, lease, error)

    def _put(self, run: RunSpec, lease: Lease, tensors: Floats) -> bool:
        """Upload, waiting a while for a Redis that is down or full. False if the claim is gone."""
        deadline = time.monotonic() + _UPLOAD_SECONDS
        while lease.settle(jobs.renew):
            try:
                self.dispatcher.tensors.put(lease.claim.tensors, run.heads, tensors)
                return True
            except BrokerError:
                if time.monotonic() > deadline:
                    raise
            with suppress(BrokerError), self.broker.translating():
                used, limit = memory(self.broker)
                if len(lease.claim.batch) > 1 and used < limit < 3 * tensors.nbytes:
                    lease.settle(partial(jobs.report_failure, reason="too large for Redis"))
            time.sleep(0.2)
        return False
