"""The Celery app, as `celery -A attnflow.workers` finds it.

It is configured by `ATTNFLOW_DB`, `ATTNFLOW_BROKER`, `ATTNFLOW_TENSOR_STORE`, `ATTNFLOW_DEVICE` and
`ATTNFLOW_WAIT`. Celery delivers, runs the pools and sends events. What must not be lost is kept in
the database instead, so there are no late acknowledgements, retries, countdowns or result backend.
"""

import gc
import logging
import math
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import Any

from celery import bootsteps, signals
from celery.exceptions import TimeLimitExceeded, WorkerLostError, WorkerTerminate
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Queue
from redis.exceptions import OutOfMemoryError

from attnflow.core.retry import retry_for
from attnflow.db.database import Database
from attnflow.db.queue.patrol import Message
from attnflow.db.queue.presence import KINDS
from attnflow.errors import AttnflowError, DatabaseUnavailableError
from attnflow.helpers.machine import usable_cores
from attnflow.helpers.text import count
from attnflow.workers.cluster.broker import TASKS, Broker, queue_name
from attnflow.workers.cluster.handler import Handler
from attnflow.workers.cluster.main_process import MainProcess

log = logging.getLogger(__name__)
logging.getLogger("attnflow").setLevel(logging.INFO)

_broker = Broker()
app = _broker.app
app.conf.update(
    task_queues=[Queue(queue_name(kind), routing_key=queue_name(kind)) for kind in KINDS],
    task_default_queue=queue_name("cpu"),
    # A hanging job's lease is renewed for ever by its thread, so jobs need a time limit.
    task_time_limit=float(os.environ.get("ATTNFLOW_JOB_SECONDS") or 3600),
    # CUDA does not survive a fork, and nor do the main process's threads and SQLite connections.
    worker_pool_start_method="spawn",
    worker_proc_alive_timeout=120,
    worker_lost_wait=1,
    worker_prefetch_multiplier=1,
    worker_enable_prefetch_count_reduction=False,
    worker_cancel_long_running_tasks_on_connection_loss=True,  # Only silences a warning.
    worker_consumer=f"{__name__}:_SturdyConsumer",
    worker_send_task_events=True,
    worker_redirect_stdouts=False,
    worker_log_format="%(asctime)s %(levelname)s %(message)s",
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    broker_channel_error_retry=True,  # Or a full Redis would stop the worker.
)

# How the main process tells its pool which queues it serves.
_KINDS_VARIABLE = "ATTNFLOW_WORKER_KINDS"
_EVENT_SECONDS = 0.2
_mains: list[MainProcess] = []
_warm_ups: dict[str, Future[None]] = {}
_handlers: dict[str, Handler] = {}


def _handler_class(kind: str) -> Any:
    return getattr(import_module(f"attnflow.workers.cluster.{kind}"), f"{kind.capitalize()}Handler")


def _handle(kind: str, worker: str, database: str, message: Message) -> str:
    if kind not in _handlers:
        if kind in _warm_ups:
            _warm_ups[kind].exception()  # Wait. If the warm-up failed, the job will say why.
        _handlers[kind] = _handler_class(kind)(worker, Database().open(), _broker)
    try:
        answer = _handlers[kind].handle(database, message)
    except (AttnflowError, MemoryError) as error:  # A MemoryError would stop the whole worker.
        log.warning("%s", error)
        answer = f"put off ({type(error).__name__}); it will be sent again"
    head = "" if message.head is None else f", head {message.head}"
    size = count(message.sentences, "sentence")
    return f"{message.run}, batch {message.batch}{head}, {size}: {answer}"


class _SturdyConsumer(Consumer):
    _flush_at = 0.0

    def on_send_event_buffered(self) -> None:
        """Send Flower its events in bundles. One by one, they are a tenth of a job's fixed cost."""
        if (now := time.monotonic()) >= self._flush_at:
            self._flush_at = now + _EVENT_SECONDS
            self.hub.call_later(_EVENT_SECONDS, self._flush_events)

    def start(self) -> None:
        """A pool process that dies at start-up is replaced like any other. Celery would exit."""
        self.pool.did_start_ok = lambda: True
        try:
            super().start()
        except WorkerTerminate as stop:
            if stop.__cause__:  # After an error, such as too many open files, Celery exits with 0.
                self.controller.exitcode = stop.code
            raise

    def on_connection_error_after_connected(self, error: Exception) -> None:
        """kombu 5.7 can fail while it closes a broken connection, which would end the worker."""
        try:
            super().on_connection_error_after_connected(error)
        except Exception:
            log.debug("Could not close the broken connection.", exc_info=True)
        if isinstance(error, OutOfMemoryError):
            log.warning("Redis at %s is full; waiting for room under its maxmemory.", _broker.label)
        time.sleep(1)  # A full Redis connects at once and then refuses, over and over.


class _OnceAMinute(logging.Filter):
    """Logs the same warning at most once a minute, or a server that is down would fill the log."""

    def __init__(self) -> None:
        self._said: dict[object, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        record.exc_info, now = None, time.monotonic()
        self._said = {text: then for text, then in self._said.items() if now - then < 60}
        return self._said.setdefault(record.getMessage(), now) is now


for _name in (__name__, "celery.worker.consumer.consumer"):
    logging.getLogger(_name).addFilter(_OnceAMinute())


class _WatchedRequest(Request):
    """Runs in the main process, and expires a job's lease as soon as its pool process dies."""

    def on_failure(self, exc_info: Any, *arguments: Any, **options: Any) -> Any:
        if issubclass(exc_info.type, WorkerLostError | TimeLimitExceeded):
            for main in _mains:
                main.abandoned_jobs.put(self.kwargs["job"])
        return super().on_failure(exc_info, *arguments, **options)


@app.task(name=TASKS["gpu"], bind=True, Request=_WatchedRequest)
def attention(task: Any, database: str, **message: Any) -> str:
    return _handle("gpu", task.request.hostname, database, Message(**message))


@app.task(name=TASKS["cpu"], bind=True, Request=_WatchedRequest)
def max_flow(task: Any, database: str, **message: Any) -> str:
    return _handle("cpu", task.request.hostname, database, Message(**message))


@signals.celeryd_init.connect
def _choose_concurrency(conf: Any, options: dict[str, Any], **details: Any) -> None:
    """Celery's default is every core of the machine, however few of them this process may use."""
    queues = options.get("queues") or []
    # A quarter of a CPU job is spent waiting for Redis and the database.
    processes = math.ceil(usable_cores() * 4 / 3)
    conf.worker_concurrency = 1 if list(queues) == [queue_name("gpu")] else processes


class _MainProcessStep(bootsteps.StartStopStep):
    def create(self, worker: Any) -> MainProcess:
        database, queues = Database(), worker.app.amqp.queues
        retry_for(
            DatabaseUnavailableError, float(os.environ.get("ATTNFLOW_WAIT") or 0), database.create
        )
        kinds = [kind for kind in KINDS if queue_name(kind) in queues.consume_from]
        for kind in kinds:
            queues.select_add(queue_name(kind, database.uuid))
        os.environ[_KINDS_VARIABLE] = " ".join(kinds)
        _mains.append(MainProcess(worker.hostname, kinds, worker.concurrency, database, _broker))
        return _mains[-1]

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


app.steps["worker"].add(_MainProcessStep)


@signals.worker_shutting_down.connect
def _wind_down(**details: Any) -> None:
    for main in _mains:
        main.wind_down()


@signals.worker_process_init.connect
def _warm_up(**details: Any) -> None:
    """Import and compile on a thread: Celery kills a pool process that is slow to start."""
    gc.set_threshold(100_000)  # Collect rarely: Numba and torch hold many objects.
    starter = ThreadPoolExecutor(1)
    for kind in os.environ.get(_KINDS_VARIABLE, "").split():
        _warm_ups[kind] = starter.submit(lambda name: _handler_class(name).warm_up(), kind)


@signals.worker_process_shutdown.connect
def _finish_uploads(**details: Any) -> None:
    for handler in _handlers.values():
        handler.close()
