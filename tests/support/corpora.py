"""Seeded corpora in the tiny models' vocabulary."""

import random

from support.models import TEXTS

_WORDS = sorted({word.strip(".,!") for text in TEXTS for word in text.split()})


def sentences(count, seed=0, longest=20):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def write_corpus(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
