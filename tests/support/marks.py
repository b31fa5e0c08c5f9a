import pytest

# For a test with the fixture `db` whose subject is the same in both databases.
sqlite_only = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
