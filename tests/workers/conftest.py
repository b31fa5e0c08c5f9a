from functools import cache

import pytest

import attnflow
from support.corpora import sentences
from support.results import EVERYTHING


@pytest.fixture(scope="session")
def corpus():
    return sentences(100)


@pytest.fixture(scope="session")
def reference(corpus, tiny, tmp_path_factory):
    """What `run` stores for the corpus. Tests only read it, so each view is read once."""
    run = attnflow.run(
        corpus, tmp_path_factory.mktemp("reference") / "flows.db", model=tiny, **EVERYTHING
    )
    read = cache(run.to_pandas)
    run.to_pandas = lambda *view, **only: read(*view, **only).copy()
    return run
