"""The page for one sentence: a stored one, or a typed text under a run's settings."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnflow.core.network.first_token import LEAST_TOKENS, dropped_note, first_token_warning
from attnflow.core.options.values import FIELD_TARGET
from attnflow.core.options.wording import capacity_name, model_name
from attnflow.core.text.answers import by_source
from attnflow.core.text.records import Answer
from attnflow.db.read.groups import count_sentences
from attnflow.errors import AttnflowError
from attnflow.explorer.images import patches_section, prompt_images_section
from attnflow.explorer.network import Choice, has_removals, network_sections
from attnflow.explorer.removals import removal_section
from attnflow.explorer.sentences import neighbours
from attnflow.explorer.shading import marked_text, plain_text, shaded_section
from attnflow.explorer.spans import citation_sections, spans_section
from attnflow.explorer.subjects import TRIED, Stored, Subject, Tried
from attnflow.figures.answers import describe_shares
from attnflow.figures.charts.bars import TwinBars
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.explanation import verdict
from attnflow.figures.images.names import word_names
from attnflow.figures.pages.causes import signed_heads
from attnflow.figures.pages.experiments import experiment_sections
from attnflow.figures.pages.sections import Caution, Control, Origin, Page, Section, fields_of
from attnflow.figures.pages.visit import LOADS, Visit, head_control, word_measures
from attnflow.figures.real_heads import head_title, heads_heading, network_kind
from attnflow.figures.svg.token_rows import TokenRows

_SOURCES = 8
_AFTER_THE_NETWORK, _AFTER_THE_SOURCES = 1, 2  # Places among the sections of their kind.
_LONGEST_IN_A_LINK, _KEPT_TEXTS = 100, 200
_WITHOUT_FIELDS = Caution(
    "A typed text has no --context-field, unlike the run's own. So any of its sentences may be "
    "cited, and all count as its context unless they end in ? or a colon."
)
_LONG_TEXTS: dict[str, dict[str, str]] = {}


def sentence_page(visit: Visit) -> Page:
    run = visit.run
    total, _ = count_sentences(visit.database, run)
    index = visit.number("sentence", range(total)) or 0
    subject = Stored(visit.database, run, index, visit.device)
    sections = [*_sections(visit, subject), _about(subject)]
    network = [each.name for each in sections].index("network")
    sections[network:network] = [*experiment_sections(visit, index), *signed_heads(visit, index)]
    title, origin = f"Sentence {index} of {run.name}", Origin.of(visit.database, run, index)
    return Page(title, sections, _lines(subject), neighbours(visit, index, total), [origin])


def _about(subject: Subject) -> Section:
    columns, ((*values, meta),), _ = subject.rows.about()
    facts = {"tokens": len(subject.tokens), **dict(zip(columns, values, strict=False))}
    rows = [
        [name, str(x)] for name, x in (*facts.items(), *fields_of(meta).items()) if x is not None
    ]
    return Section("about", "Its record", "", ["field", "value"], rows)


def try_page(visit: Visit) -> Page:
    settings, typed = visit.run.settings, _typed(visit)
    if settings.of_patches:
        refusal = (
            f"{model_name(settings)} reads images, and no text. To try an image, run "
            "`attnflow show --image FILE` with this run's options."
        )
        return Page("This run takes no text", [Section("try", "What to do", error=refusal)])
    asks = settings.weighting.explains and not settings.answers
    controls = [
        Control("text", "Text", kind="textarea"),
        *[Control("pair", "Second text, if any", kind="textarea", flag="--pair")]
        * (not settings.chat),
        *[Control("word", "Target word", flag="--word")] * (settings.target == FIELD_TARGET),
        *[
            Control("label", "Label to explain", flag="--label"),
            Control("versus", "Rather than", flag="--versus"),
        ]
        * asks,
        *[Control("answer", "Answer", kind="textarea", flag="--answer")]
        * (settings.answers and not settings.generate),
    ]
    form = Section(
        "try",
        "A text of your own",
        f"It goes through {model_name(settings)} as set for this run, and is not stored. {LOADS}",
        controls=[
            *(each._replace(value=typed[each.name]) for each in controls),
            Control("sent", "", 1, kind="hidden"),
        ],
        button="Load the model and try it",
        starts_anew=True,
    )
    sections, lines = [form], []
    if not typed["text"] and visit.text("tried"):
        form.error = "The explorer no longer has that text; paste it again."
    elif not typed["text"] and (visit.text("sent") or any(typed.values())):
        form.error = "The text is empty; type or paste one."
    elif typed["text"]:
        try:
            subject = Tried(visit.database, visit.run, (*typed.values(),), visit.device)
            sections, lines = [form, *_sections(visit, subject)], _lines(subject)
            lines += [_WITHOUT_FIELDS] * bool(settings.context_field)
            for section in sections[1:]:
                section.chosen = {**{k: v for k, v in typed.items() if v}, **section.chosen}
        except AttnflowError as error:
            form.error = str(error)
    return Page(
        f"Try a text with {visit.run.name}",
        sections,
        lines,
        origins=[Origin.of(visit.database, visit.run)],
    )


def _typed(visit: Visit) -> dict[str, str]:
    """The form's fields. Long ones are kept here under a key, or every link would repeat them."""
    typed = {name: visit.text(name) for name in TRIED}
    if not typed["text"]:
        return _LONG_TEXTS.get(visit.text("tried"), typed)
    if sum(map(len, typed.values())) > _LONGEST_IN_A_LINK:
        key = hashlib.sha256(repr(typed).encode()).hexdigest()[:16]
        _LONG_TEXTS[key] = _LONG_TEXTS.pop(key, typed)
        for old in [*_LONG_TEXTS][:-_KEPT_TEXTS]:
            _LONG_TEXTS.pop(old, None)
        visit.parts = {k: v for k, v in visit.parts.items() if k not in TRIED} | {"tried": [key]}
    return typed


def _lines(subject: Subject) -> list[str]:
    said = subject.said.prediction is not None and not subject.answer
    return [*([verdict(subject.said)] if said else []), *map(Caution, _cautions(subject))]


def _cautions(subject: Subject) -> list[str]:
    lines = []
    if subject.unread_note:
        lines.append(f"{subject.unread_note} That part is struck through.")
    lines += filter(None, [dropped_note(subject.run.settings)])
    if subject.run.network.triangular and len(subject.tokens) >= LEAST_TOKENS:
        flows = [value for _, value, _ in subject.rows.heads().rows]
        lines += filter(None, [first_token_warning(subject.run.settings, flows)])
    return lines


def _sections(visit: Visit, subject: Subject) -> Iterator[Section]:
    choice = Choice.of(visit, subject)
    for section in _of_one_network(visit, subject, choice):
        if subject.run.heads[1:] and not any(each.name == "head" for each in section.controls):
            section.chosen = {choice.controls()[0].label: str(choice.head), **section.chosen}
        yield section
    yield _heads(visit, subject)


def _of_one_network(visit: Visit, subject: Subject, choice: Choice) -> Iterator[Section]:
    has_tokens, cited = subject.run.network.has_tokens, [*citation_sections(visit, subject, choice)]
    networks = [*network_sections(visit, subject, choice)]
    if cited and has_removals(visit):  # What was knocked out then stands beside the sources.
        cited.insert(_AFTER_THE_SOURCES, removal_section(visit, subject, choice))
    elif networks[1:] or has_removals(visit):
        networks.insert(_AFTER_THE_NETWORK, removal_section(visit, subject, choice))
    yield from cited
    answer: list[Section] = []
    if subject.answer and (has_tokens or not cited):
        answer = [*_answer(visit, subject, subject.answer, choice.head)]
    yield from answer[:1]
    if subject.run.settings.of_patches:
        yield patches_section(visit, subject, choice)
    elif subject.images:  # Right below the words that light it.
        yield prompt_images_section(visit, subject)
    yield from answer[1:]
    if has_tokens and not subject.run.settings.of_patches:
        yield _text(visit, subject, choice)
    if subject.spans:
        yield spans_section(visit, subject, choice)
    yield from networks
    if isinstance(subject, Tried) or subject.run.settings.store != "heads":
        yield _beside(visit, subject, choice)


def _text(visit: Visit, subject: Subject, choice: Choice) -> Section:
    run = subject.run
    measures = word_measures(run) | (
        {"flow_share": "flow share"} if isinstance(subject, Tried) else {}
    )
    if not measures:
        html, picture = plain_text(subject, subject.words)
        note = "This run kept no flows of words (--store heads)."
        return Section("text", "The text", note, html=html, picture=picture)

    def lighting(word: int) -> str | None:
        own = [n for n, owner in enumerate(subject.owners) if owner == word]
        return visit.near("network", token=f"{own[0]}:{own[-1] + 1}", level=None) if own else None

    measure = visit.choice("shade", measures)
    chosen = {word for n in choice.tokens if (word := subject.owners[n]) is not None}
    found = subject.rows.words(choice.head, measure)
    section = shaded_section(
        "text",
        "The text" + ", for the whole answer" * bool(subject.answer),
        subject,
        measure,
        found,
        lighting,
        chosen,
    )
    section.note += " Choose a word to light its paths."
    section.controls = [
        Control("shade", "Shaded by", measure, measures),
        head_control(run, choice.head),
    ]
    return section


def _answer(visit: Visit, subject: Subject, answer: Answer, head: int) -> Iterator[Section]:
    settings = subject.run.settings
    methods = {
        name: name for name in word_measures(subject.run) if name in subject.run.network.step_scores
    }
    choosing = bool(methods and answer.words)
    word = visit.number("answer_word", range(len(answer.words))) or 0

    def choose(n: int) -> str | None:
        return visit.near("answer", answer_word=n) if choosing else None

    colours = dict.fromkeys(range(len(answer.words)), "#eef0f3")
    html, picture = marked_text(answer.text, answer.words, colours, {}, choose, [word] * choosing)
    note = "Choose a word to see its sources." if choosing else verdict(subject.said)
    if choosing and answer.truncated:
        note += f" The answer is cut off: --generate allowed {settings.generate} tokens."
    rows = [(n, each.form) for n, each in enumerate(answer.words)]
    section = Section(
        "answer", "The answer", note, ["word_index", "word"], rows, html=html, picture=picture
    )
    section.python = f"{subject.python}.answer_words"
    yield section
    if not choosing:
        return
    method = visit.choice("method", methods)
    found, title = subject.rows.sources(head, method, word), f"The sources of “{rows[word][1]}”"
    section = shaded_section("sources", title, subject, method, found)
    strongest = sorted((row for row in found.rows if row[2] > 0), key=lambda row: -row[2])
    names = word_names(subject.text, subject.words, subject.images)
    listed = ", ".join(f"{names[n]}:{n} {score:.2g}" for n, _, score in strongest[:_SOURCES])
    section.note += f" Strongest: {listed or 'none'}."
    if steps := [step for step, owner in enumerate(answer.word_indices) if owner == word]:
        section.note += _shares(subject, subject.rows.sizes(head, method, steps).rows)
    section.empty = "This word has no token of its own."
    section.controls = [
        Control("answer_word", "Answer word", word, {n: f"{n} {form}" for n, form in rows}),
        Control("method", "Score", method, methods),
    ]
    yield section


def _shares(subject: Subject, rows: Sequence[Any]) -> str:
    """How the scores divide among the text, the template and the answer so far."""
    sizes, settings = np.zeros(len(subject.tokens)), subject.run.settings
    for position, size in rows:
        sizes[position] = size
    among = f"In each step's top {n} scores" if (n := settings.top_scores) else "For this word"
    return f" {among}, {describe_shares(by_source(sizes, subject.encoding), settings)}"


def _beside(visit: Visit, subject: Subject, choice: Choice) -> Section:
    settings = subject.run.settings
    found = subject.rows.level(
        subject.run.network.kind.unit, choice.head, choice.layer + (not settings.keys_first)
    )
    if settings.store == "inputs" and not found.rows:
        said = "This run kept only level 0 (--store inputs), and this layer's keys are on another."
        return Section("beside", "Attention beside flow", empty=said, controls=choice.controls())
    values = np.nan_to_num(np.array([row[2:] for row in found.rows], float))
    rows = TokenRows.of(subject.labels, values.max(1), choice.tokens)
    series = dict(zip((capacity_name(settings), "flow"), rows.largest(values, 0).T, strict=True))
    return Section(
        "beside",
        "Attention beside flow",
        f"Each {settings.nodes[:-1]}'s share of a layer, as a key."
        + " It is the whole answer's." * bool(subject.answer)
        + " A merged row shows its largest token." * rows.merges,
        found.columns,
        found.rows,
        picture=TwinBars(rows.labels, series, [choice.of_tokens(span, 0) for span in rows.spans]),
        sql=found.sql,
        controls=choice.controls(),
        wide=False,
    )


def _heads(visit: Visit, subject: Subject) -> Section:
    settings, (columns, rows, sql) = subject.run.settings, subject.rows.heads()
    marks = [
        Mark(head_title(settings, head), value, None, visit.near("text", head=head))
        for head, value, _ in rows
    ]
    kind = network_kind(settings)
    links = [{kind: mark.address or ""} for mark in marks]
    picture = Dots(marks, "maximum flow", from_zero=True)
    title, note = heads_heading(settings)
    columns = [kind, *columns[1:]]
    return Section("heads", title, note, columns, rows, links, picture=picture, sql=sql, wide=False)
