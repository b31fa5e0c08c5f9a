"""Refuse at once a platform that the pinned PyTorch has no wheel for. An old Python can run it."""

import platform
import sys


def version(text: str) -> tuple:
    return tuple(int(part) for part in text.split(".")[:2] if part)


def refusal() -> str:
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):
        return "Python 3.11 to 3.14; name one, as in: make PYTHON=python3.12"
    machine = platform.machine()
    if sys.platform == "darwin":
        fits = machine == "arm64" and version(platform.mac_ver()[0]) >= (14,)
        return "" if fits else "macOS 14 or later on Apple silicon, with a Python for arm64"
    library, number = platform.libc_ver()
    fits = machine in ("x86_64", "aarch64") and library == "glibc" and version(number) >= (2, 28)
    return "" if fits else "Linux with glibc 2.28 or later, on x86-64 or arm64"


if __name__ == "__main__" and refusal():
    sys.exit(f"attnflow needs {refusal()}.")
