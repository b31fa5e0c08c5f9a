"""A text shaded by a value for each word, and an answer whose words can be chosen."""

from collections.abc import Callable, Collection, Mapping, Sequence

from markupsafe import Markup

from attnflow.core.options.scores import SCORES
from attnflow.core.text.records import Word
from attnflow.core.text.unread import Ranges, divide
from attnflow.db.read.query import Fetched
from attnflow.explorer.subjects import Subject
from attnflow.figures.explanation import UNREAD_STYLE, Piece, sides
from attnflow.figures.pages.sections import Section, render
from attnflow.figures.svg import lettering
from attnflow.figures.svg.elements import FLOW, tint


def shaded_section(
    name: str,
    title: str,
    subject: Subject,
    measure: str,
    found: Fetched,
    address_of: Callable[[int], str | None] = lambda word: None,
    chosen: Collection[int] = (),
    units: Sequence[Word] | None = None,
    largest: float = 0,
) -> Section:
    """A row of `found` is a word's index, form and value. The scale covers `largest`.

    `units` are spans to shade in the place of words.
    """
    words, unit = (subject.words, "word") if units is None else (units, "span")
    values = {n: x for n, _, x, *_ in found.rows if x is not None and n < len(words)}
    largest, signed = max([largest, *map(abs, values.values())]), SCORES.get(measure)
    if (signed and signed.signed) or min(values.values(), default=0) < 0:
        colours = {n: Piece("", x, abs(x) / (largest or 1)).colour for n, x in values.items()}
        named = sides(subject.said) if signed and signed.signed else ("above 0", "below 0")
        note = "Orange is {}, and blue {}.".format(*named)
    else:
        colours = {n: tint(FLOW, 0.6 * (x / (largest or 1)) ** 0.5) for n, x in values.items()}
        note = ""
    tips = {n: f"{x:.3g}" for n, x in values.items()}
    note = f"Each {unit}'s {measure.replace('_', ' ')}; the deepest is {largest:.3g}. {note}"
    note += " The model did not read what is struck through." * bool(subject.unread)
    html, picture = marked_text(
        subject.text, words, colours, tips, address_of, chosen, note, subject.unread
    )
    return Section(
        name, title, note, found.columns, found.rows, picture=picture, html=html, sql=found.sql
    )


def marked_text(
    text: str,
    words: Sequence[Word],
    colours: Mapping[int, str],
    tips: Mapping[int, str],
    address_of: Callable[[int], str | None],
    chosen: Collection[int],
    caption: str = "",
    unread: Ranges = (),
) -> tuple[Markup, Markup]:
    """The text as HTML and as SVG."""
    parts = [*divide(text, [(word.start, word.end) for word in words], unread)]
    marks = {"colours": colours, "tips": tips, "address_of": address_of, "chosen": chosen}
    html = render("shaded.html", __package__, pieces=parts, unread_style=UNREAD_STYLE, **marks)
    return html, lettering.shaded(parts, colours, "The text", caption)


def plain_text(subject: Subject, units: Sequence[Word]) -> tuple[Markup, Markup]:
    """For a run that stored nothing to shade it by."""
    return marked_text(subject.text, units, {}, {}, lambda unit: None, (), unread=subject.unread)
