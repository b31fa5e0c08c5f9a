"""Starting or resuming a run."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnflow.api.run import Run, apply_budget, warn_of_results
from attnflow.attention.checkpoints.hub import model_type_of, pin_for
from attnflow.attention.sources import CheckpointKey
from attnflow.core.options.declaring import take
from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance, describe_call
from attnflow.db import control
from attnflow.db.backends.address import Address
from attnflow.db.database import NAMING_LOCK, Database
from attnflow.db.files import location
from attnflow.db.files.checking import check_files_of
from attnflow.db.files.folder import Folder
from attnflow.db.provenance import add_provenance
from attnflow.db.queue.grouping import (
    CLUSTER_BATCH_TOKENS,
    GPU_BATCH_TOKENS,
    LOCAL_BATCH_TOKENS,
    Limits,
    group_by_length,
)
from attnflow.db.queue.presence import read_live_workers
from attnflow.db.read.outdated import new_name, why_not_continued
from attnflow.db.read.texts import is_shuffled
from attnflow.db.runs import (
    RunSpec,
    check_not_cancelled,
    create_run,
    find_run,
    lock_run,
    read_run,
    resume_run,
)
from attnflow.errors import DatabaseError, RunConflictError
from attnflow.figures.terminal.progress import Progress
from attnflow.producer.corpus import Corpus, Source, open_corpus
from attnflow.producer.ingest import Ingest
from attnflow.producer.naming import check_same_settings, default_name
from attnflow.producer.options import Reading, Storing
from attnflow.producer.preview import Preview, preview_corpus
from attnflow.version import MATHS_VERSION

if TYPE_CHECKING:
    from attnflow.attention.tokenizing.reader import Reader

log = logging.getLogger(__name__)

Call = Callable[[str | None], str]  # The user's command, as given or with another name for the run.


def run(
    corpus: Source,
    db: Address = None,
    *,
    device: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> Run:
    """Compute a corpus's flows on this machine, and store them. Call it again to resume.

    `corpus` is a path, a list of paths, a data frame, or any iterable of strings or dicts.
    `progress` is shown by default in a terminal or a notebook.
    """
    call = partial(describe_call, "run", corpus, options | {"device": device})
    with prepare(corpus, db, dict(options), LOCAL_BATCH_TOKENS, progress) as plan:
        from attnflow.db.summaries import update_summaries
        from attnflow.workers.local.runner import LocalRunner

        settings, database = plan.tokenizer.settings, plan.database
        model = CheckpointKey.by(settings).load(device).for_weights(settings)
        spec = plan.open_run(call)
        log.info("Run %s: %s on %s.", spec.name, settings.model, model.device)
        if model.device.type != "cpu" and not plan.storing.batch_tokens:
            plan = replace(plan, batch_tokens=GPU_BATCH_TOKENS)
        LocalRunner(database, spec, model, plan.shown.solving).work(partial(plan.store, spec))
        update_summaries(database, spec, always=True)
        warn_of_results(database, spec)
        return Run(database, spec)


def submit(
    corpus: Source,
    db: Address = None,
    broker: str | None = None,
    *,
    tensor_store: str | PathLike[str] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Run:
    """Store a corpus for the cluster's workers, and return without waiting for them.

    The workers choose the tensor store. Passing `tensor_store` only warns if they use another.
    """
    from attnflow.workers.cluster.broker import Broker
    from attnflow.workers.cluster.dispatcher import Dispatcher
    from attnflow.workers.cluster.tensors import Tensors

    (redis := Broker(broker)).check()
    address = None if tensor_store is None else fspath(tensor_store)
    Tensors(redis, "", address)
    with prepare(corpus, db, dict(options), CLUSTER_BATCH_TOKENS, progress) as plan:
        spec, database = (
            plan.open_run(partial(describe_call, "submit", corpus, options), on_cluster=True),
            plan.database,
        )
        dispatcher = database.with_retries(partial(Dispatcher, database, redis))
        plan.store(spec, dispatcher.dispatch, on_cluster=True)
        if (stores := Tensors(redis, database.uuid, address)).label:
            for dispute in stores.mismatches(
                database.transact(read_live_workers, write=False).workers
            ):
                log.warning("%s", dispute)
        return Run(database, spec, redis.address)


def preview(
    corpus: Source, db: Address = None, *, progress: bool | None = None, **options: Any
) -> Preview:
    """A dry run: how `run` or `submit` would read a corpus, and the disk space needed."""
    with prepare(corpus, db, dict(options), LOCAL_BATCH_TOKENS, progress, writing=False) as plan:
        with suppress(DatabaseError):  # A dry run needs no working database.
            plan.check_resumable(partial(describe_call, "run", corpus, options))
        kind, counting = plan.store_kind, plan.shown.counting
        return preview_corpus(plan.corpus, plan.tokenizer, plan.name, kind, counting)


@dataclass(frozen=True)
class Plan:
    """A checked request for a run. Nothing has been written yet."""

    database: Database
    corpus: Corpus
    tokenizer: "Reader"
    name: str
    storing: Storing
    batch_tokens: int
    shown: Progress
    shuffled: bool
    files: Path | None  # As the user gave it.

    @property
    def store_kind(self) -> str:
        """The kind of database that holds the results itself, or else "files"."""
        with suppress(DatabaseError):  # A dry run needs no working database.
            if self.files or (self.database.format() and location.folder_of(self.database.open())):
                return "files"
        return self.database.dialect

    def check_resumable(self, call: Call) -> None:
        """Refuse an existing run of other mathematics, settings or shuffling. It writes nothing."""
        exists = self.database.format() is not None
        if known := exists and self.database.open().transact(find_run, self.name, write=False):
            if known.maths_version != MATHS_VERSION:
                # An --append names only a part of the run's corpus.
                again = None if self.storing.append else call(new_name(known.name))
                why = self.database.transact(why_not_continued, known, again, write=False)
                raise RunConflictError(why)
            check_same_settings(known, self.tokenizer.settings)
            if self.database.transact(is_shuffled, known.id, write=False) is (not self.shuffled):
                had, fix = ("real", "Leave out") if self.shuffled else ("shuffled", "Give")
                raise RunConflictError(
                    f"The run {known.name} has {had} sentences, and a mean must not mix real ones "
                    f"with shuffled ones. {fix} --shuffle-words, or choose another --name."
                )

    def open_run(self, call: Call, *, on_cluster: bool = False) -> RunSpec:
        """A new run is `on_cluster` from the start, or `status` would advise `attnflow run`."""
        settings, info = self.tokenizer.settings, self.tokenizer.info
        self.check_resumable(call)  # Before any upgrade, which cannot be undone.
        uuid = self.database.create().uuid
        with self.database.write() as connection:
            self.database.backend.lock(connection, NAMING_LOCK, wait=True)
            if self.files:
                location.choose(self.database, connection, Folder(self.files, uuid))
            about = {
                "caveat": info.caveat,
                "attention_layers": info.layers and json.dumps(info.layers),
                "in_files": location.has_files(connection) or None,
            }
            spec = find_run(connection, self.name) or create_run(
                connection, self.name, info.network(settings), on_cluster=on_cluster, **about
            )
        check_same_settings(spec, settings)
        given = Provenance((call(None),), (), info.task.kind if info.task else "")
        self.database.transact(add_provenance, spec.id, given)
        budget = apply_budget(self.database, self.storing.tensor_budget)
        if spec.in_files:  # Before more work is spent on it.
            check_files_of(self.database, spec.id, thoroughly=False)
            limits = Limits.of(spec, self.batch_tokens, budget)
            control.redo_lost(self.database, spec, partial(group_by_length, limits=limits))
        return spec

    def store(
        self, spec: RunSpec, start_work: Callable[[], None] = lambda: None, on_cluster: bool = False
    ) -> None:
        """Store the corpus, and call `start_work` after each chunk of sentences.

        The run is marked as resumed only after the first chunk, because until then the corpus may
        be refused. Resuming undoes a `cancel` from before this call, but not a `cancel` during it.
        """
        resumed = False
        forgiven = self.database.transact(read_run, spec.id, write=False).cancelled

        def go_on(connection: Any) -> None:
            lock_run(connection, spec.id)
            if resumed or not forgiven:
                check_not_cancelled(connection, spec.id)
            if not resumed:
                resume_run(connection, spec.id, on_cluster=on_cluster)

        def on_window(count: int) -> None:
            nonlocal resumed
            self.database.transact(go_on)
            if forgiven and not resumed:
                log.warning("The run %s was cancelled; this resumes all of it.", spec.name)
            resumed = True
            self.shown.counting("Reading", count, self.corpus.size)
            start_work()

        Ingest(self.database, spec, self.tokenizer, self.batch_tokens).store(
            self.corpus, on_window, append=self.storing.append, overlap=self.storing.overlap
        )


@contextmanager
def prepare(
    source: Source,
    db: Address,
    options: dict[str, Any],
    batch_tokens: int,
    progress: bool | None = None,
    *,
    writing: bool = True,
) -> Iterator[Plan]:
    """Check a request. The quick checks come first, before transformers is imported."""
    reading, storing = Reading.take_from(options), Storing(**take(Storing, options))
    settings = Settings.from_options(**reading.with_implied_target(options))
    reading.adopt_settings(settings)
    files = location.given_or_from_environment(storing.files)
    streaming = storing.name is not None and not storing.append
    with Database(db) as database, Progress(progress) as shown:
        reading.on_progress = shown.scanning
        pin = cache(partial(pin_for, settings))  # It may ask the Hub, so quick refusals go first.
        reading.model_type = cache(lambda: model_type_of(pin()))
        if writing:
            database.check_writable()
            location.check_choice(database, files)
        with open_corpus(source, reading, streaming=streaming) as corpus:
            pinned = pin()
            from attnflow.attention.modalities import load_reader

            tokenizer = load_reader(pinned, reading.with_images(settings))
            reading.check_pairs(tokenizer)
            reading.check_classes(tokenizer)
            name = storing.name or default_name(corpus, tokenizer.settings)
            batch_tokens = storing.batch_tokens or batch_tokens
            yield Plan(
                database,
                corpus,
                tokenizer,
                name,
                storing,
                batch_tokens,
                shown,
                reading.shuffle_words,
                files,
            )
