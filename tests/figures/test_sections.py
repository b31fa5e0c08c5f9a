"""What a report begins with, and one of its sections as a file."""

import csv
import re
from pathlib import Path

import pytest
from PIL import Image

import attnflow
from support.corpora import sentences, write_corpus
from support.explorer import Site
from support.models import TEXTS

PAIRS = [
    {"text": "The cat sat", "other": "The mat sat"},
    {"text": "The mat sat on", "other": "The cat sat on"},
    {"text": "The cat sat on the", "other": "The mat sat on the"},
]


def leading(name):
    """The overview's sections, up to those that are folded away."""
    (_, first), (is_minor, _), *_ = Site("attnflow.db").page(f"run?run={name}").groups
    assert is_minor
    return [section.name for section in first]


def test_an_overview_and_show_begin_with_what_the_run_was_for(cli, reviewer, writer):
    said = cli(
        "run", write_corpus(Path("a.txt"), TEXTS), "--model", reviewer, "--name", "plain"
    ).err
    assert "--preset explain" in said and leading("plain") == ["layers", "heads"]
    attnflow.run(TEXTS, model=reviewer, name="words", preset="explain", label="good")
    assert leading("words") == ["label-0", "against", "explanations"]
    attnflow.run(TEXTS, model=reviewer, name="rollout", preset="gradient")
    assert leading("rollout") == ["words"]
    run = attnflow.run(PAIRS, model=writer, name="heads", preset="explain")
    shown = cli("show", "--run", "heads", "--sentence", 1).out
    assert shown.count("relevance-flow") == 1 and "--json also has relevance-flow" in shown
    run.knockout(heads="1.2")
    assert leading("heads")[0] == "knockouts"
    run.patch("other", exact=2)
    assert leading("heads")[0] == "patches"
    exact = (
        run.to_pandas("patches").query("sentence == 1 and part == 'head'").dropna(subset="exact")
    )
    best = exact.loc[exact.exact.abs().idxmax()]
    shown = cli("show", "--run", "heads", "--sentence", 1).out
    assert re.search(r"head (\d)\.(\d) +(\S+)", shown).groups() == (
        str(best.layer),
        str(int(best["head"])),
        f"{best.exact:.4g}",
    )
    assert shown.index("matter most") < shown.index("Knockouts") < shown.index("Prediction")


def test_a_cell_leads_first_to_the_sentence_that_gives_it_its_sign(db, writer):
    options = {"preset": "explain", "heads": "joint", "spans": "sentences"}
    (run := attnflow.run(PAIRS, db, model=writer, name="r", **options)).patch("other", exact=12)
    site, signs = Site(db), set()
    for asked, name, view, value in [
        ("", "patches-head", "patches", "exact"),
        ("", "head-relevance", "layer_head_flows", "relevance"),
        ("&head_relevance=span0", "head-relevance", "layer_head_scores", "score"),
        ("&real_heads=cut_share", "real-heads", "layer_head_flows", "cut_share"),
    ]:
        rows = run.to_pandas(view)
        rows = rows.query("name == 'sentence'") if "name" in rows else rows
        cells = next(iter(site.sections(f"run?run=r{asked}")[name].picture.grids.values()))
        for choose in (min, max):
            (head, layer), mark = choose(cells.items(), key=lambda each: each[1].value)
            own = rows.query(f"layer == {layer} and head == {head}")[value]
            listed = [row[-1] for row in site.sections(mark.address)["sentences"].rows]
            assert listed == pytest.approx(sorted(own, reverse=mark.value >= 0), abs=1e-6), name
            signs.add((name, mark.value < 0))
    assert signs >= {("patches-head", True), ("head-relevance", True)}


def test_a_section_is_saved_at_its_size_in_every_form(cli, tiny):
    run = attnflow.run(sentences(12), model=tiny, name="r")
    for form in ("pdf", "svg", "png"):
        given = "--section", "Layers", "--size", "3.3x2", "-o", f"a.{form}"
        assert cli("report", "r", *given).status == 0
    assert b"/MediaBox [ 0 0 237.6 144 ]" in Path("a.pdf").read_bytes()
    assert 'width="237.6pt" height="144pt"' in Path("a.svg").read_text()
    picture = Image.open("a.png")
    assert picture.size == (990, 600) and "attnflow.run(" in picture.info["Description"]
    run.report("a.csv", section="layers-cut-share")
    with Path("a.csv").open(encoding="utf-8-sig") as file:
        rows = [*csv.DictReader(file)]
    means = run.to_pandas("layer_flows").groupby("layer").cut_share.mean()
    assert [float(row["cut_share"]) for row in rows] == pytest.approx(means.tolist())
    assert {row["run"] for row in rows} == {"r"}
    other = attnflow.run(sentences(12), model=tiny, name="s", residual=0.5)
    attnflow.compare(run, other).report("b.png", section="heads", size=(4, 3))
    assert Image.open("b.png").size == (1200, 900)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (
            ["-o", "a.pdf"],
            "holds one --section; name it. As .pdf, the sections are: layers-cut_share",
        ),
        (["-o", "a.pdf", "--section", "head"], "There is no section 'head'"),
        (["-o", "a.pdf", "--section", "settings"], "is a table, so save it as .csv"),
        (["-o", "a.html", "--size", "3x2"], "--size is for a --section"),
        (["-o", "a.png", "--section", "heads", "--size", "3"], "width by height"),
    ],
)
def test_a_section_that_cannot_be_saved_so_is_refused_with_the_choices(given, said, cli, tiny):
    attnflow.run(TEXTS[:2], model=tiny, name="r")
    status, _, err = cli("report", "r", *given)
    assert status == 2 and said in " ".join(err.split()) and not [*Path().glob("a.*")]


def test_a_reports_command_repeats_the_run(browser, cli, tiny):
    import shlex

    Path("a.jsonl").write_text('{"q": "Hi"}')
    given = ["run", "a.jsonl", "--model", tiny, "--name", "r"]
    given += ["--prompt", "It's  <b>\n\n\t{q}  " + "cat " * 200]
    cli(*given), cli("report", "r", "-o", "a.html")
    page = browser.new_page()
    page.goto(Path("a.html").resolve().as_uri())
    shown = page.locator("#settings tr", has_text="attnflow run").locator("td").last.inner_text()
    assert shlex.split(shown) == ["attnflow", *given]


def test_each_download_of_a_comparison_names_its_own_runs(tiny, reviewer):
    attnflow.run(TEXTS[:3], model=tiny, name="one")
    attnflow.run(TEXTS[:3], model=reviewer, name="two")
    site, pair = Site("attnflow.db"), "pair?run=one&other=two&sentence=0&other_sentence=2&download="
    answer = site.client.get(f"/{pair}b.csv")
    (row, *_) = csv.DictReader(answer.text.splitlines())
    assert (row["run"], row["sentence"]) == ("two", "2") and "one" not in answer.text
    assert "two-2-b.csv" in answer.headers["Content-Disposition"]
    picture = site.text(f"{pair}b.svg")
    assert reviewer in picture and tiny not in picture
    for address in (f"{pair}changes", "compare?run=one&other=two&download=overall"):
        (row, *_) = csv.DictReader(site.text(f"{address}.csv").splitlines())
        assert (row["run_a"], row["run_b"]) == ("one", "two")
        assert all(model in site.text(f"{address}.svg") for model in (tiny, reviewer))


def test_failed_sentences_are_listed_whatever_the_sort_or_head(db, tiny):
    attnflow.run(["Hi", "", "Dogs bark!"], db, model=tiny, name="r")
    site = Site(db)
    for asked in ("sort=flow_per_token", "sort=unusual", "head=1", "bottleneck=0&sort=n_tokens"):
        section = site.sections(f"sentences?run=r&state=failed&{asked}")["sentences"]
        assert [row[0] for row in section.rows] == [1] and "not applied" in section.note, asked
    assert "Left out: 1 sentence" in site.sections("sentences?run=r&head=1")["sentences"].note


def test_a_saved_section_has_every_row_and_the_pages_cautions(tiny, caplog):
    run = attnflow.run(["The cat sat on the mat"] * 20, model=tiny, max_tokens=4)
    caplog.clear()
    run.report("heads.svg", section="heads")
    (caution,) = [each for each in caplog.messages if "20 sentences" in each]
    assert caution.split("--")[0] in Path("heads.svg").read_text()
    run.report("cut.csv", section="truncated")
    rows = [*csv.DictReader(Path("cut.csv").read_text("utf-8-sig").splitlines())]
    assert [caution in row["cautions"] for row in rows] == [True] * 20


def test_runs_of_one_name_in_two_databases_keep_their_own_provenance(tiny):
    a, b = (attnflow.run(TEXTS, f"{n}.db", model=tiny, name="r", residual=n / 4) for n in (1, 2))
    facts = attnflow.compare(a, b).provenance
    assert [name[-4:] for name in facts] == ["1.db", "2.db"]


def test_without_an_exact_head_the_mlps_lead_and_a_replaced_result_renews_the_page(writer):
    run, site = attnflow.run(PAIRS, model=writer, name="r", preset="explain"), Site("attnflow.db")
    run.patch("other", exact=0)
    assert site.page("run?run=r").sections[0].title == "The MLPs that matter most"
    (_, recorded) = site.page("run?run=r").origins[0].facts[1:3]
    assert (
        eval(recorded.removeprefix("command: ")).to_list() == run.patch("other", exact=0).to_list()
    )
    states = set()
    for seed in range(4):
        run.knockout(sample=1, seed=seed, replace=True)
        states.add((run.to_pandas("knockouts").sentence[0], site.page("run?run=r").state))
    assert len({sentence for sentence, _ in states}) == len({state for _, state in states}) > 1
