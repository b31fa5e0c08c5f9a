"""The views of knockouts and patches."""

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


VIEWS: Definitions = {
    "knockouts": _knockouts,
    "counterfactuals": _counterfactuals,
    "patches": _patches,
    "token_patches": _token_patches,
}
