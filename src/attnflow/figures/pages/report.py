"""A run's report: the explorer's overview as one offline file, plus what is too slow to serve."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from attnflow.core.options.wording import capacity_name
from attnflow.core.text.unread import unread_note
from attnflow.db.database import Database
from attnflow.db.read.groups import count_sentences
from attnflow.db.read.random_sample import Sample, draw_sentences
from attnflow.db.runs import RunSpec
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Curves
from attnflow.figures.explanation import shade, verdict
from attnflow.figures.pages.overview import run_page
from attnflow.figures.pages.sections import Page, Section, render
from attnflow.figures.pages.visit import SavedVisit, head_choices
from attnflow.figures.real_heads import network_kind
from attnflow.figures.svg.elements import short
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count
from attnflow.version import VERSION

_SAMPLE_SENTENCES, _SAMPLE_NODES = 2500, 3_000_000
_EXAMPLE_SENTENCES, _EXAMPLE_NODES = 40, 300_000
_LABELS, _WORDS = 4, 10


def render_report(database: Database, run: RunSpec, knockouts: Sequence[dict[str, Any]]) -> str:
    return render("saved.html", page=report_page(database, run, knockouts), scripted=True)


def report_page(database: Database, run: RunSpec, knockouts: Sequence[dict[str, Any]]) -> Page:
    findings, details = [], []
    total, done = count_sentences(database, run)
    if done and not run.refusal:
        drawn = draw_sentences(database, run, total, done, _SAMPLE_SENTENCES)
        indices = _first(run, drawn, _SAMPLE_SENTENCES, _SAMPLE_NODES) or [drawn[0][0]]
        sample = Sample(database, run, indices)
        source = f"This comes from a random sample of {sample.size:,} of the {done:,} sentences."
        source = source if sample.size < done else f"This covers all {count(done, 'sentence')}."
        if method := run.network.signed_word_score:
            few = Sample(database, run, indices[:_EXAMPLE_SENTENCES])
            findings += [_explanations(few, method), *_words_by_label(sample, source)]
        findings += [_knockouts(knockouts)] if knockouts else []
        if run.network.keeps_token_flows:
            few = Sample(database, run, _first(run, drawn, _EXAMPLE_SENTENCES, _EXAMPLE_NODES))
            details = [*_punctuation(run, sample, source), _examples(run, few)]
    title, sections, lines, _ = run_page(SavedVisit(database, run), findings, details)
    return Page(f"{title}: attention flows", sections, [*lines, f"Written by attnflow {VERSION}."])


def _first(run: RunSpec, drawn: list[tuple[int, int]], sentences: int, nodes: int) -> list[int]:
    """The first of the `drawn` sentences, within a limit on their number and on their nodes."""
    tokens = accumulate(n_tokens for _, n_tokens in drawn[:sentences])
    fitting = sum(n * max(run.network.n_stored_levels, 1) * len(run.heads) <= nodes for n in tokens)
    return [index for index, _ in drawn[:fitting]]


def _explanations(sample: Sample, method: str) -> Section:
    words, unread, rows = sample.scored_words(), sample.unread(), []
    for each in sample.sentences():
        pieces = shade(each.text, words[each.sentence], unread.get(each.sentence, ()))
        said = filter(None, [verdict(each), unread_note(each.truncated, each.n_unread_tokens)])
        rows.append((each.sentence, pieces, ". ".join(said)))
    note = (
        f"{count(sample.size, 'sentence')} at random, shaded by {method}, each on its own scale. "
        "Orange is for what is explained, and blue against. Point at a word for its score."
    )
    html = render("explanations.html", rows=rows)
    return Section("explanations", "Why the model predicts what it does", note, html=html)


def _words_by_label(sample: Sample, source: str) -> Iterator[Section]:
    least = min(1 + sample.size // 200, 10)
    note = (
        f"The highest mean scores, among words with {least} or more occurrences. Up to "
        f"{_LABELS} labels get such a table, the most frequent first. {source}"
    )
    for n, (label, rows) in enumerate(sample.words_by_label(_LABELS, least).items()):
        title, columns = (
            f"Words that speak for {short(label, 60)}",
            ["word", "occurrences", "mean_score"],
        )
        yield Section(f"label-{n}", title, note, columns, rows[:_WORDS], wide=False)


def _knockouts(knockouts: Sequence[dict[str, Any]]) -> Section:
    notes = [
        "The effect is the mean fall in the explained score after ablating the edges with most "
        "flow (route), the minimum cut, or each head or span in turn. The control ablates as "
        "much at random. All have 95% confidence intervals.",
        *(f"{row['what'].capitalize()}: {note}" for row in knockouts for note in row["notes"]),
    ]
    rows = [
        [row["removed"], row["sentences"], row["n_edges"]]
        + [str(Estimate.in_row(row, name)) for name in ("effect", "control", "difference")]
        for row in knockouts
    ]
    columns = ["removed", "sentences", "edges", "effect", "control", "difference"]
    return Section("knockouts", "Knockouts", " ".join(notes), columns, rows)


def _punctuation(run: RunSpec, sample: Sample, source: str) -> Iterator[Section]:
    rows, names = sample.punctuation(), ["flow", capacity_name(run.settings)]
    series = {name: {row[0]: Mark("", row[n]) for row in rows} for n, name in enumerate(names, 1)}
    note = f"The share of a layer that punctuation takes as keys, without intervals. {source}"
    picture, columns = Curves(series, "layer", "mean share"), ["layer", *names]
    if rows:
        yield Section(
            "punctuation", "Punctuation", note, columns, rows, picture=picture, wide=False
        )


def _examples(run: RunSpec, sample: Sample) -> Section:
    nodes, sentences = sample.nodes(), []
    for row in sample.sentences():
        tokens, *shares = zip(*nodes[row.sentence], strict=True)
        flow, attention = ([x and round(x, 4) for x in each] for each in shares)
        text = "(truncated) " * row.truncated + row.text[:80]
        shown = {"sentence": row.sentence, "text": text, "tokens": tokens[: row.n_tokens]}
        sentences.append(shown | {"flow": flow, "attention": attention})
    data = {"heads": [*head_choices(run).values()], "levels": run.network.n_stored_levels}
    about = {
        "capacity": capacity_name(run.settings),
        "network": network_kind(run.settings).capitalize(),
    }
    html = render("examples.html", data=data | {"sentences": sentences}, **about)
    note = (
        f"{count(sample.size, 'sentence')} at random. A darker token has a larger share of the "
        "level; point at it for the number."
    )
    if not sentences:
        return Section("examples", "Sentences", empty="The sentences are too long to show here.")
    return Section("examples", "Sentences", note, html=html)
