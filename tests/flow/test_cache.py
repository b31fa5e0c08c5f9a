import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnflow

SCRIPT = """
from attnflow.flow.maxflow.search import new_search
new_search(1, 1)
print(sum(new_search.stats.cache_hits.values()), new_search.py_func.__code__.co_filename)
"""


def hits(folder, home):
    """Whether a fresh process, on the copy of the package in `folder`, found compiled code."""
    environment = {
        **os.environ,
        "PYTHONPATH": str(folder),
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home),
    }
    environment.pop("NUMBA_CACHE_DIR", None)
    count, source = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], env=environment, text=True
    ).split()
    assert source.startswith(str(folder))
    return int(count)


@pytest.mark.slow
def test_a_read_only_install_caches_where_it_can_and_never_serves_stale_code(tmp_path):
    package = tmp_path / "attnflow"
    shutil.copytree(
        Path(attnflow.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in a folder's place stops even root, who ignores permissions.
    (package / "flow" / "maxflow" / "__pycache__").touch()
    (tmp_path / "no-home").touch()
    assert hits(tmp_path, tmp_path / "no-home") == 0
    assert [hits(tmp_path, tmp_path / "home") for _ in range(2)] == [0, 1]
    with (package / "flow" / "simd" / "rows.py").open("a") as other_file:
        other_file.write("# changed\n")
    assert hits(tmp_path, tmp_path / "home") == 0
    with (package / "flow" / "routes.py").open("a") as file_without_kernels:
        file_without_kernels.write("# changed\n")
    assert hits(tmp_path, tmp_path / "home") == 1
