"""Answers with their questions and sources, for a reader who audits them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnflow.core.text.context import is_context
from attnflow.core.text.records import Span
from attnflow.core.text.spans import IMAGE, span_text
from attnflow.db.database import Database
from attnflow.db.read.needs import missing_option
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec, Scope
from attnflow.db.schema.dialects import literal

_LONGEST_QUESTION = 240


class Cited(NamedTuple):
    rank: int
    span: int
    text: str
    field: str | None
    item: int | None
    share: float


class Answered(NamedTuple):
    """A sentence of an answer or, in a run without spans, a whole answer."""

    sentence: int
    question: str
    answer_span: int | None
    answer: str
    probability: float | None
    context_effect: float | None
    sources: Sequence[Cited]


def has_citations(run: RunSpec) -> bool:
    return not missing_option(run.network, "citations") and bool(run.network.step_scores)


def citations_of(run: RunSpec) -> str:
    """The SQL condition for the citations that pages show: those of the first network."""
    return f"run = {literal(run.name)} AND head = {run.heads[0]}"


def first_finished(database: Database, run: RunSpec, most: int, after: int = -1) -> list[int]:
    done = f"run = {literal(run.name)} AND state = 'done' AND sentence > {after}"
    found = fetch(database, f"SELECT sentence FROM sentences WHERE {done} ORDER BY 1 LIMIT {most}")
    return [index for (index,) in found.rows]


def read_answers(
    database: Database, run: RunSpec, indices: Sequence[int], only: str | None = None
) -> list[Answered]:
    """Of those finished sentences, in their order. `only` is a query for the `sentence` and
    `answer_span` of the rows that are wanted.
    """
    if not indices:
        return []
    these, mine = f"sentence IN ({', '.join(map(str, indices))})", f"run = {literal(run.name)}"

    def by_sentence(columns: str, view: str, which: str = mine) -> dict[int, list[Any]]:
        statement = (
            f"SELECT sentence, {columns} FROM {view} WHERE {which} AND {these} ORDER BY 1, 2"
        )
        found = defaultdict(list)
        for index, *row in fetch(database, statement, Scope(run, indices)).rows:
            found[index].append(row)
        return found

    texts = by_sentence("text, answer, answer_probability, answer_truncated", "sentences")
    spans = by_sentence("span, name, char_start, char_end, field", "spans")
    written = by_sentence("answer_span, text, probability, context_effect", "answer_spans")
    cited: dict[int, list[Any]] = {}
    if has_citations(run):
        cited = by_sentence(
            f"answer_span, {', '.join(Cited._fields)}", "citations", citations_of(run)
        )
    answers = []
    for index in indices:
        ((text, answer, probability, is_cut_off),) = texts[index]
        parts = [Span(*row[1:]) for row in spans[index]]
        asked = question_of(text, parts, run.settings.context_field)
        for number, said, chance, effect in written[index] or [(None, answer, probability, None)]:
            sources = sorted(Cited(*row[1:]) for row in cited.get(index, ()) if row[0] == number)
            answers.append(Answered(index, asked, number, said, chance, effect, sources))
        if is_cut_off:
            answers[-1] = answers[-1]._replace(answer=f"{answers[-1].answer} [cut off]")
    if only is None:
        return answers
    wanted = by_sentence("answer_span", f"({only}) wanted", "TRUE")
    return [each for each in answers if [each.answer_span] in wanted[each.sentence]]


def question_of(text: str, spans: Sequence[Span], context_field: str | None) -> str:
    """What a prompt has besides its context. Where that is unknown or long, its end.

    >>> question_of("Tom flies. Who flies?", [Span("", 0, 10), Span("", 11, 21)], None)
    'Who flies?'
    """
    asking = [span for span in spans if span.end and not is_context(text, span, context_field)]
    if not context_field and any(span.name == IMAGE for span in spans):
        asking = [span for span in spans if span.end and span.name != IMAGE]
    of_fields = [span for span in asking if span.field]
    asked = " ".join(span_text(text, span) or "" for span in of_fields or asking) or text
    return asked if len(asked) <= _LONGEST_QUESTION else f"…{asked[-_LONGEST_QUESTION:]}"
