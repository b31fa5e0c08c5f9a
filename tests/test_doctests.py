import doctest
import importlib
from pathlib import Path

import pytest

import attnflow

ROOT = Path(attnflow.__file__).parent
MODULES = [
    ".".join(("attnflow", *path.relative_to(ROOT).with_suffix("").parts))
    for path in sorted(
        [
            *ROOT.glob("*.py"),
            *(path for folder in ROOT.iterdir() for path in folder.glob("**/*.py")),
        ]
    )
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_hold(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)
