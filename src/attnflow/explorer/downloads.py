"""A section as a file, which says what it shows.

A file may be passed on, so it never holds the server's address, which has the secret.
"""

import io
import re
import tempfile
from html import escape

from flask import Response, abort, send_file

from attnflow.figures.pages.saving import facts_of, write_table
from attnflow.figures.pages.sections import Page, Section, Verbatim, cell
from attnflow.figures.pages.visit import Visit
from attnflow.figures.svg.elements import FAINT, LETTER, NOT_IN_XML, element, picture, text
from attnflow.figures.svg.lettering import wrapped

_LEAST_WIDTH, _LINE = 600, 16


def download(page: Page, visit: Visit, wanted: str) -> Response:
    name, _, form = wanted.rpartition(".")
    section = next((each for each in page.sections if each.name == name), None)
    if section is None or form not in ("csv", "svg"):
        abort(404, "This page has no such download.")
    # The page's address would name runs that a section with its own origins does not show.
    address = "" if section.origins else visit.near()
    kept = tempfile.TemporaryFile()  # noqa: SIM115 (The response closes it.)
    file = io.TextIOWrapper(kept, "utf-8-sig" if form == "csv" else "utf-8", newline="")
    if form == "svg":
        file.write(_captioned(section, [*facts_of(page, section), *filter(None, [address])]))
    else:
        write_table(file, page, section, address)
    file.seek(0)
    whose = (part for each in section.origins or page.origins for part in (each.run, each.sentence))
    stem = "-".join(str(part) for part in (*whose, wanted) if part is not None)
    return send_file(file.detach(), as_attachment=True, download_name=re.sub(r"[^\w.-]", "_", stem))


def _captioned(section: Section, facts: list[str]) -> str:
    """The picture without its links, above a caption. That is also in `desc`, unwrapped."""
    inner = re.sub(r'<a href="[^"]*"', "<g", str(section.svg())).replace("</a>", "</g>")
    size = re.match(r'<svg width="([^"]+)" height="([^"]+)"', inner)
    assert size
    width, height = max(float(size[1]), _LEAST_WIDTH), float(size[2]) + _LINE
    lines = wrapped(whole := "\n".join(facts), int(width) // LETTER)
    caption = [text(line, 4, height + _LINE * n) for n, line in enumerate(lines)]
    parts = [
        element("desc", escape(cell(Verbatim(whole)).translate(NOT_IN_XML))),
        inner,
        element("g", *caption, fill=FAINT, style="white-space: pre"),
    ]
    return picture(width, height + _LINE * len(lines), facts[0], parts)
