import pytest

import attnflow
from support.corpora import sentences
from support.results import EVERYTHING


@pytest.fixture(scope="session")
def corpus():
    return sentences(100)


@pytest.fixture(scope="session")
def reference(corpus, tiny, tmp_path_factory):
    """What `run` stores for the corpus."""
    return attnflow.run(
        corpus, tmp_path_factory.mktemp("reference") / "flows.db", model=tiny, **EVERYTHING
    )
