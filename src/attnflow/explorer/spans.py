"""A text shaded by span, and an answer whose sentences light their sources."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from attnflow.core.text.citations import Citation
from attnflow.core.text.records import Span, Word
from attnflow.core.text.spans import answer_sentences, span_text
from attnflow.errors import AttnflowError
from attnflow.explorer.network import Choice, waits_for_model
from attnflow.explorer.shading import marked_text, plain_text, shaded_section
from attnflow.explorer.subjects import Subject
from attnflow.figures.citations import EFFECT, NO_CHECK, RULE
from attnflow.figures.explanation import route_lines
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.pages.visit import LOADS, Visit, head_control, node_measures
from attnflow.figures.svg.elements import short
from attnflow.figures.svg.routes import draw_routes


def spans_section(visit: Visit, subject: Subject, choice: Choice) -> Section:
    settings, units = subject.run.settings, as_words(subject.spans)
    if not (measures := node_measures(settings)):
        html, picture = plain_text(subject, units)
        note = "This run kept no flows of spans (--store heads)."
        return Section("spans", "The spans", note, html=html, picture=picture)

    def lighting(span: int) -> str | None:
        return visit.near("network", token=span, level=None)

    measure = visit.choice("span_measure", measures)
    found = subject.rows.spans(choice.head, measure)
    title = "The spans, for the whole answer" if subject.answer else "The spans"
    shaded = partial(shaded_section, "spans", title, subject, measure, found, units=units)
    if subject.run.network.has_tokens:
        section = shaded()
        section.note += " The table also has the template."
    else:  # The spans are the network's nodes.
        section = shaded(lighting, choice.tokens)
        section.note += " The table also has the template. Choose a span to light its paths."
    section.controls = [
        Control("span_measure", "Shaded by", measure, measures),
        head_control(subject.run, choice.head),
    ]
    return section


def citation_sections(visit: Visit, subject: Subject, choice: Choice) -> Iterator[Section]:
    settings, answer = subject.run.settings, subject.answer
    methods = {name: name for name in subject.run.network.step_scores}
    if not (answer and subject.spans and methods):
        return
    sentences = answer_sentences(answer, subject.encoding)
    chosen, method = (
        visit.number("answer_span", range(len(sentences))) or 0,
        visit.choice("method", methods),
    )
    found = subject.rows.cited(choice.head, method, chosen)
    texts = [span_text(answer.text, each) or "" for each in sentences]
    scores = np.array([row[2] for row in found.rows])
    citation = Citation.of(
        texts[chosen], subject.text, subject.spans, scores, subject.context_field
    )
    chances = subject.chances or [(None, None)] * len(sentences)
    citation = citation._replace(probability=chances[chosen][0], context_effect=chances[chosen][1])
    about = {"Sentence of the answer": f"{chosen} “{texts[chosen]}”"}

    colours = dict.fromkeys(range(len(sentences)), "#eef0f3")
    html, picture = marked_text(
        answer.text,
        as_words(sentences),
        colours,
        {},
        lambda n: visit.near("sentences", answer_span=n),
        [chosen],
    )
    note = f"Choose a sentence to see what it draws on. {EFFECT}"
    if answer.truncated:
        note += f" The answer is cut off: --generate allowed {settings.generate} tokens."
    listed = (
        ["answer_span", "text", "probability", "context_effect"],
        [[n, text, *chances[n]] for n, text in enumerate(texts)],
    )
    yield Section(
        "sentences",
        "The answer's sentences",
        note,
        *listed,
        html=html,
        picture=picture,
        folded=not texts[1:],
    )
    yield Section(
        "cited",
        f"What “{short(texts[chosen], 60)}” draws on",
        f"{citation.describe_chances()} {citation.describe_rest()} {RULE} {NO_CHECK}",
        ["span", "text", "score", "share", "test"],
        [[*source, "knock out"] for source in citation.sources],
        [{"test": choice.removing("unread", str(source.span))} for source in citation.sources],
        python=f"{subject.python}.citations({method!r}, {choice.head})[{chosen}]",
        controls=[Control("method", "Score", method, methods)],
        chosen=about,
    )
    title, units = "Its sources in the text", as_words(subject.spans)
    lit = [source.span for source in citation.sources]
    shaded = shaded_section("lit", title, subject, method, found, chosen=lit, units=units)
    yield replace(shaded, chosen=about | {"Score": method})
    if not subject.run.network.has_tokens:
        yield replace(_routes(visit, subject, choice, chosen), chosen=about)


def _routes(visit: Visit, subject: Subject, choice: Choice, answer_span: int) -> Section:
    section = Section("routes", "Its routes between spans")
    if waits_for_model(visit, subject):
        section.empty = f"The run did not store them, so they are computed again. {LOADS}"
        section.actions = [("Load the model and compute them", visit.near("routes", model=1))]
        return section
    try:
        found = subject.network(choice.head)
    except AttnflowError as error:
        section.error = str(error)
        return section
    routes = found.routes(head=choice.head, answer_span=answer_span)
    section.note = (
        "The strongest routes that begin in the text, with their shares of the flow. One may end "
        "at the prompt's last token, often the template's, which predicts the answer's first."
    )
    section.columns, section.empty = ["share", "route"], "Nothing flows from the text."
    section.rows = route_lines(found, found.index_of(choice.head), answer_span)
    section.picture = draw_routes(routes, found.labels, subject.run.n_layers) if routes else None
    section.python = f"{subject.python}.routes(head={choice.head}, answer_span={answer_span})"
    return section


def as_words(spans: Sequence[Span]) -> list[Word]:
    return [Word(span.name, span.start, span.end or 0) for span in spans if span.start is not None]
