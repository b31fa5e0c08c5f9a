"""python -m benchmarks.splitting TREEBANK.conllu... [PAGE.md...]

How well texts are divided into sentences: the F1 of the boundaries, by attnflow and by any of
sentencex, pySBD, BlingFire, syntok, NUPunkt and ICU that is installed.

A treebank's paragraphs are tried as they are, in quotes, wrapped, and as Markdown. A real Markdown
page has no gold sentences, so its parser gives what must hold: a boundary before each paragraph,
item and heading, and none at a line break inside a sentence or in a link, or in code.
"""

import random
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import accumulate, chain
from pathlib import Path

from markdown_it import MarkdownIt

from attnflow.core.text.sentences import sentence_starts
from benchmarks.common import report

Splitter = Callable[[str], Iterable[str]]
Case = tuple[str, list[str]]  # A text, and its sentences.
_SENTENCES_IN_A_PARAGRAPH = 5  # Where a treebank marks none.


def _ours(text: str) -> list[str]:
    starts = sentence_starts(text)
    return [text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]


def _splitters() -> dict[str, Splitter]:
    def syntok(text: str) -> Iterator[str]:
        for sentence in chain.from_iterable(import_module("syntok.segmenter").analyze(text)):
            yield "".join(token.spacing + token.value for token in sentence)

    known: dict[str, Splitter] = {
        "attnflow": _ours,
        "sentencex": lambda text: import_module("sentencex").segment("en", text),
        "pySBD": lambda text: import_module("pysbd").Segmenter("en").segment(text),
        "BlingFire": lambda text: import_module("blingfire").text_to_sentences(text).split("\n"),
        "syntok": syntok,
        "NUPunkt": lambda text: import_module("nupunkt").sent_tokenize(text),
        "ICU": lambda text: import_module("icu4py.breakers").SentenceBreaker(
            text, "en@ss=standard"
        ),
    }
    installed = {}
    for name, split in known.items():
        with suppress(ImportError):
            list(split("Hi."))
            installed[name] = split
    return installed


def _size(text: str) -> int:
    """Boundaries are counted in characters other than space, which some libraries rewrite."""
    return len("".join(text.split()))


def _boundaries(sentences: Iterable[str]) -> set[int]:
    ends = list(accumulate(map(_size, sentences), initial=0))
    return set(ends) - {0, ends[-1]}


def _paragraphs(treebank: Path) -> list[list[str]]:
    source, found = treebank.read_text("utf-8"), list[list[str]]()
    for part in re.split(r"(?m)^# newpar.*", source):
        found.append(re.findall(r"(?m)^# text = (.*)", part))
    if len(found) == 1:
        step = _SENTENCES_IN_A_PARAGRAPH
        return [found[0][n : n + step] for n in range(0, len(found[0]), step)]
    return [sentences for sentences in found if sentences]


def _forms(paragraphs: list[list[str]]) -> dict[str, list[Case]]:
    is_spaced = sum(each[0].count(" ") for each in paragraphs) > 2 * len(paragraphs)
    gap, width, draw = " " * is_spaced, 72 if is_spaced else 36, random.Random(0)
    forms: dict[str, list[Case]] = {"plain": [], "quoted": [], "wrapped": [], "Markdown": []}
    for sentences in paragraphs:
        text = gap.join(sentences)
        quoted = [*sentences]
        quoted[0] = f'"{quoted[0]}'
        quoted[-1] += '"'
        marked = [draw.choice(["{}", "{}", "**{}**", "*{}*"]).format(each) for each in sentences]
        forms["plain"].append((text, sentences))
        forms["quoted"].append((gap.join(quoted), quoted))
        forms["wrapped"].append((textwrap.fill(text, width, break_on_hyphens=False), sentences))
        forms["Markdown"].append((gap.join(marked), marked))
    return forms


def _f1(split: Splitter, cases: list[Case]) -> float:
    hits = total = 0
    for text, sentences in cases:
        found, gold = _boundaries(split(text)), _boundaries(sentences)
        hits, total = hits + len(found & gold), total + len(found) + len(gold)
    return 2 * hits / total


def _page_marks(page: str) -> tuple[set[int], set[int]]:
    """The places where a page must be divided, and those where it must not."""
    lines = page.split("\n")
    starts, needed, barred = list(accumulate(map(_size, lines), initial=0)), set(), set()
    for token in MarkdownIt().parse(page):
        if token.type != "inline" or not token.map or "|" in token.content:
            continue
        first, end = token.map
        needed.add(starts[first])
        for n in range(first, end):
            if n > first and re.search(r"[\w,]$", lines[n - 1]) and lines[n].strip()[:1].isalnum():
                barred.add(starts[n])
            for inner in re.finditer(r"`[^`]+`|\]\([^)]+\)", lines[n]):
                ends = (starts[n] + _size(lines[n][:at]) for at in inner.span())
                barred.update(range(next(ends) + 1, next(ends)))
    return needed - {0}, barred


def _on_pages(split: Splitter, pages: list[str]) -> list[float]:
    n_needed = n_missed = n_wrong = n_empty = 0
    for page in pages:
        (needed, barred), sentences = _page_marks(page), list(split(page))
        found = _boundaries(sentences)
        n_needed, n_missed = n_needed + len(needed), n_missed + len(needed - found)
        n_wrong += len(found & barred)
        n_empty += sum(bool(each.strip()) and not re.search(r"\w", each) for each in sentences)
    return [n_needed, n_missed, n_wrong, n_empty]


def main(paths: list[Path], splitters: dict[str, Splitter]) -> None:
    for treebank in (path for path in paths if path.suffix == ".conllu"):
        forms, rows = _forms(_paragraphs(treebank)), []
        for name, split in splitters.items():
            began = time.perf_counter()
            scores = [_f1(split, cases) for cases in forms.values()]
            rows.append([name, *scores, time.perf_counter() - began])
        report(treebank.name, ["", *forms, "seconds"], rows)
    if pages := [path.read_text("utf-8") for path in paths if path.suffix != ".conllu"]:
        columns = ["", "blocks", "not divided", "wrong cuts", "only marks"]
        rows = [[name, *_on_pages(split, pages)] for name, split in splitters.items()]
        report(f"{len(pages)} Markdown pages", columns, rows)


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])], _splitters())
