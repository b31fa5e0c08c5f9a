import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(1200)  # It stands for dozens of whole runs.
def test_stand_in_gpus_give_the_cpus_numbers(tmp_path):
    """In a process of its own, since the stand-ins change PyTorch for good."""
    cases = Path(__file__).with_name("cases.py")
    command = [sys.executable, "-m", "pytest", cases, "--basetemp", tmp_path / "cases", "-q"]
    done = subprocess.run([*command, "-p", "no:cacheprovider"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
