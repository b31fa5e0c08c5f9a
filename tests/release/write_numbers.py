"""Writes down the numbers of a release. Run it with that release:

    PYTHONPATH=RELEASE/src:tests python tests/release/write_numbers.py

It adds the choices that are new. Numbers that are written already stay as they are.
"""

import numpy as np

from support.released_numbers import CHOICES, FILE, name_of, numbers_of

if __name__ == "__main__":
    written = dict(np.load(FILE)) if FILE.exists() else {}
    for choice in CHOICES:
        for name, numbers in numbers_of(*choice).items():
            written.setdefault(f"{name_of(*choice)}: {name}", numbers)
    np.savez_compressed(FILE, **written)
