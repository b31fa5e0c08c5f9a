"""`attnflow circuit`: its halves, its stored results, resuming, and what it shows."""

import json
import re

import pytest

import attnflow
from attnflow.api.experiment import Experiment
from attnflow.db.schema.views.experiments import VIEWS
from attnflow.workers.kinds import circuit as kind
from support.corpora import contrasted
from support.explorer import Site, assert_sql_gives
from support.results import assert_same_rows, select

ROWS, SIZES = contrasted(12), (8, 30, 120)
CIRCUIT_VIEWS = [name for name in VIEWS if name.startswith("circuit")]
FIELD = ("--counterfactual-field", "other")


@pytest.fixture
def run(writer):
    return attnflow.run(ROWS, model=writer, preset="explain", name="cats")


@pytest.fixture
def reference(writer):
    run = attnflow.run(ROWS, "reference.db", model=writer, preset="explain", name="cats")
    run.circuit("other", edges=SIZES)
    return run


def test_the_command_states_its_cost_and_prints_what_the_views_hold(db, writer, cli):
    attnflow.run(contrasted(40), db, model=writer, preset="explain", name="cats")
    status, out, err = cli("circuit", "cats", *FIELD, "--edges", "262, 8,30", "--db", db)
    assert status == 0 and re.search(r"has 262 edges\. .* 20 sentences to find .* 20 to test", err)
    stored = select(db, "SELECT n_edges, faithfulness FROM circuits ORDER BY 1")
    for size, faithfulness in stored:
        assert re.search(rf"^ *{size} +{faithfulness:.2f} ", out, re.MULTILINE)
    by_size = "SELECT n_edges, count(*) FROM circuit_edges GROUP BY 1 ORDER BY 1"
    assert select(db, by_size) == [(8, 8), (30, 22), (262, 232)]

    _, out, err = cli("circuit", "cats", *FIELD, "--edges", "8,30,262", "--json", "--db", db)
    found = json.loads(out)
    assert "forward passes" not in err and len(found["edges"]) == 262
    assert [(row["n_edges"], row["faithfulness"]) for row in found["circuits"]] == stored
    assert found["recommended"] == min(size for size, value in stored if abs(value - 1) <= 0.1)
    attnflow.load("cats", db).export("copy.db")
    assert_same_rows(attnflow.load("cats", "copy.db"), attnflow.load("cats", db), CIRCUIT_VIEWS)


def test_held_out_sentences_have_no_say_in_the_edges(run, reference, monkeypatch):
    held_out, on_model = reference.to_pandas("circuit_sentences").held_out, kind.on_model
    seen = {}

    def noting(model, child, batch):
        seen.setdefault(child.options["round"], set()).update(batch.sentences)
        return on_model(model, child, batch)

    monkeypatch.setattr(kind, "on_model", noting)
    run.circuit("other", edges=SIZES)
    first, *pruning, test, last = seen.values()
    assert len(first) == 12 and test == last == {*held_out[held_out].index}
    assert len(pruning) > 5 and all(each == first - last for each in pruning)


def test_copies_and_mirror_images_stay_in_one_half(writer):
    mirrored = [{"text": row["other"], "other": row["text"]} for row in ROWS]
    varied = [row | {"other": row["other"].replace("The mat", "The sat")} for row in ROWS]
    run = attnflow.run(ROWS + varied + mirrored, model=writer)
    run.circuit("other", edges=200)
    halves = run.to_pandas("circuit_sentences").held_out.to_numpy().reshape(3, 12)
    assert (halves == halves[0]).all() and halves[0].sum() == 6


def test_a_search_that_is_stopped_within_a_round_resumes_to_the_same_rows(
    run, reference, monkeypatch, caplog, cli
):
    write, calls = kind.write, []

    def twice_then_stop(database, child, connection, results):
        calls.append(child.options["round"])
        if calls.count(3) == 4 and calls[-1] == 3:
            raise KeyboardInterrupt
        for _ in range(2):  # As when two commands work on one search.
            write(database, child, connection, results)

    monkeypatch.setattr(kind, "_BATCH_TOKENS", 1)
    monkeypatch.setattr(kind, "write", twice_then_stop)
    with pytest.raises(KeyboardInterrupt):
        run.circuit("other", edges=SIZES)
    assert run.to_pandas("circuits").empty and "is at round 3" in caplog.text
    assert "is at round 3" in cli("status", "cats").out
    assert "is at round 3" in Site("attnflow.db").page("run?run=cats").cautions[0]
    calls[:] = [3] * 4
    run.circuit("other", edges=SIZES)
    assert calls[4] == 3 and calls.count(3) < 4 + 6
    assert_same_rows(run, reference, CIRCUIT_VIEWS)


def test_other_options_need_replace_and_a_refused_replace_loses_nothing(run):
    before = run.circuit("other", edges=SIZES).to_dict()
    for changed in ({"edges": 8}, {"edges": SIZES, "seed": 1}, {"edges": SIZES, "sample": 4}):
        with pytest.raises(attnflow.RunConflictError, match="--edges 8,30,120 --seed 0; use"):
            run.circuit("other", **changed)
    with pytest.raises(attnflow.SentenceError, match=r"its typo is missing. In this run.*other"):
        run.circuit("typo", replace=True)
    assert run.circuit("Other", edges=SIZES).to_dict() == before
    assert run.circuit("other", sample=4, replace=True).sizes[0].n_sentences == 2
    assert [len(run.to_pandas(view)) for view in CIRCUIT_VIEWS[:4]] == [4, 256, 4, 8]
    run.delete()
    assert select("attnflow.db", "SELECT count(*) FROM attnflow_searches") == [(0,)]


def test_a_search_that_is_replaced_meanwhile_adds_nothing_to_the_new_one(
    run, reference, monkeypatch
):
    run_here, old_rounds = Experiment._run_here, []

    def replacing_in_round_2(experiment, work):
        if work.options["round"] == 2:
            if experiment.request.seed == 0:
                raise KeyboardInterrupt
            with pytest.raises(KeyboardInterrupt):  # The new search stops at the same round.
                run.circuit("other", edges=SIZES, replace=True)
            old_rounds.append(work)
        return run_here(experiment, work)

    with monkeypatch.context() as patch, pytest.raises(attnflow.RunConflictError):
        patch.setattr(Experiment, "_run_here", replacing_in_round_2)
        run.circuit("other", edges=SIZES, seed=3)
    run.circuit("other", edges=SIZES)
    assert len(old_rounds) == 1
    assert_same_rows(run, reference, CIRCUIT_VIEWS)


def test_a_search_that_began_while_the_model_loaded_is_not_dropped(run, reference, monkeypatch):
    model_for = Experiment._model_for

    def after_another_command(experiment, planned):
        monkeypatch.setattr(Experiment, "_model_for", model_for)
        run.circuit("other", edges=SIZES)
        return model_for(experiment, planned)

    monkeypatch.setattr(Experiment, "_model_for", after_another_command)
    with pytest.raises(attnflow.RunConflictError):
        run.circuit("other", edges=5)
    assert_same_rows(run, reference, CIRCUIT_VIEWS)


def test_a_sentence_that_fails_is_left_out_for_good_and_named(writer, monkeypatch, cli):
    odd = [{"text": "The cat", "other": "The cat"}, {"text": "The cat", "other": "The"}]
    run, on_model = attnflow.run(ROWS + odd, model=writer, name="cats"), kind.on_model

    def failing(model, child, batch):
        if child.options["round"] > 0 and {0, 1, 2} & {*batch.sentences}:
            raise attnflow.SentenceError("it is unlucky")
        return on_model(model, child, batch)

    monkeypatch.setattr(kind, "on_model", failing)
    assert [*run.circuit("other", edges=100).failures] == [0, 1, 2, 12, 13]
    monkeypatch.setattr(kind, "on_model", on_model)
    status, _, err = cli("circuit", "cats", *FIELD, "--edges", 100)
    assert status == 3 and err.count("is left out") == 5 and "is the same text" in err
    assert sum(map(int, re.search(r"found on (\d+) .* on (\d+) other", err).groups())) == 9


@pytest.mark.parametrize("failing_round", [0, 3, 11])
def test_if_a_whole_half_fails_nothing_is_lost(run, reference, monkeypatch, failing_round):
    on_model, rounds = kind.on_model, []

    def failing_at_first(model, child, batch):
        rounds.append(child.options["round"])
        if rounds[-1] == failing_round and is_short:
            raise attnflow.SentenceError("memory is short")
        return on_model(model, child, batch)

    monkeypatch.setattr(kind, "on_model", failing_at_first)
    is_short = True
    with pytest.raises(attnflow.SentenceError, match=r"is short .* The finished rounds are stored"):
        run.circuit("other", edges=SIZES)
    is_short, rounds[:] = False, []
    assert run.circuit("other", edges=SIZES).failures == {}
    assert (rounds[0], rounds[-1]) == (failing_round, 12)
    assert_same_rows(run, reference, CIRCUIT_VIEWS)


def test_a_circuit_of_ones_own_is_measured_on_new_sentences_and_told_its_idle_edges(writer, caplog):
    mirrored = [{"text": row["other"], "other": row["text"]} for row in ROWS]
    run = attnflow.run(ROWS + mirrored, model=writer)
    run.circuit("other", edges=200, sample=6)
    finding = {n % 12 for n in run.to_pandas("circuit_sentences").query("not held_out").sentence}
    found = run.measure_circuit("other", [("0.1", "2.2", "q"), ("2.2", "logits")])
    assert found.n_sentences == 24 - 2 * len(finding) < 24
    assert "of no effect: 2 of 2 edges" in caplog.text


def test_copies_do_not_narrow_a_paths_interval_nor_unchanged_texts_dilute_it(writer, caplog):
    unchanged = [{"text": "The cat", "other": "The cat"}]
    once, twice = (
        attnflow.run(rows, model=writer).patch_path("other", "mlp 0", "logits")
        for rows in (ROWS, ROWS * 2 + unchanged)
    )
    assert [twice.mean, *twice.interval] == pytest.approx([once.mean, *once.interval], abs=1e-5)
    assert "sentence 24: its counterfactual is the same text" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edges": 263}, "at most 262"),
        ({"edges": "8,,9"}, "--edges is a whole number"),
        ({"edges": "1,000"}, "none within"),
        ({"edges": 0.01}, "--edges is a whole number"),
        ({"edges": range(1, 99)}, "to 50 sizes"),
        ({"sample": 1}, "--sample is a whole number from 2"),
    ],
)
def test_bad_options_are_refused(run, options, cause):
    with pytest.raises(attnflow.SettingsError, match=cause):
        run.circuit("other", **options)


def test_one_text_is_too_few(writer):
    with pytest.raises(attnflow.SentenceError, match=r"two unrelated .* is the same text"):
        attnflow.run([*ROWS[:1] * 3, {"text": "Hi", "other": "Hi"}], model=writer).circuit("other")


def test_pages_draw_the_circuit_and_a_head_leads_to_its_sentences_and_patches(db, writer):
    run = attnflow.run(ROWS, db, model=writer, preset="explain", name="cats")
    found, site = run.circuit("other", edges=(8, 200)), Site(db)
    assert "attnflow patch" in site.sections("run?run=cats&circuit=200")["circuit-parts"].note
    run.patch("other", exact=12)
    sections = site.sections("run?run=cats&circuit=200")
    assert [*sections][:3] == ["circuits", "circuit", "circuit-parts"]
    assert_sql_gives(db, sections["circuits"], 5), assert_sql_gives(db, sections["circuit"])
    assert "The leading 128 of 200 edges" in (drawn := sections["circuit"].svg())
    assert any(f">{part}<" in drawn for part, *_ in sections["circuit-parts"].rows)
    parts = sections["circuit-parts"]
    for (_, effect, _, _, fall), links in zip(parts.rows, parts.links, strict=True):
        for column, link, mean in (("effect", "part", effect), ("patch", "patched", fall)):
            listed = site.sections(links[link])["sentences"]
            values = [row[listed.columns.index(column)] for row in listed.rows]
            values = [value for value in values if value is not None]
            assert sum(values) / len(values) == pytest.approx(mean, abs=1e-5)
            assert values == sorted(values, reverse=mean >= 0)
    sentence = run.to_pandas("circuit_tests").sentence[0]
    assert len(site.sections(f"sentence?run=cats&sentence={sentence}")["circuits"].rows) == 2
    assert site.crawl("run?run=cats") > 10
    run.report("report.html"), run.report("circuit.pdf", section="circuit-8")
    assert found._repr_html_().count("<svg") == 2
    assert "Only 6 sentences tested" in site.page("run?run=cats").cautions[0]


def test_labels_that_the_model_gets_right_are_still_called_labels(run, writer):
    predicted = run.to_pandas("sentences").prediction
    rows = [row | {"gold": label} for row, label in zip(ROWS, predicted, strict=True)]
    labelled = attnflow.run(rows, model=writer, preset="explain", label_field="gold")
    assert "own prediction" in run.patch("other", exact=0, sample=1).score_name
    assert "own prediction" not in labelled.patch("other", exact=0, sample=1).score_name
