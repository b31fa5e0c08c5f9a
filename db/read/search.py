"""Finding sentences. Each search can be had as one plain query on the views."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from attnflow.db.database import Database
from attnflow.db.read.answers import citations_of
from attnflow.db.read.groups import field_sql
from attnflow.db.read.query import Fetched, fetch, query, users_dialect
from attnflow.db.runs import RunSpec, Scope, read_run
from attnflow.db.schema.dialects import Dialect, PostgresDialect, dialect_named, literal
from attnflow.errors import SettingsError

TAGS = ("upos", "xpos", "lemma", "deprel")  # Any other name is one of `feats`, or of `misc`.
# For each measure of a real head, the sort that ranks sentences by it.
REAL_HEAD_SORTS = {
    "flow_share": "real_head_share",
    "cut_share": "real_head_cut_share",
    "relevance": "real_head_relevance",
}
_MOST_FOLDED = 20  # SQLite's parser takes few nested calls.
_MOST_PENDING = 20_000
_NEAR = 8  # lengths on each side
_OWN_ANSWER = "answer_spans a WHERE a.run = s.run AND a.sentence = s.sentence"
_BEHIND = {"head_flows": "attnflow_heads", "words": "attnflow_words"}


@dataclass(frozen=True)
class Search:
    text: str = ""  # Each of its words is in the text or its answer, in any letter case.
    word: str = ""
    tag: str = ""  # NAME=VALUE, or a part of speech
    meta: str = ""  # NAME=VALUE
    prediction: str = ""
    explained: str = ""
    state: str = ""
    bottleneck: int | None = None
    head: int | None = None  # None means the mean over all heads.
    real_head: tuple[int, int] | None = None
    below: int | None = None  # Only the sentences before this one.
    sort: str = "sentence"
    descending: bool = False
    patch: tuple[int, int] | None = (
        None  # A layer, and a head; or -1 for its MLP, -2 for all heads.
    )
    patch_at: str = ""  # position:N, from_end:N or span:NAME
    circuit_part: str = ""  # The name of a head or MLP, whose effect in the circuit is added.
    read_from: str = ""  # The name of the span that a real head's relevance is limited to.
    cites: str = ""  # Each of its words is in one cited span.
    cited_field: str = ""  # FIELD, FIELD N for one of its items, or "none" for no citation.
    # These and the last two must hold for one and the same sentence of the answer.
    effect_over: float | None = None
    effect_at_most: float | None = None

    @property
    def reads_flows(self) -> bool:
        """Whether it needs the results, and not only the texts."""
        citing = self.cites or self.cited_field or self.sort == "first_share"
        of_heads = self.head, self.bottleneck, self.real_head
        return bool(citing) or any(each is not None for each in of_heads)

    @property
    def is_of_unsolved(self) -> bool:
        return self.state in ("failed", "pending")


class Matches(NamedTuple):
    page: Fetched
    total: int
    all_sql: str
    n_without_flow: int  # Finished sentences whose flow the search did not know yet.


def search(database: Database, run: RunSpec, wanted: Search, offset: int, limit: int) -> Matches:
    """The page's sentences are found first, and only their texts are read."""
    parts = _Parts(database, run, wanted, users_dialect(database), quick=False)
    window = f"\nLIMIT {limit} OFFSET {offset}"
    row = database.transact(read_run, run.id, write=False)
    columns = [*parts.plain]
    if row.failed and wanted.state in ("", "truncated"):
        columns.insert(columns.index("s.state") + 1, "s.error")
    many_pending = row.total - row.done - row.failed > _MOST_PENDING
    of_experiments = wanted.patch or wanted.circuit_part
    # DuckDB is the faster, but would first have to be given experiments or pending sentences.
    in_files = run.in_files and (wanted.reads_flows or not (many_pending or of_experiments))
    if in_files:
        scope = Scope(run, only_done=wanted.head is not None or wanted.bottleneck is not None)
        with query(database, parts.keys() + window, scope) as keys:
            found = list(keys.each())
    else:
        quick = _Parts(database, run, wanted, dialect_named(database.dialect), quick=True)
        found = fetch(database, quick.keys() + window).rows
    listed = ", ".join(str(row[0]) for row in found) or "NULL"
    texts = fetch(
        database,
        f"SELECT {', '.join(columns)} FROM sentences s "
        f"WHERE run = {literal(run.name)} AND sentence IN ({listed})",
    )
    by_index = {row[0]: row for row in texts.rows}
    rows = [(*by_index[row[0]], *row[1:-1]) for row in found if row[0] in by_index]
    whole = parts.query([*columns, *(f"{sql} AS {name}" for name, sql in parts.added.items())])
    page = Fetched([*texts.columns, *parts.added], rows, whole + window)
    unfiled = row.done - (row.summed or 0) if run.in_files and not in_files else 0
    return Matches(page, found[0][-1] if found else 0, whole, unfiled)


class _Parts:
    """The clauses of a search. With `quick`, they read the tables behind the views instead,
    which finds the same sentences with fewer joins.
    """

    def __init__(
        self, database: Database, run: RunSpec, wanted: Search, sql: Dialect, *, quick: bool
    ) -> None:
        self._database, self._run, self._wanted, self._quick = database, run, wanted, quick
        self._sql, self._mine = sql, f"run = {literal(run.name)}"
        self.plain = ["s.sentence", "s.text", "s.n_tokens"]
        self.plain += ["s.answer"] * run.settings.answers
        if run.settings.weighting.explains and not run.settings.answers:
            self.plain.append("s.prediction")
        if run.settings.needs_task_head:
            self.plain.append("s.answer_probability" if run.settings.answers else "s.probability")
        self.plain += ["s.state", "CAST(s.meta AS TEXT) AS meta"]
        if wanted.state == "failed":
            self.plain = ["s.sentence", "s.error", "s.text", "s.source", "s.line", *self.plain[-2:]]
        self.joins, self._of_head, flow = "", "", "s.mean_max_flow / s.n_tokens"
        if (head := wanted.head) is not None:
            # With `=`, SQLite would take the primary key, and read every row's arrays.
            self._of_head = f" AND head {f'BETWEEN {head} AND' if quick else '='} {head}"
            source, same = self._beside("head_flows")
            self.joins, flow = f"\nJOIN {source} ON {same}{self._of_head}", "max_flow / s.n_tokens"
        self.added = {} if wanted.is_of_unsolved else {"flow_per_token": flow}
        self.start = ""
        if wanted.sort == "unusual":
            # Where it expects few matches, PostgreSQL would work this out anew for each.
            self.start = _trend(
                f"SELECT s.n_tokens, {flow} AS y FROM sentences s{self.joins} WHERE s.{self._mine}",
                "MATERIALIZED " * isinstance(self._sql, PostgresDialect),
                self._sql.real,
            )
            self.joins += "\nJOIN usual ON usual.n_tokens = s.n_tokens AND s.state = 'done'"
            deviations = f"({flow} - mean) / sqrt(variance)"
            self.added["unusual"] = (
                f"CASE WHEN variance > 1e-10 * mean * mean THEN {deviations} END"
            )
        if wanted.real_head:
            name = wanted.sort if wanted.sort in REAL_HEAD_SORTS.values() else "real_head_share"
            self.added[name] = _real_head_sql(name, *wanted.real_head, wanted.read_from)
        if wanted.sort == "context_effect":
            self.added[wanted.sort] = f"(SELECT sum(context_effect) FROM {_OWN_ANSWER})"
        if wanted.sort == "first_share":
            self.joins += f"""
LEFT JOIN (SELECT sentence AS citing, max(share) AS first_share FROM citations
    WHERE {citations_of(run)} GROUP BY sentence) c ON citing = s.sentence"""
            self.added[wanted.sort] = "c.first_share"
        if wanted.patch:
            self.added["patch"] = _patch_sql(*wanted.patch, wanted.patch_at)
        if wanted.circuit_part:
            self.added["effect"] = f"""(
    SELECT effect FROM circuit_effects e
    WHERE e.run = s.run AND e.sentence = s.sentence AND part = {literal(wanted.circuit_part)}
)"""

    def keys(self) -> str:
        """The query for the sentences' indices, the added columns, and the number of matches."""
        return self.query(["s.sentence", *self.added.values(), "count(*) OVER ()"])

    def query(self, columns: list[str]) -> str:
        wanted = self._wanted
        key = self.added.get(wanted.sort, f"s.{wanted.sort}")
        key = f"abs({key})" if wanted.sort == "unusual" else key
        order = f"{key} {'DESC' if wanted.descending else 'ASC'} NULLS LAST, s.sentence"
        order = "s.sentence" + " DESC" * wanted.descending if wanted.sort == "sentence" else order
        conditions = "\n    AND ".join([f"s.{self._mine}", *self._conditions()])
        source = f"FROM sentences s{self.joins}\nWHERE {conditions}"
        return f"{self.start}SELECT {', '.join(columns)}\n{source}\nORDER BY {order}"

    def _conditions(self) -> Iterator[str]:
        wanted = self._wanted
        if wanted.below is not None:
            yield f"s.sentence < {wanted.below}"
        if wanted.state:
            yield (
                "s.truncated"
                if wanted.state == "truncated"
                else f"s.state = {literal(wanted.state)}"
            )
        if wanted.prediction:
            yield f"lower(s.prediction) = lower({literal(wanted.prediction)})"
        searched = ["s.text", *["s.answer"] * self._run.settings.answers]
        for term in wanted.text.split():
            yield f"({' OR '.join(_contains(column, term) for column in searched)})"
        if wanted.explained:
            yield f"s.explained = {literal(wanted.explained)}"
        if matching := matching_answer_spans(self._run, wanted):
            yield f"s.sentence IN (SELECT sentence FROM ({matching}) matching)"
        if wanted.meta:
            name, value = _pair(wanted.meta, "Metadata", "label=1")
            yield f"{field_sql(self._database, self._run, name, self._sql)} = {literal(value)}"
        if wanted.bottleneck is not None:
            yield self._has("head_flows", f"bottleneck_layer = {wanted.bottleneck}{self._of_head}")
        if wanted.word:
            yield self._has("words", f"word = {literal(wanted.word)}")
        if wanted.tag:
            yield self._tagged()

    def _has(self, view: str, condition: str) -> str:
        return "EXISTS (SELECT 1 FROM {} WHERE {} AND {})".format(*self._beside(view), condition)

    def _beside(self, view: str) -> tuple[str, str]:
        """The view or its table, as `x`, and the condition that joins it to the sentence `s`."""
        if not self._quick:
            return f"{view} x", "x.run = s.run AND x.sentence = s.sentence"
        done = " AND s.state = 'done'" * (view == "head_flows")
        return f"{_BEHIND[view]} x", f"x.run_id = {self._run.id} AND x.sentence = s.sentence{done}"

    def _tagged(self) -> str:
        """To parse every word's JSON would take seconds, so the `quick` way looks at its text."""
        typed = self._wanted.tag
        name, value = _pair(typed if "=" in typed else f"upos={typed}", "A tag", "Number=Plur")
        name = name.lower() if name.lower() in TAGS else name
        value = value.upper() if name == "upos" else value
        if name in ("id", "head", "feats", "misc") or '"' in name:
            raise SettingsError(f"A tag is {', '.join(TAGS)}, or a feature such as Number=Plur.")
        if self._quick:
            part = json.dumps({name: value}, ensure_ascii=False, separators=(",", ":"))[1:-1]
            return self._has("words", self._sql.holds("tags", part))
        paths = [[name]] if name in TAGS else [["feats", name], ["misc", name]]
        tests = (f"{self._sql.field('tags', *path)} = {literal(value)}" for path in paths)
        return self._has("words", f"({' OR '.join(tests)})")


def matching_answer_spans(run: RunSpec, wanted: Search) -> str | None:
    """A query for the sentences of answers that meet all the conditions on sources and effects.
    None if there are no such conditions.
    """
    ends = {">": wanted.effect_over, "<=": wanted.effect_at_most}
    within = [f" AND context_effect {sign} {x!r}" for sign, x in ends.items() if x is not None]
    tests = [f" AND {_contains('text', term)}" for term in wanted.cites.split()]
    cites_nothing = wanted.cited_field == "none"
    place = re.fullmatch(r"(.+?)(?:\W+([0-9]{1,9})\W*)?", wanted.cited_field, re.DOTALL)
    if place and not cites_nothing:
        tests.append(f" AND lower(field) = lower({literal(place[1])})")
        tests += [f" AND item = {int(place[2])}"] if place[2] else []
    if not (within or tests or cites_nothing):
        return None
    found = (
        "SELECT sentence, answer_span FROM answer_spans JOIN sentences USING (run, sentence)\n"
        f"    WHERE run = {literal(run.name)} AND state = 'done'{''.join(within)}"
    )
    cited = f"SELECT sentence, answer_span FROM citations WHERE {citations_of(run)}"
    found += f"\n    INTERSECT {cited}{''.join(tests)}" * bool(tests)
    return found + f"\n    EXCEPT {cited}" * cites_nothing


def _trend(flows: str, materialized: str, real: str) -> str:
    """`usual`: each length's mean and variance, by a line through the lengths around it.

    The line is in 1 / length, which flow per token follows. A sentence much longer than the rest
    then lies near them, and does not decide its own trend.
    """
    terms = {"x": "x", "y": "y", "xx": "x * x", "xy": "x * y", "yy": "y * y"}
    sums = ", ".join(f"sum({term}) AS {name}" for name, term in terms.items())
    means = ", ".join(f"sum({name}) OVER near / sum(n) OVER near AS {name}" for name in terms)
    return f"""WITH lengths AS (
    SELECT n_tokens, CAST(count(*) AS {real}) AS n, {sums}
    FROM (SELECT *, 1 / CAST(n_tokens AS {real}) AS x FROM ({flows}) f WHERE y IS NOT NULL) flows
    GROUP BY n_tokens
), means AS (
    SELECT n_tokens, {means}
    FROM lengths
    WINDOW near AS (ORDER BY n_tokens ROWS BETWEEN {_NEAR} PRECEDING AND {_NEAR} FOLLOWING)
), lines AS (
    SELECT *, CASE WHEN xx - x * x > 1e-12 * xx THEN (xy - x * y) / (xx - x * x) ELSE 0 END AS slope
    FROM means
), usual AS {materialized}(
    SELECT n_tokens, y + slope * (1 / CAST(n_tokens AS {real}) - x) AS mean,
        yy - y * y - slope * (xy - x * y) AS variance
    FROM lines
)
"""


def _real_head_sql(sort: str, layer: int, head: int, span: str) -> str:
    value, view = {
        "real_head_share": ("flow / NULLIF(s.mean_max_flow, 0)", "layer_head_flows"),
        "real_head_cut_share": ("cut_share", "layer_head_flows"),
        "real_head_relevance": ("relevance", "layer_head_flows"),
    }[sort]
    which = f"layer = {layer} AND head = {head}"
    if span and sort == "real_head_relevance":
        value, view, which = (
            "sum(score)",
            "layer_head_scores",
            f"{which} AND name = {literal(span)}",
        )
    return f"""(
    SELECT {value} FROM {view} l WHERE l.run = s.run AND l.sentence = s.sentence AND {which}
)"""


def _patch_sql(layer: int, head: int, place: str) -> str:
    which = {-1: "part = 'mlp'", -2: "part = 'head'"}.get(head, f"head = {head}")
    by, _, at = place.partition(":")
    view = "token_patches p" if place else "patches p"
    if by == "span":
        view, which = (
            f"{view} JOIN spans n USING (run, sentence, span)",
            f"{which} AND name = {literal(at)}",
        )
    elif by in ("position", "from_end") and re.fullmatch("-?[0-9]{1,9}", at):
        which += f" AND position = {at}" + " + s.n_tokens" * (by == "from_end")
    elif place:
        raise SettingsError("A patch's place is position:N, from_end:N or span:NAME.")
    return f"""(
    SELECT {"abs(sum(coalesce(exact, estimate)))" if place else "sum(exact)"} FROM {view}
    WHERE p.run = s.run AND p.sentence = s.sentence AND layer = {layer} AND {which}
)"""


def _contains(column: str, term: str) -> str:
    """A case-insensitive match. SQL's `lower` may know only ASCII, so `replace` does the rest.

    >>> print(_contains("s.text", "Été_"))
    replace(lower(s.text), 'É', 'é') LIKE '%été!_%' ESCAPE '!'
    """
    term, text = "".join(c if len(c.lower()) > 1 else c.lower() for c in term), f"lower({column})"
    cased = [c for c in dict.fromkeys(term) if not c.isascii() and c != c.upper() == c.upper()[0]]
    if len(cased) > _MOST_FOLDED:
        raise SettingsError("That word is too long to search for; give a part of it.")
    for letter in cased:
        text = f"replace({text}, {literal(letter.upper())}, {literal(letter)})"
    pattern = term.translate({ord(mark): f"!{mark}" for mark in "!%_"})
    return f"{text} LIKE {literal(f'%{pattern}%')} ESCAPE '!'"


def _pair(typed: str, what: str, example: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in typed.partition("="))
    if not (name and value):
        raise SettingsError(f"{what} is NAME=VALUE, such as {example}; not {typed!r}.")
    return name, value
