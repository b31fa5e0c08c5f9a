import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

from attnflow.errors import InputError, first_line


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m attnflow.gpu_check", description="Check and time a device, on random models."
    )
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N, mps or cpu")
    parser.add_argument("names", nargs="*", metavar="CHECK", help="all of them by default")
    given, began = parser.parse_args(), time.monotonic()

    from attnflow.gpu_check.bench import Bench, Finding
    from attnflow.gpu_check.checks import CHECKS

    if unknown := set(given.names) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}; choose from {', '.join(CHECKS)}")
    failures = 0
    with tempfile.TemporaryDirectory(prefix="attnflow-") as folder:
        try:
            bench = Bench(given.device, Path(folder))
        except InputError as error:
            parser.error(str(error))
        print(bench.description, flush=True)

        def tell(name: str, finding: Finding) -> None:
            nonlocal failures
            failures += not finding.passed
            mark = "ok" if finding.passed else "FAIL"
            print(f"{mark:4}  {name:11} {finding.subject}: {finding.text}", flush=True)

        for name in given.names or CHECKS:
            try:
                for finding in CHECKS[name](bench):
                    tell(name, finding)
            except Exception as error:  # GPU time is costly, so the other checks still run.
                traceback.print_exc()
                tell(name, Finding(type(error).__name__, first_line(error), passed=False))
    print(f"{failures} failed, in {time.monotonic() - began:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
