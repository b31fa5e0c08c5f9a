"""The web application: pages by their addresses, and their sections as downloads."""

import logging
import re
from collections.abc import Callable, Collection, Sequence

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from attnflow.db.database import Database
from attnflow.db.read.status import read_state
from attnflow.db.runs import require_run
from attnflow.errors import AttnflowError, DatabaseError, InputError, UnknownRunError
from attnflow.explorer import guard
from attnflow.explorer.comparing import compare_page, pair_page
from attnflow.explorer.downloads import download
from attnflow.explorer.sentence import sentence_page, try_page
from attnflow.explorer.sentences import sentences_page
from attnflow.figures.pages.overview import run_page, runs_page
from attnflow.figures.pages.sections import Control, Page, Section, render
from attnflow.figures.pages.visit import Visit, address
from attnflow.figures.svg.elements import WHOLE_LABELS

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
    database: Database,
    device: str = "auto",
    hosts: Collection[str] = (),
    login: str | None = None,
    *,
    framed: bool = False,
) -> Flask:
    """With `framed`, any page may show it in a frame. Serve it then under a secret path."""
    app, known = Flask(__package__), {host.lower() for host in hosts}
    app.before_request(lambda: guard.refusal(request, known, login, framed=framed))

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(guard.headers(framed=framed))
        return response

    @app.get("/state")
    def state() -> Response:
        """An open overview asks for this, to learn that it is out of date."""
        visit = Visit(database.open(), device, "state", request.args.to_dict(flat=False))
        found = database.transact(read_state, visit.run.id, write=False)
        return Response(found, headers={"Cache-Control": "no-cache"}, mimetype="text/plain")

    @app.get("/", defaults={"name": ""})
    @app.get("/<name>")
    def show(name: str) -> Response:
        make_page = PAGES.get(name) or abort(404, "There is no such page.")
        # Open the database for each request: a writer may have upgraded its format meanwhile.
        visit = Visit(database.open(), device, name, request.args.to_dict(flat=False))
        wanted = visit.text("download")
        labels = WHOLE_LABELS.set(wanted.endswith(".svg"))
        try:
            page = make_page(visit)
            if wanted:
                return download(page, visit, wanted)
        finally:
            WHOLE_LABELS.reset(labels)
        for section in page.sections:
            section.error = _naming_fields(section.error, section.controls)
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


def _naming_fields(error: str, controls: Sequence[Control]) -> str:
    """A message may name a command-line option that this form has as a field.

    >>> _naming_fields("Give --by, or --by-x.", [Control("by", "Groups", flag="--by")])
    'Give --by, or --by-x. Here, --by is the field “Groups”.'
    """
    named = {*re.findall(r"--[a-z][a-z-]*", error)}
    fields = [f"{each.flag} is the field “{each.label}”" for each in controls if each.flag in named]
    return f"{error} Here, {', and '.join(fields)}." if fields else error


def _takes_text(database: Database, name: str) -> bool:
    try:
        return not database.transact(require_run, name, write=False).settings.of_patches
    except AttnflowError:
        return False


def _render(database: Database, page: Page, visit: Visit | None, status: int) -> Response:
    run = request.args.get("run") if status != 404 else None
    values: dict[str, object] = {"page": page, "visit": visit, "run": run, "db": database.label}
    values["takes_text"] = bool(run and status != 503 and _takes_text(database, run))
    fields = {each.name for section in page.sections if section.minor for each in section.controls}
    unfolded = bool(visit and fields & visit.parts.keys())
    html = render("page.html", __package__, **values, address=address, unfolded=unfolded)
    return Response(str(html), status, {"Cache-Control": "no-cache"})
