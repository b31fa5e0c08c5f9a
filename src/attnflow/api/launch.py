"""Starting a run, or taking one up again."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from attnflow.api.run import Run, settle_budget
from attnflow.attention.hub import Pin, pin
from attnflow.core.settings import FIELD_TARGET, Options, Settings
from attnflow.db.backends.address import Address
from attnflow.db.database import NAMING_LOCK, Database
from attnflow.db.read.status import Status, read_status
from attnflow.db.runs import RunSpec, create_run, find_run, resume_run
from attnflow.errors import SettingsError
from attnflow.figures.progress import Progress
from attnflow.helpers.checks import whole_number
from attnflow.helpers.sizes import parse_size
from attnflow.producer.batching import CLUSTER_BATCH_TOKENS, LOCAL_BATCH_TOKENS
from attnflow.producer.corpus import Corpus, Source, open_corpus
from attnflow.producer.ingest import Ingest
from attnflow.producer.naming import check_name, check_same_settings, default_name
from attnflow.producer.options import Reading, ReadingOptions
from attnflow.producer.preview import Preview, preview_corpus

if TYPE_CHECKING:
    from attnflow.attention.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class RunOptions(Options, ReadingOptions, total=False):
    """The keywords of `run`, `submit` and `preview`; docs/commands.md explains each."""

    model: str | os.PathLike[str] | None
    name: str | None
    append: bool
    store: str | None
    top_edges: int | None
    batch_tokens: int | None
    tensor_budget: int | str | None


def run(
    corpus: Source,
    db: Address = None,
    *,
    device: str = "auto",
    progress: bool | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Store the flows of a corpus, computed on this machine. Called again, it resumes.

    `corpus` is a path, a list of paths, a data frame, or any iterable of strings or dicts.
    `progress` is shown by default in a terminal or a notebook.
    """
    with prepare(corpus, db, dict(options), LOCAL_BATCH_TOKENS) as plan:
        from attnflow.attention.loading import load_model
        from attnflow.workers.local import LocalRunner

        settings, database = plan.tokenizer.settings, plan.database
        model = load_model(Pin.of(settings), device, settings.weights)
        spec = plan.open_run()
        log.info("Run %s: %s on %s.", spec.name, settings.model, model.device)

        def status() -> Status:
            with database.read() as connection:
                return read_status(connection, spec.id)

        with Progress(progress) as shown:
            plan.store(spec, shown, lambda: None)
            if status().pending:
                shown.solving(status())
                LocalRunner(database, spec, model).work(lambda: shown.solving(status()))
        return Run(database, spec)


def submit(
    corpus: Source,
    db: Address = None,
    broker: str | None = None,
    *,
    progress: bool | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Store a corpus for the cluster's workers, and return without waiting for them."""
    from attnflow.workers.cluster.broker import Broker
    from attnflow.workers.cluster.dispatcher import Dispatcher

    (redis := Broker(broker)).check()
    with (
        prepare(corpus, db, dict(options), CLUSTER_BATCH_TOKENS) as plan,
        Progress(progress) as shown,
    ):
        spec, database = plan.open_run(), plan.database
        dispatcher = Dispatcher(database, redis)

        def enqueue() -> None:
            with database.write() as connection:
                resume_run(connection, spec.id, on_cluster=True)
            dispatcher.dispatch()

        plan.store(spec, shown, enqueue)
        return Run(database, spec, redis.address)


def preview(corpus: Source, db: Address = None, **options: Unpack[RunOptions]) -> Preview:
    """How `run` or `submit` would read a corpus, and the disk it would take. Stores nothing."""
    with prepare(corpus, db, dict(options), LOCAL_BATCH_TOKENS, storing=False) as plan:
        return preview_corpus(
            plan.corpus, plan.tokenizer, plan.name, plan.database.backend.engine.name
        )


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check that needs no writing."""

    database: Database
    corpus: Corpus
    tokenizer: "Tokenizer"
    name: str
    append: bool
    batch_tokens: int
    budget: int | None

    def open_run(self) -> RunSpec:
        settings, info = self.tokenizer.settings, self.tokenizer.info
        with self.database.create().write() as connection:
            self.database.backend.lock(connection, NAMING_LOCK, wait=True)
            spec = find_run(connection, self.name) or create_run(
                connection, self.name, settings, info.n_layers, info.n_heads
            )
        check_same_settings(spec, settings)
        settle_budget(self.database, self.budget)
        return spec

    def store(self, spec: RunSpec, shown: Progress, after_window: Callable[[], None]) -> None:
        def on_window(count: int) -> None:
            after_window()
            shown.counting("Reading", count, self.corpus.size)

        Ingest(self.database, spec, self.tokenizer, self.batch_tokens).store(
            self.corpus, on_window, append=self.append
        )


@contextmanager
def prepare(
    source: Source, db: Address, options: dict[str, Any], batch_tokens: int, *, storing: bool = True
) -> Iterator[Plan]:
    """The quick checks come first, before transformers is imported."""
    reading = Reading.take_from(options)
    name, append = options.pop("name", None), bool(options.pop("append", False))
    check_name(name)
    if append and name is None:
        raise SettingsError("--append needs the --name of the run to grow.")
    if (wanted := options.pop("batch_tokens", None)) is not None:
        batch_tokens = whole_number("batch_tokens", wanted)
    if (budget := options.pop("tensor_budget", None)) is not None:
        budget = parse_size("--tensor-budget", budget)
    if reading.target_field and options.get("target") is None:
        options["target"] = FIELD_TARGET
    if bool(reading.target_field) != (options.get("target") == FIELD_TARGET):
        raise SettingsError("Give --target, or --target-field NAME, but not both.")
    settings = Settings.from_options(**options)
    with Database(db) as database:
        if storing:
            database.check_writable()
        with open_corpus(source, reading, streaming=name is not None and not append) as corpus:
            pinned = pin(settings.model, settings.revision)
            from attnflow.attention.tokenizer import Tokenizer

            tokenizer = Tokenizer.load(pinned, settings)
            yield Plan(
                database,
                corpus,
                tokenizer,
                name or default_name(corpus, tokenizer.settings),
                append,
                batch_tokens,
                budget,
            )
