"""A run's sentences: searched, filtered and sorted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, urlencode

from attnflow.db.read.answers import has_citations
from attnflow.db.read.groups import count_sentences, describe_fields, field_names
from attnflow.db.read.query import query
from attnflow.db.read.search import REAL_HEAD_SORTS, Search, matching_answer_spans, search
from attnflow.db.runs import Scope
from attnflow.errors import SettingsError
from attnflow.figures.pages.answers import answers_section
from attnflow.figures.pages.images import gallery_section
from attnflow.figures.pages.sections import Control, Origin, Page, Section, Table, describe_meta
from attnflow.figures.pages.visit import Visit, head_choices
from attnflow.helpers.text import count

_PAGE, _LONGEST, _AT_ONCE = 50, 200, 500
_RANKED_HEADS = 300_000  # Sorting by one real head reads all of them, for each sentence.
_STATES = {"": "any"} | {name: name for name in ("done", "pending", "failed", "truncated")}
_ORDERS = {"": "as usual", "desc": "largest", "asc": "smallest"}


def sentences_page(visit: Visit) -> Page:
    section = Section(
        "sentences", "Search", button="Search", starts_anew=True, controls=_controls(visit)
    )
    page = Page(
        f"Sentences of {visit.run.name}", [section], origins=[Origin.of(visit.database, visit.run)]
    )
    try:
        all_sql = _find(visit, section)
    except SettingsError as error:
        section.error = str(error)
        return page
    links = {row[0]: to["text"] for row, to in zip(section.rows, section.links, strict=True) if to}
    if visit.run.settings.images and links:
        page = page._replace(sections=[section, images := gallery_section(visit, links)])
        section.folded, images.actions = len(links) == len(section.rows), section.actions
    if not (visit.run.settings.answers and visit.run.settings.spans and links):
        return page

    def every_index() -> Iterator[list[int]]:
        with query(visit.database, all_sql, Scope(visit.run)) as rows:
            state = rows.columns.index("state")
            indices = [row[0] for row in rows.each() if row[state] == "done"]
        return (indices[start : start + _AT_ONCE] for start in range(0, len(indices), _AT_ONCE))

    answers = answers_section(
        visit, links, every_index, matching_answer_spans(visit.run, _wanted(visit))
    )
    answers.chosen, answers.actions = {"Search": section.choices}, section.actions
    section.folded = len(links) == len(section.rows)  # Then the answers show all its rows.
    return page._replace(sections=[*page.sections, answers])


def neighbours(visit: Visit, index: int, total: int) -> list[tuple[str, str]]:
    """Links from a sentence to those around it: in the search that led to it, or in the corpus."""
    kept = {name: visit.text(name) for name in ("head", "shown")}
    if not (asked := visit.text("search")):
        around = {"Previous sentence": index - 1, "Next sentence": index + 1}
        return [(k, _link(visit, n, 0, "", **kept)) for k, n in around.items() if 0 <= n < total]
    listing = Visit(
        visit.database, visit.device, "sentences", parse_qs(asked) | {"run": [visit.run.name]}
    )
    rank = visit.number("rank", range(2**31)) or 0
    page = search(visit.database, visit.run, _wanted(listing), first := max(rank - 1, 0), 3).page
    names = {rank - 1: "Previous match", rank + 1: "Next match"}
    links = [
        (names[n], _link(visit, row[0], n, asked, **kept))
        for n, row in enumerate(page.rows, first)
        if n in names
    ]
    return [*links, ("Back to the search", listing.near(start=rank - rank % _PAGE or None))]


def _as_text(visit: Visit) -> str:
    """The search's own parameters, as one."""
    return urlencode(
        {k: v for k, v in visit.parts.items() if k not in ("run", "start", "download")}, True
    )


def _link(visit: Visit, index: int, rank: int, asked: str, **kept: Any) -> str:
    return visit.of_run(
        "sentence", sentence=index, **kept, search=asked, rank=rank if asked else None
    )


def _sorts(visit: Visit) -> dict[str, str]:
    sorts = {"sentence": "the corpus", "flow_per_token": "flow per token"}
    if (settings := visit.run.settings).answers:
        sorts["answer_probability"] = "the answer's probability"
        sorts |= {"context_effect": "the whole answer's context effect"} if settings.spans else {}
        sorts |= {"first_share": "the strongest source's share"} if has_citations(visit.run) else {}
    elif settings.needs_task_head:
        sorts["probability"] = "confidence"
    sorts |= {"unusual": "unusual flow for its length", "n_tokens": "length"}
    fall = "the size of the patch's fall" if visit.text("patch_at") else "the patch's exact fall"
    sorts |= {"patch": fall} if visit.text("patch") else {}
    sorts |= {"effect": "the part's effect in the circuit"} if visit.text("circuit_part") else {}
    if visit.text("real_head"):
        sorts["real_head_share"] = "the real head's share of the flow"
        sorts["real_head_cut_share"] = "the real head's share of the cut"
        if settings.weighting.conserved:
            sorts["real_head_relevance"] = "the real head's signed relevance"
    return sorts


def _controls(visit: Visit) -> list[Control]:
    run, fields = visit.run, field_names(visit.database, visit.run)
    layers = {"": "any"} | {layer: f"layer {layer}" for layer in range(run.n_layers)}
    controls = [
        Control("text", "Text has", kind="search"),
        Control("word", "Exact word"),
        Control("tag", "Tag", hint="upos=NOUN"),
        Control("meta", "Metadata", hint=f"{fields[0] if fields else 'name'}=value"),
        *[Control("prediction", "Prediction")]
        * (run.settings.weighting.explains and not run.settings.answers),
        *[
            Control("cites", "A source has"),
            Control("cited_field", "A source is in", hint="docs 2, or none"),
        ]
        * has_citations(run),
        *[
            Control("effect_over", "Context effect over"),
            Control("effect_at_most", "Context effect at most"),
        ]
        * bool(run.settings.answers and run.settings.spans),
        Control("state", "State", choices=_STATES),
        Control("bottleneck", "Bottleneck", choices=layers),
        Control("head", "Chain", choices={"": "all", **head_choices(run)} if run.heads[1:] else {}),
        *[Control("real_head", "Real head", hint="layer,head")] * run.settings.joint,
        *[Control("explained", "Explained label")] * bool(visit.text("explained")),
        *[Control("read_from", "Reading the span")] * bool(visit.text("read_from")),
        *[Control("patch", "Patch", hint="layer,head"), Control("patch_at", "At")]
        * bool(visit.text("patch")),
        *[Control("circuit_part", "Part of the circuit")] * bool(visit.text("circuit_part")),
        Control("sort", "Sort by", choices=_sorts(visit)),
        Control("order", "First", choices=_ORDERS),
    ]
    if run.settings.of_patches:  # Its only word is the image.
        controls = [control for control in controls if control.name not in ("word", "tag")]
    return [control._replace(value=visit.text(control.name)) for control in controls]


def _wanted(visit: Visit) -> Search:
    """A sentence that is not solved has no results, so its search leaves out what needs them."""
    wanted = _as_typed(visit)
    if not wanted.is_of_unsolved:
        return wanted
    of_texts = {name: getattr(wanted, name) for name in ("text", "word", "tag", "meta", "state")}
    if wanted.sort not in ("sentence", "n_tokens"):
        return Search(**of_texts)
    return Search(**of_texts, sort=wanted.sort, descending=wanted.descending)


def _as_typed(visit: Visit) -> Search:
    run, names = visit.run, ("text", "word", "tag", "meta", "prediction", "cites", "cited_field")
    typed: dict[str, Any] = {
        name: visit.text(name) for name in (*names, "read_from", "explained", "circuit_part")
    }
    if max(map(len, typed.values())) > _LONGEST:
        raise SettingsError(f"A search has at most {_LONGEST} characters; give a part of it.")
    sort, real_head, below = visit.choice("sort", _sorts(visit)), None, None
    if run.settings.joint and (place := visit.text("real_head")):
        layer, head = visit.numbers("real head", place, range(run.n_layers), range(run.n_heads))
        real_head, first = (layer, head), _RANKED_HEADS // (run.n_layers * run.n_heads)
        below = first if first < count_sentences(visit.database, run)[0] else None
    elif sort in REAL_HEAD_SORTS.values():
        raise SettingsError("Only a run with --heads joint has real heads; choose another sort.")
    order = visit.choice("order", _ORDERS) or ("asc" if sort == "sentence" else "desc")
    patch = visit.text("patch") and visit.numbers(
        "patch", visit.text("patch"), range(10_000), range(-2, run.n_heads)
    )
    return Search(
        **typed,
        state=visit.choice("state", _STATES),
        bottleneck=visit.number("bottleneck", range(run.n_layers)),
        head=visit.number("head", run.heads),
        real_head=real_head,
        patch=(patch[0], patch[1]) if isinstance(patch, tuple) else None,
        patch_at=visit.text("patch_at"),
        below=None if visit.text("all") else below,
        effect_over=visit.decimal("effect_over"),
        effect_at_most=visit.decimal("effect_at_most"),
        sort=sort,
        descending=order == "desc",
    )


def _find(visit: Visit, section: Section) -> str:
    """Fill in the section, and return the query for all matches."""
    wanted, start = _wanted(visit), visit.number("start", range(2**31)) or 0
    page, total, all_sql, n_without_flow = search(visit.database, visit.run, wanted, start, _PAGE)

    @contextmanager
    def everything() -> Iterator[Table]:
        with query(visit.database, all_sql, Scope(visit.run)) as rows:
            yield rows.columns, rows.each()

    section.columns, section.rows, section.sql = page
    section.everything, section.empty = (
        everything,
        "No sentence matches. Clear a field, or check its spelling.",
    )
    if wanted.meta:
        section.empty += f" In this run, {describe_fields(visit.database, visit.run)}."
    section.links = [
        {"text": _link(visit, row[0], start + n, _as_text(visit), head=wanted.head)}
        if row[page.columns.index("state")] == "done"
        else {}
        for n, row in enumerate(page.rows)
    ]
    notes, actions = [], []
    if page.rows:
        notes.append(f"{start + 1:,} to {start + len(page.rows):,} of {count(total, 'sentence')}.")
    if wanted != _as_typed(visit):
        notes.append(
            f"A {wanted.state} sentence has no results, so the fields and sorts that need them are "
            "not applied."
        )
    elif wanted.head is not None or wanted.sort == "unusual":
        total_and_done = count_sentences(visit.database, visit.run)
        if unsolved := total_and_done[0] - total_and_done[1]:
            notes.append(
                f"Left out: {count(unsolved, 'sentence')} with no flow, failed or pending."
            )
    if n_without_flow:
        notes.append(f"The flow of the last {count(n_without_flow, 'sentence')} is still to come.")
    if wanted.sort == "unusual":
        notes.append("Unusual is the flow's distance from the trend over length, in deviations.")
    if part := wanted.circuit_part:
        notes.append(f"Only the circuit's held-out sentences have an estimated effect of {part}.")
        actions.append(
            ("The circuit's parts and their patches", visit.of_run("run", "circuit-parts"))
        )
    if start:
        actions.append(("Previous", visit.near(start=max(start - _PAGE, 0) * bool(total) or None)))
    if start + _PAGE < total:
        actions.append(("Next", visit.near(start=start + _PAGE)))
    if wanted.below:
        notes.append(f"Only the run's first {wanted.below:,} are ranked by a real head.")
        actions.append(("Rank them all, which is slow", visit.near(all=1, start=None)))
    section.note, section.actions = " ".join(notes), actions
    section.formats = {"meta": describe_meta}
    return all_sql
