"""Options in combination, drawn at random, against a slow reference.

A draw gives every sentence the reference's numbers: alone, in a batch, in a shuffled corpus, and
through `analyze`. Only one whose options conflict is refused instead, and before any work. Add each
new option to the draws in `support/draws.py`.

    DRAWS=0:3000 IMAGE_DRAWS=0:300 pytest tests/test_combinations.py    # a long search
"""

import functools
import os
import random
from pathlib import Path

import numpy as np
import pytest

import attnflow
from attnflow.attention import sources
from attnflow.attention.sources import CheckpointKey
from attnflow.attention.tokenizing import tokenizer
from support import reference, reference_images
from support.draws import (
    CAUSAL,
    MODELS,
    TEXTS,
    conflicts,
    draw,
    draw_with_images,
    has_networks_of_spans,
)
from support.images import photo
from support.models import TEMPLATE, save_model, unsettle
from support.numbers import analysed, connected, select, stored
from support.oracles import lp_value

DRAWS = range(*map(int, os.environ.get("DRAWS", "0:48").split(":")))
IMAGE_DRAWS = range(*map(int, os.environ.get("IMAGE_DRAWS", "0:10").split(":")))
FOUND_A_FAULT = [196, 228, 710]
WITH_RARE_OPTIONS = [88, 112]  # A token id as the label, and a set of words against a word.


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
        expected = reference.expected(options["model"], text, options)
    except reference.Unusable:
        with pytest.raises(attnflow.SentenceError) as failure:
            attnflow.analyze(text, **options)
        (error,) = errors
        assert error in str(failure.value)
        return
    assert errors == {None}, text
    assert_every_way(db, expected, attnflow.analyze(text, **options), options, places)
    if "spans" in options:
        assert_spans_are_sums(db, places["batch"], options)
    if has_networks_of_spans(model, options):
        assert_networks_of_spans(db, text, places["batch"], options)


def assert_every_way(db, expected, analysis, options, places):
    expected, found = as_checked(expected, options), analysed(analysis)
    assert_alike(found, expected, f"{analysis.text!r} analysed")
    assert_every_level_carries_the_flow(found)
    expected = as_checked(expected, options, kept=options["store"] != "heads")
    if options["store"] == "inputs":
        expected |= {name: expected[name][:, :1] for name in {"flow", "attention"} & {*expected}}
    for run, n in places.items():
        assert_alike(stored(db, run, n), expected, f"{analysis.text!r} in the run {run}")


@pytest.mark.parametrize("model", ["vit", "llava"])
def test_the_draws_with_images_cover_every_weighting_and_store(model):
    draws = [draw_with_images(random.Random(seed), model) for seed in range(10)]
    assert {store for _, store in draws} == {"sqlite", "postgres", "files"}
    assert len({options["weights"] for options, _ in draws}) == {"vit": 4, "llava": 2}[model]
    assert {options["heads"] for options, _ in draws} == {"each", "mean", "joint", "1"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", IMAGE_DRAWS)
@pytest.mark.parametrize("model", ["vit", "llava"])
def test_a_draw_with_images_gives_the_references_numbers_in_every_way(model, seed, seeing, request):
    options, store = draw_with_images(random.Random(seed), model)
    print(options, store)
    options["model"], db = seeing(model), "flows.db"
    if store == "postgres":
        db = request.getfixturevalue("postgres").new_database()
    rows = [{"image": photo(n, size)} for n, size in enumerate([(60, 44), (30, 70), (32, 32)])]
    if model == "llava":
        rows = [row | {"text": text} for row, text in zip(rows, TEXTS[4:7], strict=True)]
    files = "files" if store == "files" else None
    attnflow.run(rows[:2], db, name="batch", files=files, **options)
    attnflow.run(rows[:2], db, name="alone", batch_tokens=1, **options)
    attnflow.run(rows[::-1], db, name="shuffled", **options)
    with connected(db, store) as plain:
        for index, row in enumerate(rows[:2]):
            places = {"batch": index, "alone": index, "shuffled": 2 - index}
            expected = reference_images.expected(**row, options=options)
            analysis = attnflow.analyze(**row, **options)
            assert_every_way(plain, expected, analysis, options, places)
            assert_maps_are_stored(plain, analysis, places)
            if "spans" in options:
                assert_spans_are_sums(plain, index, options)


def assert_maps_are_stored(db, analysis, places):
    for run, n in places.items():
        for view, maps, order in [
            ("image_scores", analysis.image_scores, "head, cell"),
            ("answer_image_scores", analysis.answer_image_scores, "answer_word_index, cell"),
        ]:
            rows = f"FROM {view} WHERE run = '{run}' AND sentence = {n}"
            assert {row[0] for row in select(db, f"SELECT method {rows}")} == {*maps}
            for method, right in maps.items():
                found = select(db, f"SELECT score {rows} AND method = '{method}' ORDER BY {order}")
                size = max(np.nanmax(abs(right)), 1)
                np.testing.assert_allclose(np.ravel(found), right[~np.isnan(right)], 0, 5e-4 * size)
