"""Adding each run's progress to Flower, as a page and as Prometheus metrics."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flower import urls
from flower.views import BaseHandler
from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from tornado import template, web

from attnflow.db.database import Database
from attnflow.db.queue.admission import bytes_in_flight
from attnflow.db.read.status import Status, read_status
from attnflow.db.runs import all_runs, tensor_budget
from attnflow.errors import AttnflowError
from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import duration, printable
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.heartbeat import Heartbeat

_SECONDS = 2
_FINISHED_RUNS = 20
_MENU = '<ul class="app-nav navbar-nav">'
_LINK = """<li class="nav-item"><a class="nav-link{% if active_tab == 'runs' %} active{% end %}"
    href="{{ reverse_url('runs') }}">Runs</a></li>"""


class _State(NamedTuple):
    """The latest state. Whatever could not be read is left out, and never shown stale."""

    runs: list[Status]
    tensors: tuple[int, int] | None = None  # Their bytes in flight, and the budget.
    queues: dict[str, int] | None = None
    trouble: str | None = None


class _Watcher(Collector):
    """Polls on its own thread, so that a server that hangs does not stop Flower."""

    def __init__(self, database: Database, broker: Broker) -> None:
        self._database, self._broker, self.state = database, broker, _State([])

    def look(self) -> None:
        state = _State([])
        try:
            with self._database.open().read() as connection:
                runs = [read_status(connection, run.id) for run in reversed(all_runs(connection))]
                tensors = bytes_in_flight(connection), tensor_budget(connection)
            runs = [each for run in runs for each in (run, *run.experiments)]
            done = [run for run in runs if run.state == "done"]
            going = [run for run in runs if run.state != "done"]
            state = _State(going + done[:_FINISHED_RUNS], tensors)
            self.state = state._replace(queues=self._broker.queue_lengths(self._database.uuid))
        except AttnflowError as error:
            self.state = state._replace(trouble=str(error))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        runs, tensors, queues, trouble = self.state
        counts = {
            (run.run, state): getattr(run, state)
            for run in runs
            for state in ("done", "failed", "pending")
        }
        yield _gauge("run_sentences", "Sentences, by state.", counts, "run", "state")
        for name, help, value in (
            ("sentences_per_second", "Over about a minute.", _rate),
            ("seconds_left", "At that rate.", lambda run: run.seconds_left),
            ("obstacles", "Reasons why it waits.", lambda run: len(run.waiting_for)),
        ):
            yield _gauge(f"run_{name}", help, {(run.run,): value(run) for run in runs}, "run")
        lengths = {(kind,): length for kind, length in (queues or {}).items()}
        yield _gauge("queue_length", "Messages that wait.", lengths, "queue")
        in_flight, budget = tensors or (None, None)
        yield _gauge("tensor_bytes_in_flight", "Of all admitted batches.", {(): in_flight})
        yield _gauge("tensor_budget_bytes", "The most that may be in flight.", {(): budget})
        yield _gauge("up", "Whether the database and the broker answer.", {(): not trouble})


class _RunsPage(BaseHandler):  # type: ignore[misc]
    def initialize(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    def get(self) -> None:
        self.set_header("Refresh", str(_SECONDS + 1))
        words = {"duration": duration, "size": format_size, "plain": printable, "rate": _rate}
        self.render("runs.html", seen=self._watcher.state, **words)


class _Templates(template.Loader):
    """Flower's templates, plus the page of runs and a link to it."""

    def _create_template(self, name: str) -> template.Template:
        folder = Path(__file__).parent if name == "runs.html" else Path(self.root)
        text = (folder / name).read_text(encoding="utf-8").replace(_MENU, _MENU + _LINK)
        return template.Template(text, name=name, loader=self)


def add_to_flower(database: Database, broker: Broker) -> None:
    REGISTRY.register(watcher := _Watcher(database, broker))
    watcher.look()
    Heartbeat(watcher.look, _SECONDS).start()
    urls.handlers.insert(0, web.url("/runs", _RunsPage, {"watcher": watcher}, name="runs"))
    urls.settings["template_loader"] = _Templates(urls.settings["template_path"])


def _rate(run: Status) -> float | None:
    return run.rate if run.state in ("reading", "running") and not run.waiting_for else None


def _gauge(name: str, help: str, values: dict[Any, Any], *labels: str) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"attnflow_{name}", help, labels=labels)
    for key, value in values.items():
        if value is not None:
            gauge.add_metric(key, float(value))
    return gauge
