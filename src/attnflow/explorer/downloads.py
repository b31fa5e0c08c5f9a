"""A section as a file, which says what it shows."""

import io
import re
import tempfile
import textwrap
from html import escape, unescape
from urllib.parse import urljoin

from flask import Response, abort, request, send_file

from attnflow.core.options.wording import model_name
from attnflow.db.provenance import read_provenance
from attnflow.figures.pages.sections import Page, Section
from attnflow.figures.pages.visit import Visit
from attnflow.figures.svg.elements import FAINT, LETTER, picture, text
from attnflow.figures.terminal.tables import write_csv

_LEAST_WIDTH, _LINE, _LONGEST_FACT = 600, 16, 1500


def download(page: Page, visit: Visit, wanted: str) -> Response:
    name, _, form = wanted.rpartition(".")
    section = next((each for each in page.sections if each.name == name), None)
    if section is None or form not in ("csv", "svg"):
        abort(404, "This page has no such download.")
    kept = tempfile.TemporaryFile()  # noqa: SIM115 (The response closes it.)
    file = io.TextIOWrapper(kept, "utf-8-sig" if form == "csv" else "utf-8", newline="")
    if form == "svg":
        file.write(_captioned(section, _facts(page, section, visit)))
    else:
        with section.table() as (columns, rows):
            about = {"run": visit.text("run"), "sentence": visit.text("sentence")}
            about |= {"choices": _choices(section), "page": visit.near()}
            about = {name: each for name, each in about.items() if each and name not in columns}
            write_csv(file, [*columns, *about], ([*row, *about.values()] for row in rows))
    file.seek(0)
    stem = "-".join(filter(None, [visit.text("run"), visit.text("sentence"), wanted]))
    return send_file(file.detach(), as_attachment=True, download_name=re.sub(r"[^\w.-]", "_", stem))


def _choices(section: Section) -> str:
    """What the section's form shows, defaults included."""
    chosen = (each for each in section.controls if each.value not in (None, ""))
    return ", ".join(
        f"{each.label}: {(each.choices or {}).get(each.value, each.value)}" for each in chosen
    )


def _facts(page: Page, section: Section, visit: Visit) -> list[str]:
    facts = [f"{page.title}: {section.title}. {_choices(section)}", section.note]
    facts.append(urljoin(request.base_url, visit.near()))
    if visit.text("run"):
        made = visit.database.transact(read_provenance, visit.run.id, write=False)
        facts.append(f"{model_name(visit.run.settings)}, revision {visit.run.settings.revision}")
        facts += [f"{name}: {value}" for name, value in made.facts()]
    return facts


def _captioned(section: Section, facts: list[str]) -> str:
    """The picture above its caption, with links that work from anywhere."""

    def absolute(found: re.Match[str]) -> str:
        return f'{found[1]}"{escape(urljoin(request.base_url, unescape(found[2])))}"'

    inner = re.sub(r'(<a href=)"([^"]*)"', absolute, str(section.svg()))
    size = re.match(r'<svg width="([^"]+)" height="([^"]+)"', inner)
    assert size
    width, height = max(float(size[1]), _LEAST_WIDTH), float(size[2]) + _LINE
    lines = [
        line for fact in facts for line in textwrap.wrap(fact[:_LONGEST_FACT], int(width) // LETTER)
    ]
    caption = [text(line, 4, height + _LINE * n, fill=FAINT) for n, line in enumerate(lines)]
    return picture(width, height + _LINE * len(lines), facts[0], [inner, *caption])
