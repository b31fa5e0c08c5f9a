"""Pages in a real browser on every store: while their runs change, and when they are too large."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import attnflow
from attnflow.explorer import comparing
from attnflow.figures.pages import overview
from support.corpora import sentences
from support.images import photo
from support.results import execute

TEXTS = sentences(30, longest=5)
pytestmark = pytest.mark.slow


@pytest.fixture(params=["sqlite", "postgres", "files"])
def where(request, tmp_path):
    """The keywords of `run` for each store."""
    if request.param == "postgres":
        return {"db": request.getfixturevalue("postgres").new_database()}
    return {"db": tmp_path / "a.db", "files": "flows" if request.param == "files" else None}


@contextmanager
def opened(browser, db, address):
    explorer = attnflow.explore(db, block=False, device="cpu", on_ready=lambda url: None)
    page, errors = browser.new_page(), []
    page.set_default_timeout(60_000), expect.set_options(timeout=60_000)
    page.on("pageerror", errors.append)
    try:
        page.goto(explorer.url + address)
        yield page
    finally:
        page.close(), explorer.stop()
    assert errors == []


def test_a_large_comparison_takes_a_sample_until_all_is_asked_for(
    browser, where, tiny, monkeypatch
):
    for name, residual in {"a": 0, "b": 0.5}.items():
        attnflow.run(TEXTS, model=tiny, name=name, residual=residual, heads="mean", **where)
    monkeypatch.setattr(comparing, "_QUICK", 20)
    monkeypatch.setattr(comparing, "_SAMPLE", 7)
    with opened(browser, where["db"], "compare?run=a&other=b") as page:
        pairs = page.locator("#overall td:nth-child(2)").first
        assert (page.inner_text("h1"), pairs.inner_text()) == ("a and b, on a sample of 7", "7")
        page.select_option("#choose-sample", "all")
        page.get_by_role("button", name="Compare").click()
        expect(pairs).to_have_text("30")
        assert page.inner_text("h1") == "a and b"


def test_an_open_overview_says_that_its_sums_are_behind_and_then_catches_up(
    browser, where, tiny, monkeypatch
):
    run = attnflow.run(TEXTS[:20], model=tiny, name="r", heads="mean", **where)
    monkeypatch.setattr(overview, "_MOST_UNSUMMED", 5)
    with opened(browser, where["db"], "run?run=r") as page:
        counted = page.locator("#heads td:nth-child(2)")
        assert counted.text_content() == "20"
        with monkeypatch.context() as patch:
            for name in ("summaries.add_tally", "summaries.update_summaries"):
                patch.setattr(f"attnflow.db.{name}", lambda *_, **__: None)
            patch.setattr("attnflow.db.files.filing.claim", lambda *_, **__: [])
            more = {"name": "r", "append": True, "overlap": "keep"}
            attnflow.run(TEXTS[20:], model=tiny, heads="mean", **more, **where)
        expect(page.locator("main")).to_contain_text("The other 10 are not summed yet")
        assert counted.text_content() == "20" and "SQL" not in page.inner_text("#heads")
        run.retry()
        expect(counted).to_have_text("30")
        assert "not summed" not in page.inner_text("main")


def test_a_renewed_page_keeps_what_the_user_holds_and_its_forms_follow(browser, tiny, monkeypatch):
    attnflow.run(TEXTS, model=tiny, name="r", heads="mean")
    with opened(browser, "attnflow.db", "run?run=r") as page:
        page.click("#more > summary")
        page.select_option("#words-order", "asc")
        assert page.input_value("#words-least") == "2"
        page.locator("h1").select_text()
        monkeypatch.setattr(overview, "rarest_allowed", lambda *_: 3)
        execute("attnflow.db", "UPDATE attnflow_runs SET total = 4321")
        expect(page.get_by_role("status").first).to_contain_text("while text is selected")
        assert page.evaluate("getSelection().toString()").strip() == "r"
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator("#progress")).to_contain_text("4321")
        assert "3 or more occurrences" in page.inner_text("#words")
        assert [page.input_value(f"#words-{name}") for name in ("least", "order")] == ["3", "asc"]


def test_a_cell_draws_its_paths_and_a_word_its_map(browser, seeing, tmp_path):
    db, asked = tmp_path / "a.db", {"prompt": "The cat?", "answer": "Dogs bark"}
    attnflow.run([photo()], db, model=seeing("vit"), preset="explain", name="patches")
    attnflow.run([photo()], db, model=seeing("llava"), preset="explain", name="answer", **asked)
    with opened(browser, db, "sentence?run=patches&sentence=0") as page:
        page.locator("#image svg a").first.click()  # The cells are drawn from the last.
        page.wait_for_url("**token=16*")
        expect(page.locator("#network")).to_contain_text("r3c3")
    with opened(browser, db, "sentence?run=answer&sentence=0") as page:
        first = page.locator("#image image").get_attribute("href")
        page.locator("#image").get_by_label("Answer word").select_option("1")
        page.locator("#image").get_by_role("button", name="Show").click()
        expect(page.locator("#image")).to_contain_text("for “bark”")
        assert page.locator("#image image").get_attribute("href") != first
