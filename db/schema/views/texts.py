"""The views of runs, and of what they read."""

from attnflow.db.schema.dialects import Dialect
from attnflow.db.schema.views.view import ABOUT_SPAN, SENTENCE, Definitions, View, sentences


def _runs(sql: Dialect) -> View:
    return View(
        "run",
        f"""r.name AS run, r.model, r.revision, r.n_layers, r.n_heads, r.direction,
        CAST(r.settings AS {sql.json}) AS settings,
        CASE WHEN finished_at IS NOT NULL THEN 'done' WHEN cancelled THEN 'cancelled'
            WHEN reading THEN 'reading' ELSE 'running' END AS state,
        r.total, r.done, r.failed, r.truncated,
        {sql.time("created_at")} AS created_at,
        {sql.time("progressed_at")} AS updated_at,
        {sql.time("finished_at")} AS finished_at,
        r.version, r.caveat,
        CAST(r.attention_layers AS {sql.json}) AS attention_layers,
        CAST(r.provenance AS {sql.json}) AS provenance""",
        "attnflow_runs r WHERE r.parent_id IS NULL",
        other_types={"truncated": int},
    )


def _sentences(sql: Dialect) -> View:
    return View(
        "sentence",
        f"""{SENTENCE}, s.external_id, s.text, s.source, s.line, s.record, s.field, s.n_tokens,
        s.truncated, s.state,
        CASE s.state WHEN 'failed' THEN s.error END AS error,
        CAST(s.meta AS {sql.json}) AS meta,
        s.prediction, s.probability, s.explained, s.explained_versus, s.explained_score, s.answer,
        coalesce(s.mean_max_flow, (
            SELECT avg(h.max_flow) FROM attnflow_heads h
            WHERE s.state = 'done' AND h.run_id = s.run_id AND h.sentence = s.sentence
        )) AS mean_max_flow,
        s.answer_truncated, s.n_spans,
        CASE WHEN s.truncated THEN s.n_unread_tokens ELSE 0 END AS n_unread_tokens,
        s.answer_probability, s.answer_log_probability""",
        sentences(sql),
    )


def _tokens(sql: Dialect) -> View:
    return View(
        "sentence, position",
        f"""{SENTENCE}, t.position, t.token, t.is_special, t.char_start, t.char_end, t.word_index,
        t.role, t.span""",
        f"{sentences(sql)} {sql.below('tokens', 't')}",
    )


def _words(sql: Dialect) -> View:
    return View(
        "sentence, word_index",
        f"""{SENTENCE}, w.word_index, w.word, w.char_start, w.char_end, w.n_tokens,
        CAST(w.tags AS {sql.json}) AS tags, w.role""",
        f"{sentences(sql)} {sql.below('words', 'w')}",
    )


def _spans(sql: Dialect) -> View:
    return View(
        "sentence, span",
        f"{SENTENCE}, t.span, t.name, t.char_start, t.char_end, {ABOUT_SPAN}",
        f"{sentences(sql)} {sql.below('spans', 't')}",
    )


VIEWS: Definitions = {
    "runs": _runs,
    "sentences": _sentences,
    "tokens": _tokens,
    "words": _words,
    "spans": _spans,
}
