import subprocess
import sys

import pytest

from attnflow.attention.forward.model import Model
from attnflow.gpu_check import __main__ as command
from attnflow.gpu_check import bench, whole_run

# Every installed package that the five do not require is made to look absent.
_BARE = """
import runpy, socket, sys
from importlib.metadata import packages_distributions, requires
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

needed = ["torch", "transformers", "numpy", "scipy", "numba"]
for name in needed:
    for each in map(Requirement, requires(name) or ()):
        wanted = not each.marker or each.marker.evaluate({"extra": ""})
        if wanted and canonicalize_name(each.name) not in needed:
            needed.append(canonicalize_name(each.name))
for module, owners in packages_distributions().items():
    if not {*needed, "attnflow"} & {*map(canonicalize_name, owners)}:
        sys.modules[module] = None
assert sys.modules["sqlalchemy"] is sys.modules["celery"] is sys.modules["psutil"] is None
socket.socket.connect = lambda *_: sys.exit("it used the network")
runpy.run_module("attnflow.gpu_check", run_name="__main__")
"""


@pytest.mark.slow
def test_every_check_passes_on_a_cpu_with_five_libraries_and_no_network():
    done = subprocess.run(
        [sys.executable, "-c", _BARE, "--device", "cpu"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    card, *findings, total = done.stdout.splitlines()
    assert card.startswith("cpu: ") and total.startswith("0 failed")
    checks = {"agreement", "gradients", "experiments", "answers", "precision", "memory", "speed"}
    checks |= {"patching", "circuits", "spans"}
    assert findings.pop().split()[:3] == ["ok", "run", "skipped:"]
    assert {tuple(line.split()[:2]) for line in findings} == {("ok", name) for name in checks}


def test_a_device_with_wrong_numbers_fails(monkeypatch, capsys):
    attend = Model.attend
    monkeypatch.setattr(Model, "attend", lambda *given: attend(*given) * 1.0001)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "precision"])
    assert command.main() == 1
    assert (
        "FAIL  precision   under TF32 and autocast: weights off by 1.0e-04"
        in capsys.readouterr().out
    )


def test_a_check_that_raises_fails_and_the_rest_go_on(monkeypatch, capsys):
    monkeypatch.delitem(bench.SMALL, "llama")
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "memory", "precision"])
    assert command.main() == 1
    marks = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert marks == [["FAIL", "memory"], ["ok", "precision"]]


@pytest.mark.parametrize(
    ("given", "message"), [(["--device", "cuda:99"], "no device"), (["fast"], "no check fast")]
)
def test_what_is_not_there_is_refused(monkeypatch, capsys, given, message):
    monkeypatch.setattr(sys, "argv", ["gpu_check", *given])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_run_is_timed_beside_the_bare_forward_pass(monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "attnflow")  # Which restores the level afterwards.
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "run"])
    assert command.main() == 0
    assert "stored" in (said := capsys.readouterr().out) and "of the bare forward pass" in said
    assert said.count("stored flows off by") == 3


@pytest.mark.slow
def test_a_whole_run_that_stores_every_sentence_wrongly_fails(tmp_path, monkeypatch):
    start, factors = Model.start_attending, iter([0.99, 1])
    run = whole_run._run

    def with_factor(*arguments, **options):
        factor = next(factors)
        monkeypatch.setattr(
            Model, "start_attending", lambda *given: start(*given).then(lambda x: x * factor)
        )
        return run(*arguments, **options)

    monkeypatch.setattr(whole_run, "_run", with_factor)
    (finding,) = whole_run.whole_runs(bench.Bench("cpu", tmp_path), ["plain"])
    assert not finding.passed and "off by 1.0e-02" in finding.text
