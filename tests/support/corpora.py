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


def treebank(*lines):
    """Each line is a comment, blank, or `id form upos [misc]`."""

    def spell(line):
        if line.startswith("#") or not line:
            return line
        number, form, upos, misc = [*line.split(), "_"][:4]
        return "\t".join(
            [
                number,
                form,
                "_",
                upos,
                "_",
                "Number=Sing" if upos == "NOUN" else "_",
                "0",
                "_",
                "_",
                misc,
            ]
        )

    return "\n".join(map(spell, lines)) + "\n"


TREEBANK = treebank(
    *("# sent_id = 01", "# genre = test", "# text = Dogs don't bark."),
    *(
        "1 Dogs NOUN",
        "2-3 don't _",
        "2 do AUX",
        "3 n't PART",
        "3.1 ghost VERB",
        "4 bark VERB SpaceAfter=No",
        "5 . PUNCT",
        "",
    ),
    *("1-2 du _", "1 de ADP", "2 le DET", "3 猫 NOUN SpaceAfter=No", "4 坐 VERB"),
)


def contrasted(count):
    """Different texts of several lengths, each with an `other` of as many of the tiny tokens."""
    words = ["cat", "mat", "sat", "on", "the", "much", "with", "and"]
    rng, rows = random.Random(0), {}
    while len(rows) < count:
        rest = " ".join(rng.choices(words, k=rng.randint(1, 4)))
        rows[rest] = {"text": f"The cat {rest} cat", "other": f"The mat {rest} mat"}
    return [*rows.values()]
