"""The words behind a run's predictions: on average for each label, and in some examples."""

from collections.abc import Iterator, Sequence
from typing import Any

from attnflow.core.text.unread import unread_note
from attnflow.db.read.random_sample import Drawn, Sample
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.explanation import shade, verdict
from attnflow.figures.pages.sections import Section, render
from attnflow.figures.pages.visit import Visit
from attnflow.figures.svg.elements import short
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

_LABELS, _WORDS = 4, 10
_IN_AN_OVERVIEW, _IN_A_REPORT = 8, 40


def explanation_sections(visit: Visit, drawn: Drawn) -> Iterator[Section]:
    if not (method := visit.run.network.signed_word_score):
        return
    if not visit.run.settings.answers:  # Each answer is a label of its own.
        yield from _words_by_label(visit, drawn, method)
    yield _examples(visit, drawn.first(_IN_A_REPORT if visit.saved else _IN_AN_OVERVIEW), method)


def _words_by_label(visit: Visit, drawn: Drawn, method: str) -> Iterator[Section]:
    sample = drawn.sample()
    least = min(1 + sample.size // 50, 5 + sample.size // 500)
    note = (
        f"Mean {method} with its 95% interval, of words with {least} or more occurrences where "
        f"this label is explained. {drawn.describe(sample)}"
    )
    by_label = sample.words_by_label(_LABELS + 1, least)
    note += f" The {_LABELS} commonest labels are shown." * (len(by_label) > _LABELS)
    for n, (label, sums) in enumerate([*by_label.items()][:_LABELS]):
        sides = {f"label-{n}": ("for", [row for row in sums if row[2] > 0])}
        if len(by_label) == 1:
            sides["against"] = "against", [row for row in reversed(sums) if row[2] < 0]
        for name, (side, rows) in sides.items():
            if rows:
                section = _words(visit, name, rows[:_WORDS], method, label)
                section.title, section.note = f"Words that speak {side} {short(label, 60)}", note
                yield section


def _words(visit: Visit, name: str, sums: Sequence[Any], method: str, label: str) -> Section:
    rows, marks = [], []
    for word, n, *totals in sums:
        mean, interval = Estimate.of_sums(n, *totals)
        rows.append([word, n, mean, *(interval or (None, None))])
        marks.append(
            Mark(word, mean, interval, visit.of_run("sentences", word=word, explained=label))
        )
    columns = ["word", "occurrences", "mean_score", "low", "high"]
    links = [{"word": mark.address or ""} for mark in marks]
    picture = Dots(marks, f"{method} for {short(label, 30)}", colour=None)
    return Section(name, "", "", columns, rows, links, picture=picture, wide=False)


def _examples(visit: Visit, sample: Sample, method: str) -> Section:
    words, unread, shown = sample.scored_words(), sample.unread(), []
    for each in sample.sentences():
        pieces = shade(each.text, words[each.sentence], unread.get(each.sentence, ()))
        said = filter(None, [verdict(each), unread_note(each.truncated, each.n_unread_tokens)])
        address = visit.of_run("sentence", sentence=each.sentence)
        shown.append((each.sentence, address, pieces, ". ".join(said)))
    note = (
        f"{count(sample.size, 'sentence')} at random, shaded by {method}, each on its own scale. "
        "Orange is for what is explained, and blue against. Point at a word for its score."
    )
    html = render("explanations.html", rows=shown)
    rows = [
        [index, piece.text, piece.score]
        for index, _, pieces, _ in shown
        for piece in pieces
        if piece.score is not None
    ]
    title, columns = "Why the model predicts what it does", ["sentence", "word", method]
    return Section("explanations", title, note, columns, rows, html=html, folded=True)
