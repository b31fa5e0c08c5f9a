"""The views of answers `a`, and of the scores of their steps."""

from attnflow.db.schema.dialects import Dialect
from attnflow.db.schema.tables import SERIES
from attnflow.db.schema.views.view import (
    ABOUT_SPAN,
    SENTENCE,
    Definitions,
    View,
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
        f"{SENTENCE}, a.answer_span, a.char_start, a.char_end, {excerpt('s.answer', 'a')} AS text",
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
        f"""{SENTENCE}, h.head, {u.integer("step")} AS answer_word_index,
        (SELECT min(a.word) FROM attnflow_answer_tokens a
            WHERE a.run_id = s.run_id AND a.sentence = s.sentence
            AND a.word_index = {u.integer("step")}) AS answer_word,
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


VIEWS: Definitions = {
    "answer_tokens": _answer_tokens,
    "answer_spans": _answer_spans,
    "answer_scores": _answer_scores,
    "answer_word_scores": _answer_word_scores,
    "answer_span_scores": _answer_span_scores,
}
