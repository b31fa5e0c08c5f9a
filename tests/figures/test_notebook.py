"""What a fresh Jupyter kernel shows."""

import json

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs some code, and gives what it displays and what it prints."""
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("notebook"))

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=240)
        assert reply["content"]["status"] == "ok", reply["content"].get("evalue")
        contents = [each["content"] for each in messages]
        shown = [each["data"] for each in contents if "data" in each]
        return shown, "".join(each.get("text", "") for each in contents)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_plot_shows_itself_once_with_pyplot_or_without(cell, tiny):
    cell(f"import attnflow; found = attnflow.analyze('Dogs bark!', {tiny!r})")
    for before in ("", "%matplotlib inline\n"):
        shown, _ = cell(f"{before}found.plot(panels='network')")
        assert ["image/png" in each for each in shown] == [True]


def test_an_analysis_of_64_tokens_is_small(cell, tiny):
    (shown,), _ = cell(
        f"import attnflow; attnflow.analyze('cat sat. ' * 30, {tiny!r}, max_tokens=64)"
    )
    assert "<img" in shown["text/html"] and len(json.dumps(shown)) < 150_000


def test_a_run_shows_its_progress_without_a_warning_and_results_show_numbers(cell, writer):
    cell("import attnflow; rows = [{'text': 'The cat', 'other': 'The mat'}] * 2")
    shown, printed = cell(
        f"a, b = (attnflow.run(rows, model={writer!r}, preset='explain', heads=heads)"
        " for heads in ('mean', 'joint'))"
    )
    assert printed == "" and "<progress" in shown[0]["text/html"] and not shown[-1]["text/html"]
    for code, number in {
        "attnflow.compare(a, b)": "_.overall[0]['a']",
        "attnflow.compare([a, b])": "_.overall[0]['mean']",
        "a.knockout()": "_.to_list()[0]['effect']",
        "a.patch('other')": "max((row['exact'] or 0 for row in _.to_list()), key=abs)",
    }.items():
        shown, printed = cell(code)
        assert (
            printed == ""
            and cell(f"print(format({number}, '.4g'), end='')")[1] in shown[-1]["text/html"]
        )
