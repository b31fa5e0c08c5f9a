"""What the model does without the spans, heads and edges that the page's address names."""

from attnflow.api.analysis import Analysis, Knockout
from attnflow.core.text.spans import span_text
from attnflow.errors import AttnflowError, SentenceError
from attnflow.explorer.network import REMOVALS, Choice
from attnflow.explorer.subjects import MODEL, Subject
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.pages.visit import LOADS, Visit
from attnflow.figures.svg.elements import short

_NO_PREDICTION = (
    "Nothing can be knocked out here. That needs a prediction: a classifier's, a decoder's, or one "
    "for a mask token in the text."
)

Place = tuple[int, ...]


def removal_section(visit: Visit, subject: Subject, choice: Choice) -> Section:
    typed = {name: [*dict.fromkeys(visit.parts.get(name, ()))] for name in REMOVALS}
    if not (choice.can_knock_out or any(typed.values())):
        return Section("knockout", "Knock out", empty=_NO_PREDICTION)
    section = _form(visit)
    if not any(typed.values()):
        return section
    undo_all = ("Put all back", visit.near("knockout", **dict.fromkeys(REMOVALS), model=1))
    try:
        found = subject.network(choice.head)
        removed = {name: [_place(found, visit, name, one) for one in typed[name]] for name in typed}
        asked = {"edges": removed["edge"], "heads": removed["whole"]}
        spans = [span for (span,) in removed["unread"]]
        with MODEL:
            before, after = found.knockout(), found.knockout(**asked, spans=spans)
    except AttnflowError as error:
        start = "Nothing can be knocked out of this text: " * isinstance(error, SentenceError)
        section.error, section.actions = f"{start}{error}", [undo_all]
        return section
    names, section.actions = [], []
    for name in typed:
        for one, place in zip(typed[name], removed[name], strict=True):
            names.append(_named(found, place))
            others = {name: [each for each in typed[name] if each != one]}
            section.actions.append(
                (f"Put back {names[-1]}", visit.near("knockout", model=1, **others))
            )
    section.actions += [undo_all] * (len(names) > 1)
    section.chosen = {"Removed": "; ".join(names)}
    section.note = f"Removed together: {'; '.join(names)}."
    section.python = f"{subject.python}.knockout(**{asked | {'spans': spans}})"
    _fill(section, visit, found, before, after)
    return section


def _form(visit: Visit) -> Section:
    heads = {"": "none"} | {
        f"{layer},{head}": f"layer {layer}, head {head}"
        for layer in range(visit.run.n_layers)
        for head in range(visit.run.n_heads)
    }
    note = f"Sets an edge's or a real head's attention to zero, and runs the model again. {LOADS}"
    controls = [Control("whole", "Add a head", "", heads, kind="adding")]
    return Section("knockout", "Knock out", note, controls=controls, button="Knock it out")


def _fill(
    section: Section, visit: Visit, found: Analysis, before: Knockout, after: Knockout
) -> None:
    both = before, after
    columns: dict[str, list[str | float | None]] = {"model": ["whole", "knocked out"]}
    if sentences := found.answer_spans:
        n = visit.number("answer_span", range(len(sentences))) or 0
        chosen = f"{n} “{span_text(found.answer or '', sentences[n])}”"
        columns["probability of the sentence"] = [x.answer_span_probabilities[n] for x in both]
        section.chosen = {**section.chosen, "Sentence of the answer": chosen}
        section.note += f" The sentence is {chosen}."
    if found.answer is None:
        columns["prediction"] = [each.prediction for each in both]
        columns["probability"] = [each.probability for each in both]
    else:
        columns["probability of the answer"] = [each.probability for each in both]
        section.note += " The answer stays the same; the model does not write a new one."
    if not sentences:
        columns["explained_score"] = [each.score for each in both]
        columns["change"] = [None, -after.effect + 0.0]
    section.columns, section.rows = [*columns], [*map(list, zip(*columns.values(), strict=True))]


def _place(found: Analysis, visit: Visit, name: str, typed: str) -> Place:
    layers, heads, nodes = map(range, (visit.run.n_layers, visit.run.n_heads, len(found.labels)))
    if name == "unread":
        return visit.numbers("span to knock out", typed, range(len(found.spans)))
    if name == "whole":
        return visit.numbers("head to knock out", typed, layers, heads)
    return visit.numbers(
        "edge (layer, any head, query, key)",
        typed,
        layers,
        *[heads] * (typed.count(",") > 2),
        nodes,
        nodes,
    )


def _named(found: Analysis, place: Place) -> str:
    if len(place) == 1:
        span = found.spans[place[0]]
        return f"span {place[0]} “{short(span_text(found.text, span) or span.name, 60)}”"
    layer, *rest = place
    head = f"head {rest.pop(0)}" if len(rest) % 2 else "every head"
    ends = [f"{short(found.labels[n])} {n}" for n in rest]
    return f"layer {layer}, {head}" + (": query {}, key {}".format(*ends) if ends else "")
