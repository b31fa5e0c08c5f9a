"""The web application: pages by their addresses, and their sections as downloads."""

import io
import logging
import tempfile
from collections.abc import Callable, Collection

from flask import Flask, Response, abort, request, send_file
from werkzeug.exceptions import HTTPException

from attnflow.db.database import Database
from attnflow.errors import AttnflowError, DatabaseError, InputError, UnknownRunError
from attnflow.explorer import guard
from attnflow.explorer.comparing import compare_page, pair_page
from attnflow.explorer.sentence import sentence_page, try_page
from attnflow.explorer.sentences import sentences_page
from attnflow.figures.pages.overview import run_page, runs_page
from attnflow.figures.pages.sections import Page, Section, render
from attnflow.figures.pages.visit import Visit, address
from attnflow.figures.terminal.tables import write_csv

log = logging.getLogger(__name__)

PAGES: dict[str, Callable[[Visit], Page]] = {
    "": runs_page,
    "run": run_page,
    "sentences": sentences_page,
    "sentence": sentence_page,
    "try": try_page,
    "compare": compare_page,
    "pair": pair_page,
}
_STATUSES = {UnknownRunError: 404, DatabaseError: 503, InputError: 400}


def make_app(
    database: Database, device: str = "auto", hosts: Collection[str] = (), login: str | None = None
) -> Flask:
    app, known = Flask(__package__), {host.lower() for host in hosts}
    app.before_request(lambda: guard.refusal(request, known, login))

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(guard.HEADERS)
        return response

    @app.get("/", defaults={"name": ""})
    @app.get("/<name>")
    def show(name: str) -> Response:
        make_page = PAGES.get(name) or abort(404, "There is no such page.")
        # Open the database for each request: a writer may have upgraded its format meanwhile.
        visit = Visit(database.open(), device, name, request.args.to_dict(flat=False))
        page = make_page(visit)
        if wanted := visit.text("download"):
            return _download(page, wanted)
        return _render(database, page, visit, 400 if any(s.error for s in page.sections) else 200)

    @app.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
        message = str(error)
        if isinstance(error, HTTPException):
            status, message = error.code or 500, error.description or ""
        elif not isinstance(error, AttnflowError):
            log.exception("A page failed: %s: %s", type(error).__name__, error)
            message = f"A fault in attnflow ({type(error).__name__}); its terminal says more."
        section = Section("error", "What went wrong", error=message)
        return _render(database, Page("This cannot be shown", [section]), None, status)

    return app


def _render(database: Database, page: Page, visit: Visit | None, status: int) -> Response:
    run = request.args.get("run") if status != 404 else None
    values = {"page": page, "visit": visit, "run": run, "db": database.label}
    html = render("page.html", __package__, **values, address=address)
    return Response(str(html), status, {"Cache-Control": "no-cache"})


def _download(page: Page, wanted: str) -> Response:
    name, _, form = wanted.rpartition(".")
    section = next((each for each in page.sections if each.name == name), None)
    if section is None or form not in ("csv", "svg"):
        abort(404, "This page has no such download.")
    kept = tempfile.TemporaryFile()  # noqa: SIM115 (The response closes it.)
    file = io.TextIOWrapper(kept, "utf-8-sig" if form == "csv" else "utf-8", newline="")
    if form == "svg":
        file.write(section.svg())
    else:
        with section.table() as (columns, rows):
            write_csv(file, columns, rows)
    file.seek(0)
    return send_file(file.detach(), as_attachment=True, download_name=wanted)
