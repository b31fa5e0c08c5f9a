"""The views of answers `a`, and of the scores of their steps."""

from attnflow.core.options.scores import SCORES
from attnflow.core.text.citations import LEAST_SHARE, MOST_SOURCES
from attnflow.db.schema.dialects import Dialect, literal
from attnflow.db.schema.tables import SERIES
from attnflow.db.schema.views.view import (
    ABOUT_SPAN,
    SENTENCE,
    Definitions,
    View,
    answer_word,
    excerpt,
    results,
    sentences,
)


def _answer_tokens(sql: Dialect) -> View:
    return View(
        "sentence, step",
        f"""{SENTENCE}, a.step, a.token, a.position, a.char_start, a.char_end, a.word_index,
        a.probability, a.word, a.answer_span""",
        f"{sentences(sql)} {sql.below('answer_tokens', 'a')}",
    )


def _answer_spans(sql: Dialect) -> View:
    return View(
        "sentence, answer_span",
        f"""{SENTENCE}, a.answer_span, a.char_start, a.char_end, {excerpt("s.answer", "a")} AS text,
        a.probability, a.context_effect""",
        f"{sentences(sql)} {sql.below('answer_spans', 'a')}",
    )


def _answer_scores(sql: Dialect) -> View:
    u = sql.unnest(SERIES["token_steps"])
    return View(
        "sentence, head, method, step, position",
        f"""{SENTENCE}, h.head, {u.integer("step")} AS step, t.position, t.token, h.method,
        {u.listed("score")}, t.is_special, t.role""",
        f"""{results(sql, "answer_scores")} {u.join}
        {sql.below("tokens", "t", f"t.position = {u.integer('node')}")}""",
    )


def _answer_word_scores(sql: Dialect) -> View:
    u = sql.unnest(SERIES["word_steps"])
    return View(
        "sentence, head, method, answer_word_index, word_index",
        f"""{SENTENCE}, h.head, {answer_word(u.integer("step"))},
        w.word_index, w.word, h.method, {u.listed("score")}, w.char_start, w.role""",
        f"""{results(sql, "answer_scores")} {u.join}
        {sql.below("words", "w", f"w.word_index = {u.integer('node')}")}""",
    )


def _answer_span_scores(sql: Dialect) -> View:
    u = sql.unnest(SERIES["span_steps"])
    return View(
        "sentence, head, method, answer_span, span",
        f"""{SENTENCE}, h.head, a.answer_span, {excerpt("s.answer", "a")} AS answer_text,
        t.span, t.name, h.method, {u.listed("score")}, {ABOUT_SPAN}""",
        f"""{results(sql, "answer_scores")} {u.join}
        {sql.below("answer_spans", "a", f"a.answer_span = {u.integer('step')}")}
        {sql.below("spans", "t", f"t.span = {u.integer('node')}")}""",
    )


def _citing_score(sql: Dialect, settings: str) -> str:
    """The first of `NetworkSpec.step_scores`."""
    by_target = ", ".join(literal(name) for name, score in SCORES.items() if score.by_target)
    n_others = sum(not s.by_target and s.weights in (None, "attention") for s in SCORES.values())
    items = [sql.item(settings, "scores", index) for index in range(n_others + 1)]
    cases = " ".join(f"WHEN {item} IN ({by_target}) THEN {item}" for item in items)
    return f"CASE WHEN {sql.field(settings, 'weights')} <> 'attention' THEN {items[0]} {cases} END"


def _citations(sql: Dialect) -> View:
    """The rule of `Citation.of`. A filter on `run` or `sentence` reaches the inner queries, since
    their windows are partitioned by both.
    """
    u, settings = sql.unnest(SERIES["span_steps"]), f"CAST(r.settings AS {sql.json})"
    context = sql.field(settings, "context_field")
    shares = f"""SELECT {SENTENCE}, h.head, h.method, a.answer_span,
        {excerpt("s.answer", "a")} AS answer_text, t.span, t.name, {ABOUT_SPAN},
        {u.listed("score")}, {u["score"]} / NULLIF(sum(abs({u["score"]})) OVER (
            PARTITION BY r.name, s.sentence, h.head, a.answer_span
        ), 0) AS share,
        t.char_start IS NOT NULL AND ({context} IS NULL OR {context} = t.field) AS may_be_cited
        FROM {results(sql, "answer_scores")} AND h.method = {_citing_score(sql, settings)}
        {u.join}
        {sql.below("answer_spans", "a", f"a.answer_span = {u.integer('step')}")}
        {sql.below("spans", "t", f"t.span = {u.integer('node')}")}"""
    ranked = f"""SELECT *, CAST(row_number() OVER (
            PARTITION BY run, sentence, head, answer_span ORDER BY share DESC, span
        ) - 1 AS INTEGER) AS rank
        FROM ({shares}) shares WHERE may_be_cited AND share >= {LEAST_SHARE}"""
    return View(
        "sentence, head, answer_span, rank",
        """c.run, c.sentence, c.answer_span, c.answer_text, c.rank, c.span, c.text, c.field, c.item,
        c.share, c.score, c.name, c.role, c.head, c.method""",
        f"({ranked}) c WHERE c.rank < {MOST_SOURCES}",
    )


VIEWS: Definitions = {
    "answer_tokens": _answer_tokens,
    "answer_spans": _answer_spans,
    "answer_scores": _answer_scores,
    "answer_word_scores": _answer_word_scores,
    "answer_span_scores": _answer_span_scores,
    "citations": _citations,
}
