"""Options in combination, drawn at random, against a slow reference.

A draw is refused before any work, or gives every sentence the reference's numbers: alone, in a
batch, in a shuffled corpus, and through `analyze`. Add each new option to `draw`.

    DRAWS=0:3000 pytest tests/test_combinations.py    # a long search
"""

import functools
import os
import random
import sqlite3
from pathlib import Path

import numpy as np
import pytest

import attnflow
from attnflow.attention import sources
from attnflow.attention.sources import CheckpointKey
from attnflow.attention.tokenizing import tokenizer
from attnflow.core.options.scores import SCORES
from support import reference
from support.models import TEMPLATE, enlarge_logits, save_model, unsettle

DRAWS = range(*map(int, os.environ.get("DRAWS", "0:48").split(":")))
FOUND_A_FAULT = [196, 228, 710]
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
        and (decoder or not score.needs_decoder)
    ]
    own = [name for name in fitting if SCORES[name].weights]
    options["scores"] = sorted({*own, *rng.sample(fitting, 2)})
    texts = rng.sample(TEXTS[:3], 1) + rng.sample(TEXTS[3:5], 1) + rng.sample(TEXTS[5:], 2)
    if sometimes(0.5):
        options["spans"] = "messages" if options["chat"] else "sentences"
    return model, options, texts


def select(db, query):
    return db.execute(query).fetchall()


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


def assert_spans_are_sums(db, text, index, options):
    """The tokens' numbers have been checked, so they are the reference here."""
    this = f"run = 'batch' AND sentence = {index} GROUP BY 1, 2, 3 HAVING abs(sum(x)) > 1e-3"
    for view, key, value in (("flows", "level", "flow"), ("scores", "method", "score")):
        joined = f"(SELECT *, {value} AS x FROM token_{view} "
        joined += "JOIN tokens USING (run, sentence, position))"
        expected, found = (
            {
                row[:3]: row[3]
                for row in select(db, f"SELECT head, {key}, span, sum(x) FROM {rows} WHERE {this}")
            }
            for rows in (joined, f"(SELECT *, {value} AS x FROM span_{view})")
        )
        assert found == pytest.approx(expected, abs=1e-4)
    tokens = attnflow.analyze(text, **options)
    try:
        pooled = attnflow.analyze(text, nodes="spans", **options)
    except attnflow.SettingsError:
        return
    members = np.eye(len(tokens.spans))[tokens.encoding["span"]]
    np.testing.assert_allclose(pooled.attention, members.T @ tokens.attention @ members, atol=2e-3)
    if "relevance" in tokens.scores:
        np.testing.assert_allclose(
            *(x.span_scores["relevance"] for x in (pooled, tokens)), atol=2e-3
        )


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n >= 8))
        for n in sorted({*DRAWS, *FOUND_A_FAULT})
    ],
)
def test_a_draw_is_refused_or_gives_the_references_numbers_in_every_way(seed, folders):
    rng, db = random.Random(seed), "flows.db"
    name, options, texts = draw(rng)
    print(name, options, texts)
    options["model"] = folders[name]
    try:
        attnflow.run(texts, db, name="batch", **options)
    except (attnflow.SettingsError, attnflow.ModelError) as refusal:
        assert not Path(db).exists()
        with pytest.raises(type(refusal)):
            attnflow.analyze(texts[0], **options)
        return
    shuffled = rng.sample([*texts, *TEXTS[-2:]], len(texts) + 2)
    attnflow.run(texts, db, name="alone", batch_tokens=1, **options)
    attnflow.run(shuffled, db, name="shuffled", batch_tokens=rng.choice([24, 2048]), **options)
    db = sqlite3.connect(db)
    for index, text in enumerate(texts):
        places = {"batch": index, "alone": index, "shuffled": shuffled.index(text)}
        errors = {
            select(db, f"SELECT error FROM sentences WHERE run = '{run}' AND sentence = {n}")[0][0]
            for run, n in places.items()
        }
        try:
            expected = reference.expected(folders[name], text, options)
        except reference.Unusable:
            with pytest.raises(attnflow.SentenceError) as failure:
                attnflow.analyze(text, **options)
            (error,) = errors
            assert error in str(failure.value)
            continue
        assert errors == {None}, text
        assert_alike(analysed(attnflow.analyze(text, **options)), expected, f"{text!r} analysed")
        for run, n in places.items():
            assert_alike(stored(db, run, n), expected, f"{text!r} in the run {run}")
        if "spans" in options:
            assert_spans_are_sums(db, text, index, options)
