"""A run in a database, as Python sees it."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnflow.api.interventions import Interventions
from attnflow.core.network import first_token
from attnflow.db import control
from attnflow.db.backends.address import Address
from attnflow.db.database import Database
from attnflow.db.files.location import absolute, check_owner, files_of, folder_of
from attnflow.db.provenance import read_provenance
from attnflow.db.queue.grouping import LOCAL_BATCH_TOKENS, Limits, group_by_length
from attnflow.db.read.deletion import unless_deleted
from attnflow.db.read.frames import Frame, Numbers
from attnflow.db.read.outdated import refuse_to_continue
from attnflow.db.read.query import query_table
from attnflow.db.read.sample import cut_off_note, first_token_note
from attnflow.db.read.status import Status, read_status
from attnflow.db.read.waiting_for import missing_workers
from attnflow.db.runs import RunSpec, all_runs, children_of, read_run, require_run, tensor_budget
from attnflow.errors import (
    AttnflowError,
    BrokerError,
    DatabaseUnavailableError,
    FilesError,
    RunStoppedError,
    SettingsError,
    WaitTimeoutError,
)
from attnflow.figures.terminal.progress import Progress
from attnflow.figures.terminal.status import pace
from attnflow.helpers.atomic import Place, creating, form_of, replacing
from attnflow.helpers.sizes import parse_size

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from attnflow.api.analysis import Analysis

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Run(Interventions):
    """A stored run. It keeps no connection open."""

    def __repr__(self) -> str:
        return f"<attnflow.Run {self.name!r} in {self._database.label}>"

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def settings(self) -> dict[str, Any]:
        stored = self._spec.stored
        return dict(stored) if isinstance(stored, dict) else stored.to_dict()

    @property
    def provenance(self) -> dict[str, Any]:
        """The `commands` that made the run, and the versions and devices it was `computed_with`."""
        with self._database:
            return self._database.transact(read_provenance, self._spec.id, write=False)._asdict()

    def status(self) -> Status:
        with self._database:
            return self._status()

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Status:
        """Wait until the run and its submitted experiments are done, logging what holds them up."""
        began = time.monotonic()
        with self._database, Progress(progress) as shown:
            while True:
                try:
                    status = self._status_after_next_rounds()
                except DatabaseUnavailableError as error:
                    reasons, state = [str(error)], f"{self.name} is out of reach"
                else:
                    if not status.unfinished:
                        warn_of_results(self._database, self._spec)
                        return status
                    current = status.unfinished[0]
                    if current is status:
                        self._database.transact(refuse_to_continue, self._spec, write=False)
                    if current.state == "cancelled":
                        raise RunStoppedError(
                            f"The run {current.run} was cancelled; `attnflow retry` resumes it."
                        )
                    shown.solving(current, named=current is not status)
                    reasons, state = current.waiting_for, f"{current.run} is at {pace(current)}"
                shown.waiting_for(reasons)
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise WaitTimeoutError(" ".join([f"After {timeout:g} s, {state}.", *reasons]))
                time.sleep(_POLL_SECONDS)

    def cancel(self) -> None:
        """Stop the work. What is done stays, and `retry` resumes the rest."""
        with self._database:
            # Between two rounds there is nothing to cancel, until the next is queued.
            while True:
                for run in self._with_experiments():
                    control.cancel(self._database.create(), run.id)
                if not self._queue_next_rounds():
                    break
            self._tell_cluster(self._on_cluster())
            if self._spec.in_files:  # So that other programs find all that is done.
                from attnflow.db.summaries import update_summaries

                with suppress(FilesError):
                    check_owner(self._database, files_of(self._database))
                    update_summaries(self._database, self._spec, always=True)

    def retry(self, tensor_budget: int | str | None = None) -> int:
        """Resume the run, and try its failed sentences again. Returns their number."""
        from attnflow.db.summaries import update_summaries

        with self._database:
            self._database.check_writable()
            self._database.transact(refuse_to_continue, self._spec, write=False)
            if folder := folder_of(self._database):
                check_owner(self._database, folder)
            budget, count = apply_budget(self._database.create(), tensor_budget), 0
            for run in self._with_experiments():
                group = partial(group_by_length, limits=Limits.of(run, LOCAL_BATCH_TOKENS, budget))
                count += control.retry(self._database, run, group)
            self._tell_cluster(self._on_cluster())
            update_summaries(self._database, self._spec, always=True)  # A kill may have cut it off.
        return count

    def delete(self) -> None:
        """Remove the run and all its results, for good."""
        with self._database:
            on_cluster = self._on_cluster()
            if folder := folder_of(self._database):
                check_owner(self._database, folder)
                control.cancel(self._database.create(), self._spec.id)
                folder.remove_run(self._spec)  # While a killed `delete` can still be repeated.
            control.delete_run(self._database.create(), self._spec.id)
            if folder:  # A worker may have filed some more.
                folder.remove_run(self._spec)
            self._tell_cluster(on_cluster)

    def to_pandas(
        self, view: str = "head_flows", *, head: Numbers = None, level: Numbers = None
    ) -> "pandas.DataFrame":
        """This run's rows of a view. `level` filters by layer in a view that has layers."""
        from attnflow.api.export import tell_what_is_missing, to_pandas

        if find_spec("pandas") is None:
            raise AttnflowError("to_pandas needs pandas; run `pip install pandas`.")
        with self._database, unless_deleted(self._database, self._spec):
            frame = Frame(self._database, self._spec, view, head, level)
            table = to_pandas(frame)
        tell_what_is_missing(frame.status)
        return table

    def export(
        self,
        path: Place,
        view: str | None = None,
        *,
        head: Numbers = None,
        level: Numbers = None,
        raw: bool = False,
        partition_by: str | Iterable[str] | None = None,
        files: Place | None = None,
    ) -> None:
        """Write a view to a .parquet, .csv or .jsonl file, or to a new folder of partitioned
        Parquet, whose name has no ending; or the whole run to a new SQLite .db, which keeps its
        results in the folder `files` if that is given.
        """
        from attnflow.api.export import tell_what_is_missing, write_folder, write_view
        from attnflow.db.read.extract import extract_run

        form = form_of(path, ("parquet", "csv", "jsonl", "db")) if Path(path).suffix else "folder"
        if form == "db" and any(choice is not None for choice in (view, head, level)):
            raise SettingsError(
                "A .db file takes the whole run; leave out --view, --head and --level."
            )
        if form != "folder" and partition_by is not None:
            raise SettingsError("--partition-by writes a folder; give -o a name with no ending.")
        if form != "db" and files is not None:
            raise SettingsError("--files is for a new database; give -o a name that ends in .db.")
        with self._database:
            if form == "db":
                folder = absolute(files) if files else None
                status = extract_run(self._database, self._spec, path, folder)
            else:
                writing = creating if form == "folder" else replacing
                with writing(path) as draft, unless_deleted(self._database, self._spec):
                    frame = Frame(self._database, self._spec, view or "head_flows", head, level)
                    status = frame.status
                    if form == "folder":
                        write_folder(frame, draft, partition_by)
                    else:
                        write_view(frame, draft, form, raw=raw)
        tell_what_is_missing(status)

    def report(
        self,
        path: Place,
        *,
        section: str | None = None,
        size: str | tuple[float, float] | None = None,
    ) -> None:
        """Write one HTML page about the run. One `section` of it may also be saved as .pdf, .svg or
        .png, with a `size` in inches, or as .csv.
        """
        from attnflow.figures.pages.report import report_page
        from attnflow.figures.pages.saving import Saving

        saving = Saving.checked(path, section, size)
        with self._database, replacing(path) as draft, unless_deleted(self._database, self._spec):
            saving.write(report_page(self._database, self._spec), draft)

    def analyze(self, sentence: int, *, device: str = "auto") -> "Analysis":
        """The `Analysis` of one of the run's sentences. Edges not stored are recomputed."""
        from attnflow.api.stored_analysis import stored_analysis

        with self._database, unless_deleted(self._database, self._spec):
            return stored_analysis(self._database, self._spec, sentence, device)

    def _status(self) -> Status:
        with self._database.read(snapshot=True) as connection:
            status = read_status(connection, self._spec.id)
            absent = missing_workers(connection, read_run(connection, self._spec.id))
        if absent and status.waiting_for:
            more = self._broker.explain_absence(self._database.uuid, absent)
            return replace(status, waiting_for=status.waiting_for + more)
        return status

    def _status_after_next_rounds(self) -> Status:
        """Between two rounds of an experiment, all that is submitted is done for a moment."""
        while (status := self._status()).experiments and not status.unfinished:
            if not self._queue_next_rounds():
                return self._status()
        return status

    def _queue_next_rounds(self) -> bool:
        from attnflow.workers.kinds import queue_next_rounds

        return queue_next_rounds(self._database, self._spec.id)

    def _on_cluster(self) -> bool:
        with self._database.read() as connection:
            rows = [read_run(connection, self._spec.id), *children_of(connection, self._spec.id)]
        return any(row.on_cluster for row in rows)

    def _with_experiments(self) -> list[RunSpec]:
        with self._database.read() as connection:
            return [self._spec, *map(RunSpec.from_row, children_of(connection, self._spec.id))]

    def _tell_cluster(self, on_cluster: bool) -> None:
        """Free the run's tensors at once. Only workers send jobs, as they know their broker."""
        from attnflow.workers.cluster.dispatcher import Dispatcher

        try:
            if on_cluster:
                Dispatcher(self._database, self._broker).sweep()
        except BrokerError:
            where = self._broker.label
            log.info("Redis does not answer at %s; the workers will free its tensors.", where)


def load(name: str, db: Address = None, broker: str | None = None) -> Run:
    """A run that is stored in `db`, a path or a URL."""
    with Database(db) as database, database.open().read() as connection:
        return Run(database, require_run(connection, name), broker)


def list_runs(db: Address = None, broker: str | None = None) -> list[Run]:
    """All the runs in `db`, oldest first."""
    with Database(db) as database, database.open().read() as connection:
        return [Run(database, spec, broker) for spec in all_runs(connection)]


def sql(query: str, db: Address = None) -> "pyarrow.Table":
    """The rows of a read-only query on the views, as an Arrow table."""
    with Database(db) as database:
        return query_table(database.open(), query)


def describe_experiments(run: Run, sentence: int) -> str:
    """What the run's patches and knockouts found in one sentence, as tables for a terminal."""
    from attnflow.figures.pages.experiments import as_text

    with run._database:
        return as_text(run._database, run._spec, sentence)


def warn_of_results(database: Database, run: RunSpec) -> None:
    """Log what the user of a finished run should know about its numbers."""
    first_token.warn_once(run.settings, first_token_note(database, run))
    if note := cut_off_note(database, run):
        log.warning("%s", note)


def apply_budget(database: Database, wanted: int | str | None) -> int:
    """The database's tensor budget, after changing it if another is `wanted`."""
    with database.write() as connection:
        if wanted is not None:
            control.set_tensor_budget(connection, parse_size("--tensor-budget", wanted))
        return tensor_budget(connection)
