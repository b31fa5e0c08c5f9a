"""Options in combination, drawn at random, against a slow reference.

A draw gives every sentence the reference's numbers: alone, in a batch, in a shuffled corpus, and
through `analyze`. Only one whose options conflict is refused instead, and before any work. Add each
new option to the end of `draw`, so that the seeds that found a fault keep their other options.

    DRAWS=0:3000 pytest tests/test_combinations.py    # a long search
"""

import functools
import os
import random
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import numpy as np
import psycopg
import pytest

import attnflow
from attnflow.attention import sources
from attnflow.attention.sources import CheckpointKey
from attnflow.attention.tokenizing import tokenizer
from attnflow.core.options.scores import SCORES
from attnflow.db.schema import views
from support import reference
from support.models import TEMPLATE, enlarge_logits, save_model, unsettle
from support.oracles import lp_value

DRAWS = range(*map(int, os.environ.get("DRAWS", "0:48").split(":")))
FOUND_A_FAULT = [196, 228, 710]
WITH_RARE_OPTIONS = [88, 112]  # A token id as the label, and a set of words against a word.
CAUSAL = "AutoModelForCausalLM"
MODELS = {
    "classifier": {"family": "bert", "task": "AutoModelForSequenceClassification", "num_labels": 3},
    "large logits": {"family": "gpt2", "task": CAUSAL, "edit": enlarge_logits},
    "llama": {"family": "llama", "task": CAUSAL},
    "sliding window": {"family": "sliding", "task": CAUSAL},
    "hybrid": {"family": "lfm2", "task": CAUSAL},
    "translator": {"family": "t5", "task": "AutoModelForSeq2SeqLM", "num_decoder_layers": 2}
    | {"decoder_start_token_id": 1},
}
# Without special tokens, the first three have one token and the next two have two.
TEXTS = ["Hi", "Dogs", "The", "Dogs bark", "The cat", "Birds sing.", "The mat sat on the cat."]
TEXTS += ["cat purrs", "A longer sentence, with words"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {}
    for name, how in MODELS.items():
        saved[name] = save_model(tmp_path_factory.mktemp("model"), **{"edit": unsettle} | how)
        Path(saved[name], "chat_template.jinja").write_text(TEMPLATE * (how["task"] == CAUSAL))
    return saved


@pytest.fixture(scope="module", autouse=True)
def _load_each_model_once():
    """Loading would take half of a draw's time."""
    load = functools.cache(CheckpointKey.load)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointKey, "load", lambda self, device: load(self, device))
        patch.setattr(sources, "cached_checkpoint", load)
        patch.setattr(tokenizer, "read_info", functools.cache(tokenizer.read_info))
        yield


def draw(rng):
    """Mostly options that fit together, since a refusal tests little. Now and then, any."""

    def sometimes(chance, fits=True):
        return rng.random() < (chance if fits else 0.02)

    model = rng.choice(list(MODELS))
    decoder, translator = MODELS[model]["task"] == CAUSAL, model == "translator"
    answers = sometimes(0.8 if translator else 0.4, decoder or translator)
    weights = "attention"
    if sometimes(0.75, answers or not translator):
        weights = rng.choice(["gradient", "signed", "relevance", "relevance"])
    explains, relevance = weights != "attention", weights == "relevance"
    backwards = sometimes(0.15, not (answers or relevance))
    options = {
        "weights": weights,
        "heads": rng.choice(["each", "mean", "joint", "1,3"]),
        "direction": "query-to-key" if backwards else "key-to-query",
        "drop": rng.choice(["special", "first"])
        if sometimes(0.4, decoder or translator or not explains)
        else "none",
        "residual": rng.choice([0.25, 0.5, 1.0]) if sometimes(0.5, not relevance) else 0.0,
        "special_tokens": not sometimes(0.4),
        "chat": decoder and sometimes(0.25),
        "start_token": sometimes(0.3, decoder),
        "store": rng.choice(["tokens", "edges"]),
    }
    if answers:
        options |= rng.choice([{"generate": rng.randint(1, 3)}, {"answer": rng.choice(TEXTS[:5])}])
    else:
        aims = ["first", "last", 1] if decoder or not explains else ["first"]
        options["target"] = rng.choice(aims) if sometimes(0.6, not backwards) else "all"
        labels = ["mat", "sat", "purr", "Dogs bark"] if decoder else [0, 1, 2]
        for name, label in zip(("label", "versus"), rng.sample(labels, 2), strict=True):
            if sometimes(0.4, explains and not options["chat"]) and not options["chat"]:
                options[name] = label
        if sometimes(0.2) and not (options["chat"] or options.keys() & {"label", "versus"}):
            options["max_tokens"] = 5
    fitting = [
        name
        for name, score in SCORES.items()
        if score.weights in (None, weights)
        and not (score.needs_keys_first and backwards)
        and not score.needs_patches
        and (decoder or not score.needs_decoder)
    ]
    own = [name for name in fitting if SCORES[name].weights]
    options["scores"] = sorted({*own, *rng.sample(fitting, 2)})
    texts = rng.sample(TEXTS[:3], 1) + rng.sample(TEXTS[3:5], 1) + rng.sample(TEXTS[5:], 2)
    if sometimes(0.5):
        options["spans"] = "messages" if options["chat"] else "sentences"
    for name in ("start_token", "drop"):
        if options[name] in (False, "none") and sometimes(0.5):
            options[name] = None
    if sometimes(0.3):
        options["store"] = "heads"
    if sometimes(0.3, options["heads"] != "joint"):
        options["solver"] = "dinic"
        options["scores"] = [n for n in options["scores"] if not SCORES[n].needs_closest_flow]
    if "label" in options and options.get("target") != "first" and options.get("target") != 1:
        if decoder and sometimes(0.3):
            ids = dict(zip(("label", "versus"), rng.sample(range(5, 200), 2), strict=True))
            options |= {name: ids[name] for name in ids if name in options} | {"label_ids": True}
        elif sometimes(0.5):
            others = ["cat", "on"] if decoder else [0, 1, 2]
            options["label"] = [each for each in others if each != options.get("versus")][:2]
    store = rng.choice(["sqlite", "sqlite", "postgres"])
    if options["store"] == "tokens" and sometimes(0.4):
        options["store"] = "inputs"
    return model, options, texts, "files" if sometimes(0.15) else store


def conflicts(model, options):
    """Whether the manual says that these options are refused."""
    decoder, translator = MODELS[model]["task"] == CAUSAL, model == "translator"
    options = reference.with_defaults(options, decoder)
    weights, target, drop = options["weights"], options.get("target"), options["drop"]
    explains, answers = weights != "attention", target is None
    backwards = options["direction"] == "query-to-key"
    special_ends = {"first", "last"} if options["special_tokens"] and not decoder else set()
    special_ends |= {"first"} if options["start_token"] else set()
    return any(
        [
            options["start_token"] and not decoder,
            answers and not (decoder or translator),
            explains and translator and not answers,
            not explains and options.keys() & {"label", "versus"},
            backwards and (target != "all" or weights == "relevance"),
            options["residual"] and weights == "relevance",
            drop == "first" and target == "first",
            drop == "special" and target in special_ends,
            drop != "none" and explains and model == "classifier",
            options.get("solver") == "dinic" and options["heads"] == "joint",
        ]
    )


def select(db, query):
    return db.execute(query).fetchall()


@contextmanager
def connected(db, store):
    """A plain client. For files, DuckDB with a copy of each view, since there are many queries."""
    connect = {"sqlite": sqlite3.connect, "postgres": psycopg.connect}.get(store)
    with closing(connect(db) if connect else duckdb.connect()) as plain:
        for view in views.NAMES if store == "files" else ():
            plain.register(view, attnflow.sql(f"SELECT * FROM {view}", db))
        yield plain


def stored(db, run, index):
    """A sentence's numbers from the views, shaped as the reference gives them."""
    heads = select(db, f"SELECT DISTINCT head FROM head_flows WHERE run = '{run}' ORDER BY 1")

    def array(view, keys, value, where="TRUE"):
        this = f"run = '{run}' AND sentence = {index}"
        rows = select(db, f"SELECT {keys}, {value} FROM {view} WHERE {this} AND {where}")
        if not rows:
            return None
        *places, values = np.array(rows, float).T
        places = [each for each in places if not np.isnan(each).all()]  # A score with no target.
        if view != "layer_head_flows" and keys.startswith("head"):
            places[0] = np.searchsorted(np.ravel(heads), places[0])
        if "word_index" in keys:
            places[1] = np.unique(places[1], return_inverse=True)[1]
        return dict(
            zip(zip(*(each.astype(int) for each in places), strict=True), values, strict=True)
        )

    edge = "head, layer, query_position, key_position"
    found = {
        "max_flow": array("head_flows", "head", "max_flow"),
        "real_head_flow": array("layer_head_flows", "0, layer, head", "flow"),
        "probability": array("answer_tokens", "step", "probability"),
        "explained_score": array("sentences", "0", "explained_score"),
        **{n: array("token_flows", "head, level, position", n) for n in ("flow", "attention")},
        **{f"edge_{n}": array("edge_flows", edge, n) for n in ("flow", "attention")},
    }
    for name in ("flow_entropy", "attention_entropy", "flow_special_share"):
        found[name] = array("layer_flows", "head, layer", name)
    for method in SCORES:
        for name, view, keys in [
            ("score", "token_scores", "head, position, target"),
            ("word score", "word_scores", "head, word_index, target"),
            ("step score", "answer_scores", "head, step, position"),
        ]:
            found[f"{name} {method}"] = array(view, keys, "score", f"method = '{method}'")
    return found


def analysed(found):
    flows, words = found.flows, sorted({*found.word_indices} - {None})
    arrays = {
        "max_flow": found.max_flow,
        "real_head_flow": found.layer_head_flows and found.layer_head_flows.flow[None],
        "probability": found.answer_probabilities,
        "explained_score": found.explained_score,
        "flow": found.token_flows,
        "attention": found.token_attention,
        "edge_flow": found.edge_flows,
        "edge_attention": found.attention,
        "flow_entropy": flows.flow_entropy(),
        "attention_entropy": flows.attention_entropy(),
        "flow_special_share": flows.flow_special_share(),
    }
    for method, scores in found.scores.items():
        aimed = True if scores.targets is None else scores.targets[:, None]
        arrays[f"score {method}"] = np.where(aimed, scores.values, np.nan)
        arrays[f"word score {method}"] = np.where(aimed, found.word_scores[method], np.nan)[
            :, words
        ]
        arrays[f"step score {method}"] = found.answer_scores.get(method)
    return arrays


def assert_alike(found, expected, way):
    """The reference gives infinity for a sampled value, which must then equal `analyze`'s."""
    for name, right in expected.items():
        if (given := found[name]) is None and name.startswith(("edge_", "word ")):
            continue  # The run keeps no edges, or the text was cut before its first word's token.
        right = np.atleast_1d(right)
        if isinstance(given, dict) or given is None:
            cells, given = given or {}, np.full(right.shape, 0.0 if "edge_" in name else np.nan)
            for place, value in cells.items():
                given[place] = value
        given = np.reshape(given, right.shape)
        right = expected[name] = np.where(np.isinf(right), given, right)
        size = max(abs(np.nan_to_num(right)).max(initial=0), 1)
        np.testing.assert_allclose(given, right, rtol=0, atol=5e-4 * size, err_msg=f"{name}, {way}")
    assert [
        name
        for name, given in found.items()
        if name.startswith("s") and given is not None and name not in expected
    ] == []


def as_checked(expected, options, kept=True):
    """Without the numbers that Dinic's algorithm chooses freely, or that a run has not `kept`."""
    left_out = ["flow", "edge_flow", "flow_entropy", "flow_special_share"] * ("solver" in options)
    left_out += ["flow", "attention"] * (not kept)
    return {name: numbers for name, numbers in expected.items() if name not in left_out}


def assert_every_level_carries_the_flow(found):
    flows = np.atleast_1d(found["max_flow"])[:, None]
    totals = found["flow"].sum(-1)
    np.testing.assert_allclose(totals, np.broadcast_to(flows, totals.shape), 1e-4, 1e-5)
    assert (found["edge_flow"] <= found["edge_attention"] + 1e-5).all()


def assert_spans_are_sums(db, index, options):
    """The tokens' numbers have been checked, so they are the reference here."""
    this = f"run = 'batch' AND sentence = {index} GROUP BY 1, 2, 3 HAVING abs(sum(x)) > 1e-3"
    kinds = [("scores", "method", "score"), ("flows", "level", "flow")]
    for view, key, value in kinds[: 1 if options["store"] == "heads" else 2]:
        joined = f"(SELECT *, {value} AS x FROM token_{view} "
        joined += "JOIN tokens USING (run, sentence, position)) t"
        expected, found = (
            {
                row[:3]: row[3]
                for row in select(db, f"SELECT head, {key}, span, sum(x) FROM {rows} WHERE {this}")
            }
            for rows in (joined, f"(SELECT *, {value} AS x FROM span_{view}) t")
        )
        assert found == pytest.approx(expected, abs=1e-4)


def has_networks_of_spans(model, options):
    by_position = any(SCORES[name].needs_decoder for name in options["scores"])
    two_sided = model == "translator" and "target" not in options
    fits = options["weights"] in ("attention", "relevance") and not (by_position or two_sided)
    return fits and "spans" in options


def assert_networks_of_spans(db, text, index, options):
    """Their capacities are the tokens' sums, and the run `spans` has stored their flows."""
    tokens = attnflow.analyze(text, **options)
    pooled = attnflow.analyze(text, nodes="spans", **options)
    members = np.eye(len(tokens.spans))[tokens.encoding["span"]]
    np.testing.assert_allclose(pooled.attention, members.T @ tokens.attention @ members, atol=2e-3)
    if "relevance" in tokens.scores:
        np.testing.assert_allclose(
            *(x.span_scores["relevance"] for x in (pooled, tokens)), atol=2e-3
        )
    capacities = pooled.attention.mT if pooled.settings.keys_first else pooled.attention
    targets = (members.T @ tokens.encoding["target"]) > 0
    expected = {("head_flows", "max_flow", "head"): [lp_value(c, targets) for c in capacities]}
    if options["store"] != "heads" and "solver" not in options:
        levels = 1 if options["store"] == "inputs" else None
        expected["span_flows", "flow", "head, level, span"] = pooled.span_flows[:, :levels]
    for method, scores in pooled.span_scores.items():
        if scores.ndim == 2:
            expected[f"span_scores WHERE method = '{method}'", "score", "head, span"] = scores
    for (rows, value, order), right in expected.items():
        this = f"run = 'spans' AND sentence = {index} ORDER BY {order}"
        found = select(db, f"SELECT {value} FROM (SELECT * FROM {rows}) t WHERE {this}")
        size = max(np.nan_to_num(np.abs(right)).max(), 1)
        np.testing.assert_allclose(np.array(found, float).ravel(), np.ravel(right), 0, 2e-3 * size)


SEEDS = sorted({*DRAWS, *FOUND_A_FAULT, *WITH_RARE_OPTIONS})


def test_few_draws_are_refused_and_the_others_cover_every_way_to_store_and_solve():
    draws = [draw(random.Random(seed)) for seed in [*range(48), *WITH_RARE_OPTIONS]]
    usable = [each for each in draws if not conflicts(*each[:2])]
    assert len(usable) >= 0.9 * len(draws)
    assert {store for *_, store in usable} == {"sqlite", "postgres", "files"}
    assert {options["store"] for _, options, *_ in usable} == {"heads", "inputs", "tokens", "edges"}
    assert any("label_ids" in options for _, options, *_ in usable)
    assert any(isinstance(options.get("label"), list) for _, options, *_ in usable)
    assert sum("solver" in options for _, options, *_ in usable) >= 3
    assert sum(has_networks_of_spans(model, options) for model, options, *_ in usable) >= 3


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in SEEDS]
)
def test_a_draw_gives_the_references_numbers_in_every_way_unless_it_conflicts(
    seed, folders, request
):
    rng, db = random.Random(seed), "flows.db"
    name, options, texts, store = draw(rng)
    print(name, options, texts, store)
    options["model"] = folders[name]
    if conflicts(name, options):
        with pytest.raises((attnflow.SettingsError, attnflow.ModelError)) as refusal:
            attnflow.run(texts, db, **options)
        assert not Path(db).exists()
        with pytest.raises(refusal.type):
            attnflow.analyze(texts[0], **options)
        return
    if store == "postgres":
        db = request.getfixturevalue("postgres").new_database()
    shuffled = rng.sample([*texts, *TEXTS[-2:]], len(texts) + 2)
    attnflow.run(texts, db, name="batch", files="files" if store == "files" else None, **options)
    attnflow.run(texts, db, name="alone", batch_tokens=1, **options)
    attnflow.run(shuffled, db, name="shuffled", batch_tokens=rng.choice([24, 2048]), **options)
    if has_networks_of_spans(name, options):
        attnflow.run(texts, db, name="spans", nodes="spans", **options)
    with connected(db, store) as plain:
        for index, text in enumerate(texts):
            places = {"batch": index, "alone": index, "shuffled": shuffled.index(text)}
            assert_right(plain, name, options, text, places)
    if "spans" in options and "target" not in options:
        assert_context_field(db, store, texts[1], options)


def assert_context_field(db, store, text, options):
    """The text's first word is its context. That changes the spans, but not the answer."""
    rows = [dict(zip(("context", "question"), text.split(), strict=True))]
    options = options | {"prompt": "{context} {question}", "spans": "sentences"}
    files = "files" if store == "files" else None
    run = attnflow.run(rows, db, name="cited", context_field="context", files=files, **options)
    before = attnflow.load("batch", db).to_pandas("sentences").iloc[1]
    (after,) = run.to_pandas("sentences").itertuples()
    assert after.state == before.state
    if after.state == "done":
        assert after.answer_log_probability == pytest.approx(before.answer_log_probability, 1e-3)
        assert run.to_pandas("answer_spans").context_effect.abs().gt(0).all()
        found = run.analyze(0)
        cited = [
            source.text
            for head in found.heads * bool(found.answer_span_scores)
            for each in found.citations(head=head)
            for source in each.sources
        ]
        stored = attnflow.sql("SELECT text FROM citations WHERE run = 'cited'", db)["text"]
        assert stored.to_pylist() == cited and {*cited} <= {rows[0]["context"]}


def assert_right(db, model, options, text, places):
    """`places` has the text's index in each run."""
    errors = {
        select(db, f"SELECT error FROM sentences WHERE run = '{run}' AND sentence = {n}")[0][0]
        for run, n in places.items()
    }
    try:
        expected = as_checked(reference.expected(options["model"], text, options), options)
    except reference.Unusable:
        with pytest.raises(attnflow.SentenceError) as failure:
            attnflow.analyze(text, **options)
        (error,) = errors
        assert error in str(failure.value)
        return
    assert errors == {None}, text
    found = analysed(attnflow.analyze(text, **options))
    assert_alike(found, expected, f"{text!r} analysed")
    assert_every_level_carries_the_flow(found)
    expected = as_checked(expected, options, kept=options["store"] != "heads")
    if options["store"] == "inputs":
        expected |= {name: expected[name][:, :1] for name in {"flow", "attention"} & {*expected}}
    for run, n in places.items():
        assert_alike(stored(db, run, n), expected, f"{text!r} in the run {run}")
    if "spans" in options:
        assert_spans_are_sums(db, places["batch"], options)
    if has_networks_of_spans(model, options):
        assert_networks_of_spans(db, text, places["batch"], options)
