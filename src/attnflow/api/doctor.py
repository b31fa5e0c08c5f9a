"""Checking each part that a run needs."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from attnflow.attention.checkpoints.hub import pin
from attnflow.core import timers
from attnflow.core.options.settings import Settings
from attnflow.db.backends.address import Address
from attnflow.db.database import Database
from attnflow.db.files.checking import check_all_files
from attnflow.db.files.location import folder_of
from attnflow.db.queue.presence import read_live_workers
from attnflow.db.read.waiting_for import NO_WORKER
from attnflow.db.runs import tensor_budget
from attnflow.errors import AttnflowError, BrokerError
from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import count
from attnflow.version import MATHS_VERSION
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.tensors import Tensors


class Finding(NamedTuple):
    part: str
    ok: bool
    detail: str


def examine(
    db: Address, broker: str | None, tensor_store: str | None, model: str | None, device: str
) -> Iterator[Finding]:
    """Check each part, changing nothing. A check that depends on a failed one is skipped."""
    health = _HealthChecks(db, broker, tensor_store, model, device)
    checks: dict[str, tuple[Callable[[], str], str | None]] = {
        "database": (health.database, None),
        "schema": (health.schema, "database"),
        **({"files": (health.files, "schema")} if health.has_files() else {}),
        "broker": (health.broker, None),
        **({"tensors": (health.tensors, "schema")} if tensor_store else {}),
        "gpu workers": (lambda: health.workers("gpu"), "schema"),
        "cpu workers": (lambda: health.workers("cpu"), "schema"),
        "device": (health.device, None),
        "model": (health.model, "device"),
    }
    passed: set[str | None] = {None}
    for part, (check, needs) in checks.items():
        try:
            ready = needs in passed
            finding = Finding(part, ready, check() if ready else f"Mend the {needs} first.")
        except AttnflowError as error:
            finding = Finding(part, False, str(error))
        if finding.ok:
            passed.add(part)
        yield finding


class _HealthChecks:
    """Each method describes a healthy part, or raises an error that names the fix."""

    def __init__(
        self, db: Address, broker: str | None, store: str | None, model: str | None, device: str
    ) -> None:
        self._store = store
        self._db, self._broker, self._model, self._device = db, broker, model, device
        self._uuid, self._budget = "", 0

    def database(self) -> str:
        with Database(self._db) as database:
            database.check_writable()
            return database.label

    def schema(self) -> str:
        with Database(self._db) as database:
            if (revision := database.format()) is None:
                return "none yet; the first run or worker creates it"
            with database.open().read() as connection:
                self._budget = tensor_budget(connection)
            self._uuid = database.uuid
        return f"format {revision}, tensor budget {format_size(self._budget)}"

    def has_files(self) -> bool:
        with suppress(AttnflowError), Database(self._db) as database:
            return folder_of(database.open()) is not None
        return False

    def files(self) -> str:
        """Unlike a query, this reads every file to its end."""
        with Database(self._db) as database:
            folder, n_files, n_bytes = check_all_files(database)
        return f"{folder} has {count(n_files, 'file')}, {format_size(n_bytes)}, all whole"

    def broker(self) -> str:
        broker = Broker(self._broker)
        broker.check()
        if not self._store:
            self.tensors()
        return broker.label

    def tensors(self) -> str:
        stores = self._tensors()
        if 0 < (limit := stores.limit()) < 1.5 * self._budget:
            bound = "maxmemory" if "://" in (self._store or "://") else "free space"
            raise BrokerError(
                f"{stores.label or 'Redis'} may use {format_size(limit)}, too little for the "
                f"tensor budget; raise its {bound} to {format_size(1.5 * self._budget)}, or lower "
                "--tensor-budget."
            )
        for store in stores.stores if self._store and self._uuid else ():
            store.identity()  # It must be writable.
        return str(stores.label)

    def workers(self, kind: str) -> str:
        workers: list[Any] = []
        troubles = []
        if self._uuid:
            with Database(self._db) as database, database.read() as connection:
                live = read_live_workers(connection)
            workers = live.of_kind(kind)
            troubles = [f"{n.worker}: {n.note}" for n in live.notes if n.kind == kind and n.blocks]
        if not workers:
            troubles += [
                NO_WORKER.format(kind=kind),
                *Broker(self._broker).explain_absence(self._uuid, [kind], quietly=True),
            ]
        troubles += [
            f"{worker.name} has other mathematics ({worker.version}); install this version there."
            for worker in workers
            if worker.maths_version != MATHS_VERSION
        ]
        troubles += self._on_other_brokers(workers) or self._on_other_stores(kind)
        if troubles:
            raise AttnflowError(" ".join(troubles))
        listed = ", ".join(f"{worker.name} x {worker.slots}" for worker in workers)
        if not self._store and (store := workers[0].tensor_store):
            listed += f"; give --tensor-store to check their {store} too"
        return listed

    def _on_other_brokers(self, workers: list[Any]) -> list[str]:
        """The workers not registered in this Redis. Addresses alone cannot identify a server."""
        broker = Broker(self._broker)
        with suppress(BrokerError):
            # After a restart, workers need a moment to register.
            for pause in (0, timers.BEAT + 1):
                time.sleep(pause * bool(workers))
                workers = [w for w in workers if not broker.is_registered(w.name, w.kind)]
            return [
                f"{w.name} uses another Redis ({w.broker}); give every worker the same --broker."
                for w in workers
            ]
        return []

    def _on_other_stores(self, kind: str) -> list[str]:
        """The workers on other stores. Looks twice, since a restarted store briefly seems new."""
        strangers: list[str] = []
        for pause in (0, 2 * timers.BEAT + 1) if self._uuid else ():
            time.sleep(pause)
            with Database(self._db) as database, database.read() as connection:
                live = read_live_workers(connection)
            if self._store:
                strangers = self._tensors().mismatches(live.of_kind(kind))
            else:
                strangers = [*filter(None, [live.store_mismatch(sure=False)])]
            if not strangers:
                break
        return strangers

    def _tensors(self) -> Tensors:
        return Tensors(Broker(self._broker), self._uuid, self._store)

    def device(self) -> str:
        from attnflow.attention.devices import choose_devices, cuda_trouble

        if self._device == "auto" and (trouble := cuda_trouble()):
            raise AttnflowError(trouble)
        chosen = ",".join(map(str, choose_devices(self._device)))
        fallen = (chosen, self._device) == ("cpu", "auto")
        return "cpu (PyTorch sees no GPU here)" if fallen else chosen

    def model(self) -> str:
        from attnflow.attention.loading import Checkpoint
        from attnflow.attention.tokenizing.tokenizer import Tokenizer

        pinned = pin(Settings.from_options(model=self._model).model, None)
        Tokenizer.load(pinned, Settings())
        info = Checkpoint(pinned, self._device).attention.info
        return f"{pinned.model} has {info.n_layers} layers of {info.n_heads} heads"
