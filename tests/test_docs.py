import re
import runpy
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import click
import psycopg
import pytest

import attnflow
from attnflow.cli import cli
from attnflow.db.schema import views
from support.corpora import TREEBANK
from support.results import select

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}


def test_every_command_and_option_is_documented():
    manual = "".join(PAGES.values())
    for name, command in cli.commands.items():
        flags = [
            option.secondary_opts or option.opts
            for option in command.params
            if isinstance(option, click.Option)
        ]
        assert f"attnflow {name}" in manual
        assert [flag for flag, *_ in flags if not re.search(rf"{flag}\b", manual)] == []


def test_the_reference_is_what_the_options_say():
    current_page = runpy.run_path(str(ROOT / "docs/write_reference.py"))["current_page"]
    assert PAGES[ROOT / "docs/reference.md"] == current_page(), "Run `make reference`."


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
            target = path.parent / link if link else path
            assert target.exists(), (path, link)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target.resolve(), ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in ["", *anchors], (path, link, anchor)


def test_every_command_line_in_the_manual_parses():
    blocks = re.findall(r"```sh\n(.*?)```", "".join(PAGES.values()), re.DOTALL)
    lines = re.findall(
        r'^attnflow ((?:"[^"]*"|[^"\n])*)', "".join(blocks).replace("\\\n", ""), re.MULTILINE
    )
    assert len(lines) > 30
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        cli.commands[name].make_context(name, arguments)


def store_the_cookbooks_runs(db, tiny, model_of, writer):
    rows = [{"passages": ["Hi.", "Dogs bark."], "parts": {"subject": n}} for n in (0, 2)]
    options = {"model": writer, "prompt": "{passages}", "preset": "cite", "answer": "Hi"}
    attnflow.run(rows, db, name="rag", **options)
    attnflow.run(
        rows,
        db,
        name="agreement",
        spans_field="parts",
        offsets_in="whole",
        heads="joint",
        **options,
    )
    Path("a.conllu").write_text(TREEBANK, encoding="utf-8")
    attnflow.run("a.conllu", db, model=model_of("gpt2"), name="gpt")
    attnflow.run(
        [{"text": "Hi", "label": "pos"}, {"text": "Dogs bark!", "label": "neg"}, {}],
        db,
        model=tiny,
        name="reviews",
    )
    attnflow.run("a.conllu", db, model=tiny, name="bert", top_edges=20)


def test_every_query_of_the_cookbook_gives_rows(db, tiny, model_of, writer, monkeypatch):
    store_the_cookbooks_runs(db, tiny, model_of, writer)
    queries = re.findall(r"```sql\n(.*?)```", PAGES[ROOT / "docs/views.md"], re.DOTALL)
    plain = psycopg.connect(db) if "://" in db else sqlite3.connect(db)  # With no function of ours.
    with closing(plain):
        answers = [plain.execute(query).fetchall() for query in queries]
    assert [len(select(db, query)) for query in queries] == [*map(len, answers)]
    assert len(answers) == 13
    assert all(answers) and all(
        None not in row for rows in answers[:9] + answers[11:] for row in rows
    )
    assert sum(share for _, share in answers[1]) == pytest.approx(1)
    scores = attnflow.load("agreement", db).to_pandas("layer_head_scores")
    errors = scores.groupby(["name", "layer", "head"]).score.sem()
    for name, layer, head, _, _, margin in answers[12]:
        assert margin == pytest.approx(1.96 * errors[name, layer, head], rel=1e-3)
    assert [row[:2] for row in answers[5]] == [("neg", 1), ("pos", 1)]
    if "://" not in db:
        monkeypatch.setenv("ATTNFLOW_FILES", "flows")
        store_the_cookbooks_runs("files.db", tiny, model_of, writer)
        for query in queries:
            whole = re.sub(r" LIMIT \d+", "", query)  # Ties may be cut off in either order.
            found, expected = (
                sorted(select(each, whole), key=_in_any_store) for each in ("files.db", db)
            )
            for row, right in zip(found, expected, strict=True):
                assert row == pytest.approx(right, abs=1e-5), query


def _in_any_store(row):
    return [str(value) for value in row if not isinstance(value, float | bool)], [
        round(value, 4) for value in row if isinstance(value, float)
    ]


def test_every_column_of_every_view_is_documented(tiny):
    run, page = attnflow.run(["Hi"], model=tiny), PAGES[ROOT / "docs/views.md"]
    for view in views.NAMES:
        section = page.split(f"\n### {view}\n")[1].split("\n#")[0]
        names = (name.removesuffix("_sd") for name in run.to_pandas(view))
        assert [name for name in names if f"`{name}`" not in f"`run` `sentence` {section}"] == []
