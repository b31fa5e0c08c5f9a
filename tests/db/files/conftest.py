import pytest

from attnflow.db.files import filing


@pytest.fixture
def small_files(monkeypatch):
    """Every batch is filed by itself, as soon as it is finished."""
    monkeypatch.setattr(filing, "DUE_BYTES", 1)
