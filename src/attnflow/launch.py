"""Starting a run, or taking one up again."""

import logging
import os
from typing import TYPE_CHECKING, Unpack

from attnflow.attention.hub import pin
from attnflow.db.address import Address
from attnflow.db.database import NAMING_LOCK, Database
from attnflow.db.runs import RunSpec, create_run, find_run, resume_run
from attnflow.db.status import Status, read_status
from attnflow.figures.progress import Progress
from attnflow.producer.batching import CLUSTER_BATCH_TOKENS, LOCAL_BATCH_TOKENS
from attnflow.producer.corpus import Source, open_corpus
from attnflow.producer.ingest import Ingest
from attnflow.producer.naming import check_name, check_same_settings, default_name
from attnflow.settings import DEFAULT_MODEL, Options, Settings, whole_number
from attnflow.sizes import parse_size
from attnflow.stored import Run, settle_budget

if TYPE_CHECKING:
    from attnflow.attention.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class RunOptions(Options, total=False):
    """The keywords of `run` and `submit`, beyond those of `analyze`."""

    store: str | None
    top_edges: int | None


def run(
    corpus: Source,
    db: Address = None,
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    name: str | None = None,
    device: str = "auto",
    batch_tokens: int | None = None,
    encoding: str | None = None,
    progress: bool | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Store the flows of a corpus, computed on this machine. Called again, it resumes.

    `corpus` is a path, a list of paths, or any iterable of strings or dicts. `progress` is shown
    by default in a terminal or a notebook.
    """
    settings = Settings.from_options(model=model, **options)
    check_name(name)
    batch_tokens = whole_number(
        "batch_tokens", LOCAL_BATCH_TOKENS if batch_tokens is None else batch_tokens
    )
    with Database(db) as database, open_corpus(corpus, encoding) as sentences:
        database.check_writable()
        pinned = pin(settings.model, settings.revision)

        from attnflow.attention.tokenizer import Tokenizer
        from attnflow.attention.weights import load_model
        from attnflow.workers.local import LocalRunner

        tokenizer = Tokenizer.load(pinned, settings)
        network = load_model(pinned, device, settings.weights)
        spec = _open_run(database, name or default_name(sentences, tokenizer.settings), tokenizer)
        log.info("Run %s: %s on %s.", spec.name, spec.settings.model, network.device)

        def status() -> Status:
            with database.read() as connection:
                return read_status(connection, spec.id)

        with Progress(progress) as shown:
            Ingest(database, spec, tokenizer, batch_tokens).store(
                sentences, lambda n: shown.reading(n, sentences.size)
            )
            if status().pending:
                shown.solving(status())
                LocalRunner(database, spec, network).work(lambda: shown.solving(status()))
        return Run(database, spec)


def submit(
    corpus: Source,
    db: Address = None,
    broker: str | None = None,
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    name: str | None = None,
    tensor_budget: int | str | None = None,
    batch_tokens: int | None = None,
    encoding: str | None = None,
    progress: bool | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Store a corpus for the cluster's workers, and return without waiting for them."""
    from attnflow.workers.broker import Broker
    from attnflow.workers.dispatcher import Dispatcher

    settings = Settings.from_options(model=model, **options)
    check_name(name)
    batch_tokens = whole_number(
        "batch_tokens", CLUSTER_BATCH_TOKENS if batch_tokens is None else batch_tokens
    )
    budget = None if tensor_budget is None else parse_size("--tensor-budget", tensor_budget)
    (redis := Broker(broker)).check()
    with Database(db) as database, open_corpus(corpus, encoding) as sentences:
        database.check_writable()
        pinned = pin(settings.model, settings.revision)

        from attnflow.attention.tokenizer import Tokenizer

        tokenizer = Tokenizer.load(pinned, settings)
        spec = _open_run(database, name or default_name(sentences, tokenizer.settings), tokenizer)
        settle_budget(database, budget)
        dispatcher = Dispatcher(database, redis)

        def on_window(count: int) -> None:
            with database.write() as connection:
                resume_run(connection, spec.id, on_cluster=True)
            dispatcher.dispatch()
            shown.reading(count, sentences.size)

        with Progress(progress) as shown:
            Ingest(database, spec, tokenizer, batch_tokens).store(sentences, on_window)
        return Run(database, spec, redis.address)


def _open_run(database: Database, name: str, tokenizer: "Tokenizer") -> RunSpec:
    settings, shape = tokenizer.settings, tokenizer.shape
    with database.create().write() as connection:
        database.backend.lock(connection, NAMING_LOCK, wait=True)
        spec = find_run(connection, name) or create_run(
            connection, name, settings, shape.n_layers, shape.n_heads
        )
    check_same_settings(spec, settings)
    return spec
