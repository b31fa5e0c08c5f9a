"""The programs that the tests need. Run as a script, this installs the named ones if need be."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# Outside the checkout, because PostgreSQL runs as another user when the tests run as root.
CONDA_PREFIX = Path("/var/tmp") / f"attnflow-test-programs-{os.geteuid()}"

# Each one's first source is preferred. Debian's Compose is too old, for one.
PACKAGES = {
    "redis-server": {"apt": "redis-server", "conda": "redis-server", "brew": "redis"},
    "pg_ctl": {"apt": "postgresql", "conda": "postgresql", "brew": "postgresql@17"},
    "pgbouncer": {"apt": "pgbouncer", "brew": "pgbouncer"},
    "chromium": {"apt": "chromium", "brew": "chromium"},
    "docker-compose": {
        "conda": "docker-compose",
        "brew": "docker-compose",
        "apt": "docker-compose",
    },
}


def _locate(name):
    folders = [
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
        *os.get_exec_path(),
        "/usr/sbin",
        *(
            path
            for root in ("/opt/homebrew", "/usr/local")
            for path in Path(root).glob("opt/postgresql*/bin")
        ),
        CONDA_PREFIX / "bin",
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def before_use(name):
    """`pytest --quick` replaces this, to skip the test."""


def find_program(name):
    before_use(name)
    path = _locate(name)
    assert path, f"The tests need {name}; `make test` installs it."
    return path


def _installers(packages):
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    apt = shutil.which("apt-get") and "apt" in packages and (not sudo or shutil.which("sudo"))
    by_apt = [
        [*sudo, "apt-get", "update", "-qq"],
        [*sudo, "apt-get", "install", "-qqy", packages.get("apt")],
    ]
    if apt and not sudo and next(iter(packages)) == "apt":
        yield by_apt
    if conda and "conda" in packages:
        verb = "install" if (CONDA_PREFIX / "conda-meta").exists() else "create"
        yield [
            [
                conda,
                verb,
                "-qy",
                "-p",
                CONDA_PREFIX,
                "--override-channels",
                "-c",
                "conda-forge",
                packages["conda"],
            ]
        ]
    if shutil.which("brew") and "brew" in packages:
        yield [["brew", "install", packages["brew"]]]
    if apt:
        yield by_apt


def install_missing(names):
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    for name in names:
        packages = PACKAGES[name]
        for commands in _installers(packages):
            for command in [] if _locate(name) else commands:
                print("Installing", name, "with:", *command, flush=True)
                subprocess.run(command, env=environment, check=False)
        if not _locate(name):
            sys.exit(f"The tests need {name}. Install it (packages: {packages}), and try again.")
        print(_locate(name))


if __name__ == "__main__":
    install_missing(sys.argv[1:])
