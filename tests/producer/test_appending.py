"""--append stores each record once: it neither repeats a file that has grown nor cuts a new one."""

import io
import random
import shutil
import sys
from pathlib import Path

import pytest

import attnflow
from attnflow import RunConflictError
from attnflow.api.launch import prepare
from attnflow.producer import ingest
from support.corpora import write_corpus
from support.results import select

MANY = [f"Line {n}" for n in range(12)]


def file(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write_corpus(Path(name), lines)


@pytest.fixture
def address(tmp_path):
    return str(tmp_path / "flows.db")


@pytest.fixture
def add(address, tiny):
    """Appends a corpus without solving it, and returns all the run's texts."""

    def to_run(corpus, db=address, dispatch=lambda: None, **options):
        options = {"model": tiny, "name": "all", "append": True, "heads": 0} | options
        with prepare(corpus, db, options, 100) as plan:
            plan.store(plan.open_run(lambda name: "a call"), dispatch)
        rows = select(db, "SELECT sentence, record, text FROM sentences ORDER BY 1")
        if "sample" not in options:
            assert [row[:2] for row in rows] == [(n, n) for n in range(len(rows))]
        return [row[2] for row in rows]

    return to_run


@pytest.mark.parametrize("way", ["same", "absolute", "inside", "dots", "link", "folder"])
@pytest.mark.slow
def test_a_grown_file_is_known_by_any_path(add, monkeypatch, way):
    add(file("data/a.txt", "One")), add(file("b.txt", "Two"))
    grown = file("data/a.txt", "One", "Three").absolute()
    Path("link.txt").symlink_to(grown)
    paths = {"same": "data/a.txt", "absolute": grown, "inside": "a.txt", "folder": "data"}
    paths |= {"dots": "data/../data/a.txt", "link": "link.txt"}
    if way == "inside":
        monkeypatch.chdir("data")
    assert add(paths[way]) == add(paths[way]) == ["One", "Two", "Three"]
    assert add(file(grown, "One", "Three", "One")) == ["One", "Two", "Three", "One"]


def test_both_databases_remember_where_a_file_was(add, db, monkeypatch):
    add(file("x/a.txt", "One"), db), add(file("b.txt", "Two"), db)
    monkeypatch.chdir("x")
    assert add(file("a.txt", "One", "Three"), db) == ["One", "Two", "Three"]
    assert select(db, "SELECT line FROM sentences ORDER BY sentence") == [(1,), (1,), (2,)]


@pytest.mark.parametrize("later", [["Yes.", "No."], ["Yes."]])
def test_a_new_file_may_begin_with_the_runs_last_sentences(add, caplog, later):
    add(file("a.txt", "Yes."))
    assert add(file("b.txt", *later)) == add("b.txt") == add("a.txt") == ["Yes.", *later]
    assert "same text as 1 new sentence" in caplog.text


def test_a_new_file_is_added_even_where_the_corpus_as_a_whole_looks_the_same(add):
    add([file("a.txt", "One"), file("b.txt", "Yes.")])
    assert add(["a.txt", file("c.txt", "Yes.")]) == ["One", "Yes.", "Yes."]


def test_one_relative_name_in_two_folders_is_two_files(add, monkeypatch):
    file("x/a.txt", "Yes."), file("y/a.txt", "Yes.", "No.")
    monkeypatch.chdir("x")
    add("a.txt")
    monkeypatch.chdir("../y")
    assert add("a.txt") == ["Yes.", "Yes.", "No."]


def test_a_folder_adds_its_new_files_and_the_new_lines_of_its_old_ones(add):
    file("all/b.txt", "B1"), file("all/d.txt", "D1", "D2")
    add("all")
    file("all/a.txt", "A1"), file("all/b.txt", "B1", "B2"), file("all/e.txt", "D1")
    assert add("all") == add("all", append=False) == ["B1", "D1", "D2", "A1", "B2", "D1"]
    assert len(add("all/b.txt")) == len(add("all/d.txt", limit=1)) == 6


def test_a_pilot_grows_after_another_file_was_appended(add):
    add(file("a.txt", "A1", "A2", "A3"), limit=1, append=False), add(file("b.txt", "B1"))
    assert add("a.txt", limit=2) == ["A1", "B1", "A2"]
    assert add("a.txt") == ["A1", "B1", "A2", "A3"]


@pytest.mark.parametrize("choice", ["skip", "keep"])
@pytest.mark.parametrize("case", ["copied", "renamed", "list", "earlier list", "long earlier list"])
def test_what_is_ambiguous_is_refused_until_overlap_settles_it(add, case, choice):
    first = {"copied": MANY, "long earlier list": MANY, "list": ["Yes."]}.get(case, ["Yes.", "No."])
    before, later = add(first if "list" in case else file("a.txt", *first)), [*first, "More"]
    if "earlier" in case:
        before = add(["Between"])
    if case == "renamed":
        Path("a.txt").unlink()
    corpus = later if "list" in case else file("b.txt", *later)
    with pytest.raises(RunConflictError, match=r"--overlap skip.*--overlap keep"):
        add(corpus)
    expected = before + (["More"] if choice == "skip" else later)
    assert add(corpus, overlap=choice) == add(corpus, overlap=choice) == add(corpus) == expected


@pytest.mark.parametrize("way", ["moved", "list", "stdin"])
def test_a_long_beginning_identifies_a_corpus_that_has_no_known_path(add, monkeypatch, caplog, way):
    add(file("b.txt", "Before")), add(file("a.txt", *MANY))
    moved = file("a.txt", *MANY, "More").rename("c.txt")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(moved.read_bytes())))
    corpus = {"moved": moved, "list": [*MANY, "More"], "stdin": "-"}[way]
    assert add(corpus) == ["Before", *MANY, "More"]
    assert "The first 12 sentences" in caplog.text


def test_a_copy_of_a_long_file_adds_nothing_and_says_so(add, caplog):
    add(file("a.txt", *MANY))
    assert add(shutil.copy("a.txt", "b.txt")) == MANY
    assert "already has exactly this corpus" in caplog.text
    assert add("b.txt", overlap="keep") == add("b.txt", overlap="keep") == MANY * 2


@pytest.mark.parametrize("way", ["absolute", "copy", "list"])
def test_an_edited_corpus_is_refused_under_any_name(add, way):
    add(file("a.txt", *MANY))
    edited = ["Mended", *MANY[1:]]
    path = file("b.txt" if way == "copy" else "a.txt", *edited).absolute()
    corpus = edited if way == "list" else path
    with pytest.raises(RunConflictError, match=r"already has sentences of a\.txt|/a\.txt"):
        add(corpus)
    assert add(corpus, overlap="keep") == MANY + edited


@pytest.mark.parametrize("size", [3, 30])
@pytest.mark.parametrize("name", ["a.csv", "b.csv"])
def test_the_same_texts_with_other_fields_are_repeats(add, name, size):
    texts = [f"Line {n}" for n in range(size + 3)]
    add(file("a.csv", "text,n", *(f"{text},1" for text in texts[:size])))
    file(name, "text,n,label", *(f"{text},1.0,x" for text in texts))
    with pytest.raises(RunConflictError, match=f"the text of {size} of the {size + 3} sentences"):
        add(name)
    assert add(name, overlap="skip") == add(name) == texts


@pytest.mark.parametrize("first", [15, 90])
def test_skip_leaves_out_a_partial_overlap_and_counts_it(add, caplog, first):
    texts = [f"Line {n}" for n in range(2 * first + 15)]
    add(file("a.txt", *texts[: first + 15]))
    with pytest.raises(RunConflictError, match="--overlap skip"):
        add(file("b.txt", *texts[first:]))
    assert add("b.txt", overlap="skip") == texts
    assert "same text as 15 new sentences. These repeats are left out" in caplog.text


def test_skip_leaves_out_a_text_only_as_often_as_the_run_has_it(add):
    add(file("a.txt", "Yes.", "No."))
    later = file("b.txt", "New", "Yes.", "Last", "Yes.")
    assert add(later, overlap="skip") == ["Yes.", "No.", "New", "Last", "Yes."]


def test_a_record_that_is_partly_skipped_keeps_a_number_of_its_own(add):
    add(["A"])
    options = {"text_field": ["x", "y"], "overlap": "skip"}
    assert add([{"x": "A", "y": "B"}], **options) == ["A", "B"]


def test_shards_may_share_scattered_sentences(add):
    shards = [
        [each for line in MANY for each in (line, f"{n} {line}", f"{line} {n}")] for n in "ab"
    ]
    add(file("a.txt", *shards[0]))
    assert add(file("b.txt", *shards[1])) == shards[0] + shards[1]


def test_a_sample_of_a_file_that_the_run_has_is_refused(add):
    add(file("a.txt", *MANY))
    with pytest.raises(RunConflictError, match=r"already has sentences of a\.txt"):
        add("a.txt", sample=3, seed=1)


def test_a_file_that_is_written_anew_is_added_with_a_note_and_may_grow(add, caplog):
    add(file("a.txt", "Old")), add(file("a.txt", "New"))
    assert "has other sentences from a.txt" in caplog.text
    assert add(file("a.txt", "New", "Old")) == ["Old", "New", "Old"]


def test_a_stopped_append_is_finished_before_its_file_adds_more(add, address, monkeypatch):
    monkeypatch.setattr(ingest, "_WINDOW_RECORDS", 2)
    add(file("a.txt", *MANY[:2])), add(file("b.txt", "Between"))
    with pytest.raises(ZeroDivisionError):
        add(file("a.txt", *MANY[:7]), dispatch=lambda: 1 / 0)
    with pytest.raises(RunConflictError, match="--limit 7"):
        add(file("a.txt", *MANY))
    with pytest.raises(RunConflictError, match=r"not finished storing a\.txt"):
        add("a.txt", limit=5)
    assert add("a.txt", limit=7) == [*MANY[:2], "Between", *MANY[2:7]]
    assert add("a.txt") == [*MANY[:2], "Between", *MANY[2:]]
    assert attnflow.load("all", address).status().state != "reading"


@pytest.mark.parametrize("seed", range(4))
def test_files_that_grow_in_any_order_are_each_stored_once(add, seed):
    rng, lines, expected = random.Random(seed), {"a.txt": [], "b.txt": [], "c.txt": []}, []
    for _ in range(10):
        names = rng.sample(sorted(lines), rng.randint(1, 3))
        for name in names:
            more = rng.choices(["Yes.", "No."], k=rng.randint(not lines[name], 2))
            lines[name] += more
            expected += more
            file(name, *lines[name])
        assert add([rng.choice([Path(name), Path(name).absolute()]) for name in names]) == expected


def test_the_command_line_takes_overlap_only_with_append(cli, tiny):
    command = ["run", file("a.txt", "Hi"), "--model", tiny, "--name", "all", "--overlap", "keep"]
    assert "give --append too" in cli(*command).err
    assert cli(*command, "--append").status == 0
