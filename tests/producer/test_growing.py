import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import attnflow
from attnflow.api.launch import prepare, preview
from attnflow.producer import ingest
from support.corpora import sentences, write_corpus
from support.models import TEXTS
from support.results import assert_same_rows, select


@pytest.fixture
def add(db, tiny):
    def to_run(corpus, **options):
        rows = attnflow.run(corpus, db, model=tiny, name="grown", **options).to_pandas("sentences")
        assert rows.sentence.tolist() == rows.record.tolist() == list(range(len(rows)))
        assert set(rows.state) == {"done"}
        return rows.text.tolist()

    return to_run


def test_several_producers_fill_one_run_and_a_stopped_one_keeps_its_room(db, tiny, monkeypatch):
    monkeypatch.setattr(ingest, "_WINDOW_RECORDS", 3)
    shards = [[f"Shard {shard}, line {n}" for n in range(7 + shard)] for shard in range(4)]

    def produce(shard, dispatch=lambda: None):
        options = {"model": tiny, "name": "all", "append": True, "heads": 0}
        with prepare(shard, db, options, 100) as plan:
            plan.store(plan.open_run(lambda name: "a call"), dispatch)

    with pytest.raises(ZeroDivisionError):
        produce(shards[0], lambda: 1 / 0)
    abreast = Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda shard: produce(shard, lambda: abreast.wait(60)),
                [shards[1], shards[2], shards[2]],
            )
        )
    run = attnflow.load("all", db)
    assert (run.status().state, run.status().total, len(run.to_pandas("sentences"))) == (
        "reading",
        20,
        20,
    )
    produce(shards[3]), produce(shards[0])
    attnflow.run(shards[0], db, model=tiny, name="all", heads=0)
    stored = run.to_pandas("sentences")
    assert run.status().state == "done" and stored.sentence.tolist() == stored.record.tolist() == [
        *range(34)
    ]
    assert stored.text.tolist() in (
        [*shards[0], *shards[a], *shards[b], *shards[3]] for a, b in ((1, 2), (2, 1))
    )


def test_append_keeps_indices_and_the_same_command_again_adds_nothing(add, db, tiny):
    assert add(TEXTS[:2], append=True) == TEXTS[:2]
    assert (
        add(iter(TEXTS[2:4]), append=True)
        == add(TEXTS[2:4], append=True)
        == add(TEXTS[:2])
        == TEXTS[:4]
    )
    assert add(TEXTS[2:5], append=True) == TEXTS[:5]
    assert add(TEXTS, append=True) == TEXTS
    assert_same_rows(attnflow.load("grown", db), attnflow.run(TEXTS, "whole.db", model=tiny))
    assert add([TEXTS[0]], append=True) == [*TEXTS, TEXTS[0]]
    assert select(db, "SELECT state FROM runs") == [("done",)]


def test_a_pilot_grows_into_the_whole_run(add):
    assert add(TEXTS, limit=2) == TEXTS[:2]
    with pytest.raises(attnflow.RunConflictError, match="--append"):
        add(TEXTS)
    assert add(TEXTS, append=True) == TEXTS


@pytest.mark.parametrize(
    ("pilot", "later"), [({"sample": 2, "seed": 1}, TEXTS), ({}, ["Mended", *TEXTS[1:], "New"])]
)
def test_append_refuses_to_repeat_a_file_that_was_sampled_or_edited(tiny, pilot, later):
    first = attnflow.run(write_corpus(Path("a.txt"), TEXTS), model=tiny, name="mine", **pilot)
    before = first.status()
    with pytest.raises(attnflow.RunConflictError, match=r"already has sentences of a\.txt"):
        attnflow.run(write_corpus(Path("a.txt"), later), model=tiny, name="mine", append=True)
    assert first.status() == before
    again = attnflow.run(
        write_corpus(Path("a.txt"), ["All", "new"]), model=tiny, name="mine", append=True
    )
    assert again.status().done == before.done + 2


def test_an_interrupted_first_corpus_must_be_finished_before_an_append(add, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(ingest.store, "end_part")
        add(TEXTS[:2])
    with pytest.raises(attnflow.RunConflictError, match="repeat that command"):
        add(TEXTS[4:], append=True)
    add(TEXTS[:2])
    assert add(TEXTS[2:4], append=True) == TEXTS[:4]


def test_broken_records_are_stored_as_failed_and_sql_groups_by_label(cli, db, tiny):
    lines = [
        '{"text": "Hi", "label": "a"}',
        "{oops",
        r'{"text": "\ud800\u0000"}',
        '{"text": "Hi", "label": "a"}',
    ]
    assert cli("run", write_corpus(Path("a.jsonl"), lines), "--model", tiny, "--db", db).status == 3
    assert select(db, "SELECT source, line FROM sentences WHERE state = 'failed' ORDER BY 2") == [
        ("a.jsonl", 2),
        ("a.jsonl", 3),
    ]
    by_label = (
        "SELECT meta ->> 'label', count(*) FROM sentences JOIN head_flows USING (run, "
        "sentence) GROUP BY 1"
    )
    assert select(db, by_label) == [("a", 8)]


def test_a_dry_run_shows_the_reading_and_stores_nothing(cli, tiny):
    write_corpus(
        Path("a.csv"), ["id,text,label", "007,Dogs bark!,x", "8,,y", "9,The cat sat on the mat.,z"]
    )
    status, out, _ = cli("run", "a.csv", "--model", tiny, "--dry-run", "--max-tokens", 8)
    assert (status, [path.name for path in Path().iterdir()]) == (0, ["a.csv"])
    for part in (
        "007",
        "[CLS] Dogs bark ! [SEP]",
        '{"label":"x"}',
        "3 sentences: 1 would be truncated, 1 would fail",
        "8 tokens (a.csv, line 4)",
        "on disk",
    ):
        assert part in out


@pytest.mark.parametrize("store", ["heads", "tokens", "edges"])
def test_the_dry_runs_estimate_of_disk_is_near_the_truth(db, tiny, store):
    def size():
        if "://" in db:
            return select(
                db,
                "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' "
                "AND relname LIKE 'attnflow%'",
            )[0][0]
        return Path(db).stat().st_size

    attnflow.run(["Hi"], db, model=tiny, store=store)
    corpus, before = sentences(150 if store == "edges" else 600), size()
    attnflow.run(corpus, db, model=tiny, store=store)
    assert preview(corpus, db, model=tiny, store=store).disk_bytes == pytest.approx(
        float(size() - before), rel=0.3
    )


def test_a_sentence_too_large_for_the_budget_fails_alone(tiny):
    run = attnflow.run(["Hi", "cat " * 50, "Dogs bark!"], model=tiny, tensor_budget="50KB")
    assert [(f.sentence, "--tensor-budget" in f.error) for f in run.status().failures] == [
        (1, True)
    ]
    assert run.retry(tensor_budget="1MB") == 1
    assert attnflow.run(["Hi", "cat " * 50, "Dogs bark!"], model=tiny).status().done == 3


def test_a_run_that_would_outgrow_its_indices_is_refused(add, monkeypatch):
    monkeypatch.setattr(ingest, "MOST_SENTENCES", 4)
    assert add(TEXTS[:4]) == TEXTS[:4]
    with pytest.raises(attnflow.RunConflictError, match="at most 4 sentences"):
        add(TEXTS[4:], append=True)


def test_producers_that_overlap_leave_garbage_collection_as_they_found_it():
    usual = gc.get_threshold()
    first, second = ingest.rare_collections(), ingest.rare_collections()
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold() != usual
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual


def test_a_preview_counts_and_shows_the_records(tiny):
    found = preview(["Dogs bark!", "Hi"], model=tiny, name="mine")
    assert (found.name, found.total, found.failed, found.truncated) == ("mine", 2, 0, 0)
    assert found.disk_bytes > 0 and (found.longest_tokens, found.failures) == (5, [])
    assert found.first[0][0].text == found.longest.text and found.first[0][1][1] == "Dogs"
