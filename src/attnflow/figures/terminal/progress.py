"""Progress on standard error: a bar in a terminal or notebook, an occasional line in a log."""

import logging
import time
from html import escape
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import rich.progress
from rich.console import Console

from attnflow.figures.terminal.status import pace
from attnflow.helpers.text import printable

if TYPE_CHECKING:
    from attnflow.db.read.status import Status

log = logging.getLogger(__name__)

_LOG_SECONDS, _NOTEBOOK_SECONDS = 10.0, 0.5


class _NotebookBar:
    """Rich's own bar needs ipywidgets in a notebook, and without it only warns."""

    def __init__(self) -> None:
        self._output: Any = None
        self._due = 0.0

    def show(self, text: str, completed: int, total: int | None) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _NOTEBOOK_SECONDS
        extent = f' value="{completed}" max="{total}"' if total else ""
        bar = {"text/html": f"<progress{extent}></progress> {escape(text)}", "text/plain": text}
        if self._output:
            self._output.update(bar, raw=True)
        else:
            self._output = import_module("IPython.display").display(bar, raw=True, display_id=True)

    def clear(self) -> None:
        if self._output:
            self._output.update({"text/html": "", "text/plain": ""}, raw=True)


class Progress:
    def __init__(self, shown: bool | None) -> None:
        """With None, progress is shown only in an interactive terminal or a notebook."""
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        watched = self._console.is_interactive or self._console.is_jupyter
        self._shown = watched if shown is None else shown
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (self._shown and watched) or self._console.is_jupyter,
        )
        self._cell = _NotebookBar() if self._shown and self._console.is_jupyter else None
        self._task = self._bar.add_task("Starting", total=None)
        self._logged = self._counted = time.monotonic()
        self._reasons: list[str] = []
        self._partway = self._solving = False
        self._reading = ""
        self._expected: int | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._cell:
            self._cell.clear()

    def counting(self, doing: str, count: int, total: int | None) -> None:
        self._counted, self._expected = time.monotonic(), total
        self._reading = f"{doing}: {count:,}{f' of {total:,}' if total else ''} sentences"
        if not self._solving:
            self._show(self._reading, count, total)

    def scanning(self, text: str) -> None:
        """Show how far a file has been read, unless sentences were counted just now."""
        if time.monotonic() - self._counted > 2 and not self._solving:
            self._show(text, 0, None)

    def solving(self, status: "Status", *, named: bool = False) -> None:
        self._solving, total = True, status.total
        text = f"{printable(status.run)}: " * named + pace(status)
        if status.state == "reading" and self._reading:
            text, total = f"{text}. {self._reading}", max(total, self._expected or 0)
        self._show(text, status.done + status.failed, total)

    def waiting_for(self, reasons: list[str]) -> None:
        """Say each new reason once, whether or not progress is shown."""
        for reason in reasons:
            if reason not in self._reasons:
                log.warning("Waiting: %s", reason)
        self._reasons = reasons

    def _show(self, text: str, completed: int, total: int | None) -> None:
        if self._cell:
            self._cell.show(text, completed, total)
            return
        self._bar.update(self._task, description=text, completed=completed, total=total)
        # Always log the end, or the last line would suggest that the rest had failed.
        due = time.monotonic() - self._logged >= _LOG_SECONDS or (
            self._partway and completed == total
        )
        if self._shown and self._bar.disable and due:
            self._logged, self._partway = time.monotonic(), completed != total
            self._console.print(text, soft_wrap=True)
