"""The real server: whom it answers, and its pages in a real browser."""

import os
import urllib.request
from base64 import b64encode
from contextlib import contextmanager
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect

import attnflow
from attnflow.db.database import Database
from attnflow.explorer.app import make_app
from attnflow.figures.svg.elements import LIT
from support.cluster import ATTNFLOW, Process
from support.models import TEXTS
from support.results import execute
from support.servers import PASSWORD, free_port

ATTACK = '</title></svg></textarea><img src=x onerror=alert(1)>" onfocus="alert(2) {{7*7}} cat'
NAME = '<i>mine"&'


@contextmanager
def serving(db, *options, **environment):
    port = free_port()
    command = [*ATTNFLOW, "explore", "--db", db, "--port", port, "--device", "cpu", *options]
    server = Process(command, db.parent, os.environ | environment)
    try:
        yield server.printed_address("Explorer")
    finally:
        server.kill()


@pytest.fixture(scope="module")
def flows(tmp_path_factory, reviewer):
    db, rows = tmp_path_factory.mktemp("explored") / "flows.db", [*TEXTS, ATTACK]
    for name, label in ((NAME, "good"), ("other", "bad")):
        corpus = [{"text": text, ATTACK: ATTACK} for text in rows]
        attnflow.run(
            corpus, db, model=reviewer, preset="explain", heads="joint", name=name, label=label
        )
    return db


@pytest.fixture(scope="module")
def url(flows):
    with serving(flows) as served:
        yield served


@pytest.fixture
def page(browser, url):
    """In a narrow window. It must stay quiet, and ask no other server for anything."""
    page, events = browser.new_page(viewport={"width": 380, "height": 700}), []
    page.set_default_timeout(120_000), expect.set_options(timeout=120_000)
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda what: events.append(what))
    page.on("request", lambda request: request.url.startswith(url) or events.append(request.url))
    page.goto(f"{url}/")
    yield page
    page.close()
    assert events == []


def press(page, role, name, within="body"):
    """Tab to it, and press Enter."""
    wanted = page.locator(within).get_by_role(role, name=name, exact=True).first
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    for _ in range(300):
        page.keyboard.press("Tab")
        if wanted.evaluate("element => element === document.activeElement"):
            with page.expect_navigation():
                return page.keyboard.press("Enter")
    pytest.fail(f"The keyboard does not reach {name}")


def test_the_keyboard_leads_from_the_runs_to_one_edge_and_its_knockout(page, flows):
    press(page, "link", NAME)
    press(page, "link", "Sentences")
    page.get_by_label("Text has").fill("DOGS")
    press(page, "button", "Search")
    assert page.url.endswith("&text=DOGS&sort=sentence#sentences")
    press(page, "link", TEXTS[1])
    press(page, "link", "Load the model and compute it")
    press(page, "link", "bark", "#text")
    assert page.locator(f"#network line[stroke='{LIT}']").count() > 3

    slider, lines = (
        page.get_by_label("Widest edges"),
        page.locator("#network [data-at]:not([display=none])"),
    )
    before = lines.count()
    slider.press("Home")
    assert lines.count() == 2 < before and "shown=1" in page.url
    page.reload()
    assert lines.count() == 2
    with page.expect_download() as download:
        page.get_by_label("The network as SVG").click()
    assert download.value.path().read_text().count('display="none"') == before - 2

    layer, query, _, key, *_ = (
        page.locator("#network tbody tr").first.locator("td").all_inner_texts()
    )
    place = page.get_by_role("link", name="knock out").first.bounding_box()
    assert 0 < place["x"] < place["x"] + place["width"] < 380
    press(page, "link", "knock out")
    fallen = attnflow.load(NAME, flows).analyze(1).knockout([(int(layer), int(query), int(key))])
    assert float(page.locator("#knockout td").last.inner_text()) == pytest.approx(
        -fallen.effect, rel=2e-3
    )


def test_text_stays_text_on_every_page(page):
    page.get_by_role("link", name=NAME).click()
    page.get_by_role("link", name="Try a text").click()
    page.get_by_label("Text", exact=True).fill(ATTACK)
    page.get_by_role("button").click()
    assert page.inner_text("#text .shaded") == page.input_value("#try-text") == ATTACK
    page.get_by_role("link", name="Compare").click()
    page.select_option("#choose-other", "other")
    page.get_by_role("button").click()
    page.get_by_role("link", name=ATTACK).click()
    expect(page.locator(".shaded")).to_have_text([ATTACK] * 2)
    page.get_by_role("link", name="Its network").first.click()
    assert page.title() == f"Sentence 6 of {NAME} · attnflow"
    page.get_by_role("link", name="Sentences").click()
    page.get_by_label("Text has").fill(ATTACK)
    page.get_by_role("button").click()
    expect(page.locator("td.text a")).to_have_text([ATTACK])
    assert page.locator("img, i").count() == 0


def test_progress_keeps_itself_up_to_date_and_a_slow_page_says_so(page, flows):
    execute(flows, "UPDATE attnflow_runs SET total = 4321 WHERE name = 'other'")
    expect(page.locator("#progress")).to_contain_text("4321")
    execute(flows, "UPDATE attnflow_runs SET total = 7 WHERE name = 'other'")
    page.goto(f"{page.url}sentence?run=other")
    page.route("**/*model=1*", lambda route: route.fulfill(status=204))
    page.get_by_role("link", name="Load the model").click()
    expect(page.get_by_role("status")).to_contain_text("Running the model")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "Mine.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused(flows, headers, status):
    client = make_app(Database(flows), hosts=["mine.example"]).test_client()
    answer = client.get("/", headers=headers)
    assert (answer.status_code, "run=other" in answer.text) == (status, status == 200)


def test_only_the_printed_address_opens_the_corpus(url, page):
    root, _, secret = url.rpartition("/")
    assert len(secret) >= 24 and page.get_by_role("link", name=NAME).count()
    assert page.context.cookies() == [], "A browser would send them to every port"
    for path in ("", "/", "/sentences?run=other", "/static/explorer.js", f"/{secret[:-1]}/"):
        with pytest.raises(HTTPError, match="404") as refusal:
            urllib.request.urlopen(root + path)
        said = refusal.value.read().decode()
        assert "address that attnflow printed" in said and secret not in said
    downloads = "sentences?run=other&download=sentences.csv", "run?run=other&download=words.svg"
    for download in (*downloads, "run?run=other"):
        assert secret not in urllib.request.urlopen(f"{url}/{download}").read().decode()


def test_any_address_but_loopback_demands_a_login(cli, flows):
    status, _, err = cli("explore", "--db", flows, "--address", "0.0.0.0")
    assert (status, "ATTNFLOW_EXPLORE_LOGIN=user:password" in err) == (2, True)
    status, _, err = cli("explore", "--port", free_port())
    assert (status, "no attnflow database" in err) == (2, True)

    def get(url, login):
        headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
        try:
            return urllib.request.urlopen(urllib.request.Request(url, headers=headers)).status
        except HTTPError as error:
            return error.code

    with serving(flows, ATTNFLOW_EXPLORE_LOGIN=f"mé:{PASSWORD}") as url:
        assert [get(url, login) for login in ("", "mé:wrong", f"mé:{PASSWORD}")] == [401, 401, 200]
        status, _, err = cli("explore", "--db", flows, "--port", url.rpartition(":")[2])
        assert (status, "cannot listen" in err) == (2, True)
