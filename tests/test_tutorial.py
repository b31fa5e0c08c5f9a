"""Runs the tutorial's own commands, and checks the output that the page shows for them."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.download

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
COMMAND_AND_OUTPUT = re.compile(r"```sh\nattnflow (.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
DECIMAL = re.compile(r"-?\d+\.\d+")


def without_decimals(line):
    """A table's padding and rules change with the widths of its numbers."""
    return re.sub("-+", "-", DECIMAL.sub("#", line)).split()


def is_same_within_rounding(shown, printed):
    """Each number may be off by one in the last digit that either line has."""
    return without_decimals(shown) == without_decimals(printed) and all(
        abs(float(a) - float(b)) < 1.5 * 10 ** -max(len(n.partition(".")[2]) for n in (a, b))
        for a, b in zip(DECIMAL.findall(shown), DECIMAL.findall(printed), strict=True)
    )


def test_the_tutorials_commands_print_what_the_page_shows(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    shutil.copytree(ROOT / "examples", "examples")
    assert (
        Path("examples/negation.csv").read_text().startswith(PAGE.split("```")[1][len("csv\n") :])
    )
    steps = COMMAND_AND_OUTPUT.findall(PAGE)
    assert [bool(shown) for _, shown in steps] == [False, True, True, True, True]

    for command, shown in steps:
        status, out, err = cli(*shlex.split(command.replace("\\\n", "")))
        assert status == 0, err
        if shown and "..." not in shown:
            assert len(out.splitlines()) == len(shown.splitlines()), out
        remaining = iter(out.splitlines())  # Consumed as we go, so the order counts.
        for line in shown.splitlines():
            if line != "...":
                assert any(is_same_within_rounding(line, each) for each in remaining), (line, out)

    assert Path("not-boring.png").read_bytes().startswith(b"\x89PNG")
