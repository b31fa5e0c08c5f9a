"""python examples/counterfactuals.py ioi|agreement N > corpus.jsonl

Sentences with counterfactuals of as many GPT-2 tokens, for `attnflow patch`.
"""

import json
import random
import sys
from collections.abc import Iterator
from typing import Any

NAMES = (
    *("Mary", "John", "Tom", "James", "Anna", "Paul", "Sarah", "David"),
    *("Laura", "Mark", "Alice", "Peter", "Kate", "Sam", "Lisa", "Dan"),
)
ERRANDS = (
    "After {} and {} left the office, {} handed the keys to",
    "When {} and {} got to the park, {} threw a ball to",
    "While {} and {} were at the market, {} passed an apple to",
    "Then {} and {} stopped by the school, and {} gave a book to",
)
NOUNS = (
    "key",
    "book",
    "car",
    "door",
    "author",
    "pilot",
    "farmer",
    "teacher",
    "painting",
    "student",
)
PLACES = ("near the", "behind the", "next to the", "in front of the")


def ioi(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Indirect objects. `new_names` has three other names, and `swapped` repeats the other name."""
    rng = random.Random(seed)
    for n in range(count):
        (receiver, giver, *others), errand = rng.sample(NAMES, 5), ERRANDS[n // 2 % len(ERRANDS)]
        pair = (receiver, giver) if n % 2 else (giver, receiver)
        text = errand.format(*pair, giver)
        places = {"receiver": text.index(receiver), "giver": text.index(giver)}
        places["repeat"] = text.rindex(giver)
        yield {
            "text": text,
            "label": receiver,
            "versus": giver,
            "new_names": errand.format(*others),
            "swapped": errand.format(*pair, receiver),
            "parts": {name: [at, text.index(" ", at)] for name, at in places.items()},
        }


def agreement(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Subject-verb agreement across a distractor. `swapped` has the subject's other number."""
    rng = random.Random(seed)
    for n in range(count):
        (subject, distractor), plural = rng.sample(NOUNS, 2), n % 2
        end = f"{rng.choice(PLACES)} {distractor}{'s' * (not plural)}"
        yield {
            "text": f"The {subject}{'s' * plural} {end}",
            "label": ("is", "are")[plural],
            "versus": ("are", "is")[plural],
            "swapped": f"The {subject}{'s' * (not plural)} {end}",
            "parts": {"subject": 1, "distractor": len(end.split()) + 1},
        }


if __name__ == "__main__":
    for record in {"ioi": ioi, "agreement": agreement}[sys.argv[1]](int(sys.argv[2])):
        print(json.dumps(record))
