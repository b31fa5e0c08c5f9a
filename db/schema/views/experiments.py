"""The views of knockouts, patches and circuits."""

from attnflow.db.schema import tables
from attnflow.db.schema.dialects import Dialect, Unnested
from attnflow.db.schema.views.view import SENTENCE, Definitions, View, results, sentences


def _knockouts(sql: Dialect) -> View:
    return View(
        "sentence, what, rank",
        f"""{SENTENCE}, k.what, k.rank, k.layer, k.head, k.n_edges, k.effect,
        CASE WHEN k.what = 'spans' AND k.n_control_edges = 0 THEN NULL
            ELSE k.control END AS control,
        k.n_control_edges, k.removed_share, k.span""",
        f"{sentences(sql)} {sql.below('knockouts', 'k')}",
    )


def _counterfactuals(sql: Dialect) -> View:
    return View(
        "sentence",
        f"{SENTENCE}, h.field, h.steps, h.n_exact, h.score, h.counterfactual_score",
        results(sql, "patches"),
    )


def _part(u: Unnested) -> str:
    return f"""CASE WHEN {u["head"]} IS NULL THEN 'mlp' ELSE 'head' END AS part,
        {u.integer("layer")} AS layer, {u.integer("head")} AS head"""


def _patches(sql: Dialect) -> View:
    u = sql.unnest(tables.patches.c.parts)
    return View(
        "sentence, part, layer, head",
        f"""{SENTENCE}, {_part(u)}, {u.listed("estimate")},
        coalesce({u["exact"]}, (
            SELECT CAST(x.exact AS {sql.real}) FROM attnflow_exact_heads x
            WHERE x.run_id = s.run_id AND x.sentence = s.sentence
            AND x.layer = {u.integer("layer")} AND x.head = {u.integer("head")}
        )) AS exact""",
        f"{results(sql, 'patches')} {u.join}",
    )


def _token_patches(sql: Dialect) -> View:
    u = sql.unnest(tables.patches.c.tokens)
    return View(
        "sentence, part, layer, head, position",
        f"{SENTENCE}, {_part(u)}, {u.listed('estimate', 'exact')}, t.position, t.token, t.span",
        f"""{results(sql, "patches")} {u.join}
        {sql.below("tokens", "t", f"t.position = {u.integer('position')}")}""",
    )


def _circuits(sql: Dialect) -> View:
    return View(
        "n_edges",
        """r.name AS run, c.n_edges, c.faithfulness, c.low, c.high, c.miss, c.recommended,
        c.n_sentences, c.score, c.text_score, c.counterfactual_score, c.field""",
        "attnflow_runs r JOIN attnflow_circuits c ON c.run_id = r.id",
    )


def _circuit_edges(sql: Dialect) -> View:
    return View(
        "rank",
        "r.name AS run, c.sender, c.receiver, c.port, c.score, c.n_edges, c.exact, c.rank",
        "attnflow_runs r JOIN attnflow_circuit_edges c ON c.run_id = r.id",
    )


def _circuit_sentences(sql: Dialect) -> View:
    return View(
        "sentence",
        f"{SENTENCE}, h.held_out, h.score, h.counterfactual_score, h.error",
        results(sql, "circuit_sentences"),
    )


def _circuit_tests(sql: Dialect) -> View:
    return View(
        "sentence, n_edges", f"{SENTENCE}, h.n_edges, h.score", results(sql, "circuit_tests")
    )


def _circuit_effects(sql: Dialect) -> View:
    return View("sentence, part", f"{SENTENCE}, h.part, h.effect", results(sql, "circuit_effects"))


VIEWS: Definitions = {
    "knockouts": _knockouts,
    "counterfactuals": _counterfactuals,
    "patches": _patches,
    "token_patches": _token_patches,
    "circuits": _circuits,
    "circuit_edges": _circuit_edges,
    "circuit_sentences": _circuit_sentences,
    "circuit_tests": _circuit_tests,
    "circuit_effects": _circuit_effects,
}
