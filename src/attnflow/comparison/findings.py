"""What a comparison found, as plain rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any, Self

from attnflow.comparison.gather import RunningComparison
from attnflow.comparison.sides import Side, Sides
from attnflow.core.options.wording import CHAINS, model_name
from attnflow.db.provenance import read_provenance
from attnflow.db.read.sample import first_token_note
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

Rows = list[dict[str, Any]]
PARTS = ("overall", "agreement", "heads", "layers", "real_heads", "words", "sentences")
WHOSE_FLOW = (
    "The tables by chain or real head show whose flow changed, not whose attention did: a flow "
    "also depends on the other layers, and may stay the same while a head's attention moves."
)
MIXED_LABELS = (
    "A score is for the label that its own sentence explains. Where the labels differ, a mean "
    "mixes support for one with support for another. Use --label to explain one label throughout."
)


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """A row of `overall`, `heads`, `layers`, `real_heads` or `words` has its `measure`, each side's
    count `n_a` and `n_b` and mean `a` and `b`, and the `difference` b less a, with its interval.
    """

    a: str
    b: str
    by: str | None
    paired: bool
    n: int
    """The pairs that were compared, or else the sentences of both sides."""
    changed_by: str
    """The measure by which `sentences` and `agreement` judge the words."""
    notes: list[str]
    overall: Rows
    agreement: Rows
    heads: Rows
    layers: Rows
    real_heads: Rows
    words: Rows
    """The words in two or more sentences, by measure, with the clearest differences first."""
    sentences: Rows
    """The sentences that changed most."""
    sampled: bool = False
    provenance: dict[str, list[str]] = field(default_factory=dict)
    """By run: how it was made."""

    @classmethod
    def of(cls, sides: Sides, tell: Callable[[int, int], None] = lambda done, total: None) -> Self:
        n = len(sides.a.sentences) + (not sides.paired) * len(sides.b.sentences)
        with sides.a.unless_deleted(), sides.b.unless_deleted():
            (found := RunningComparison(sides)).read(lambda done: tell(done, n))
            notes = [*sides.notes, *notes_on(sides, found, n)]
            provenance = provenance_of(sides[:2])
        width = sides.a.run.n_heads

        def rows(by: str, name: Callable[[Any], dict[str, Any]], least: int = 1) -> Rows:
            return [
                name(key) | {"measure": measure} | row
                for (each, measure), sums in found.differences.items()
                if each == by
                for key, row in sums.rows(least)
            ]

        words = rows("word", lambda word: {"word": word}, least=2)
        agreement = {name: Estimate.of(values) for name, values in found.agreement.items()}
        return cls(
            *(sides.a.label, sides.b.label, sides.by, sides.paired, n, found.changed_by),
            notes=notes,
            overall=rows("overall", lambda _: {}),
            agreement=[
                {"of": name} | each.named("agreement")
                for name, each in agreement.items()
                if each.mean is not None
            ],
            heads=rows("head", lambda head: {"head": head}),
            layers=rows("layer", lambda layer: {"layer": layer}),
            real_heads=rows("real_head", lambda n: {"layer": n // width, "head": n % width}),
            words=sorted(
                words, key=lambda row: (row["measure"], _is_rare(row), -clearness(row), row["word"])
            ),
            sentences=found.changed,
            sampled=n < sides.of,
            provenance=provenance,
        )


def provenance_of(sides: Sequence[Side]) -> dict[str, list[str]]:
    """By the run's name, and by its database too if the runs are in several."""
    found, elsewhere = {}, len({side.database.label for side in sides}) > 1
    for side in sides:
        made, settings = (
            side.database.transact(read_provenance, side.run.id, write=False),
            side.run.settings,
        )
        facts = [("model", f"{model_name(settings)}, revision {settings.revision}"), *made.facts()]
        run = side.run.name + f" in {side.database.label}" * elsewhere
        found[run] = [f"{name}: {value}" for name, value in facts]
    return found


def clearness(row: dict[str, Any]) -> float:
    """The distance of a difference's interval from 0. A rare word needs a larger difference."""
    low, high = row["difference_interval"] or (-1e300, 1e300)
    return float(max(low, -high))


def _is_rare(row: dict[str, Any]) -> bool:
    """Rare words are listed last: among thousands, some have a narrow interval by luck."""
    return bool(min(row["n_a"], row["n_b"]) < 5)


def notes_on(sides: Sides, found: RunningComparison, n: int) -> Iterator[str]:
    a, b = sides.a.run, sides.b.run
    if n < sides.of:
        yield f"This is a random sample, of {n:,} among {sides.of:,}."
    if differences := [
        each for each in b.settings.differences(a.settings) if "revision" not in each
    ]:
        yield f"{sides.b.label} has {'; '.join(differences)}."
    if not found.same_shape:
        shapes = " and ".join(f"{run.n_layers} layers of {run.n_heads} heads" for run in (a, b))
        lacking = "head" if found.same_depth else "head or layer"
        yield f"The models have {shapes}: no {lacking} has a partner."
    lengths = [fmean(length for _, length in side.sentences) for side in (sides.a, sides.b)]
    if a.settings.of_patches and lengths[0] != lengths[1]:
        yield (
            "An image has {:.0f} tokens in A and {:.0f} in B. Flow per token, entropies and the "
            "special tokens' share depend on that number, so a difference in them need not come "
            "from the models' attention."
        ).format(*lengths)
    elif other_tokens := found.counts["other tokens"]:
        yield (
            f"The runs have different tokens in {other_tokens:,} of {count(n, 'pair')}, as from "
            "different tokenizers or templates. A text has on average {:.1f} tokens in A and "
            "{:.1f} in B. Flow per token, entropies and the special tokens' share depend on the "
            "tokens, so a difference in them need not come from the models' attention."
        ).format(*lengths)
    if found.heads and a.settings.chained:
        yield CHAINS
    if found.heads or (found.same_shape and a.settings.joint and b.settings.joint):
        yield WHOSE_FLOW
    if not (a.network.has_tokens and b.network.has_tokens):
        yield "To compare words, both runs need --nodes tokens."
    elif not (found.of_words or a.settings.of_patches):
        yield "To compare words, both runs need --store tokens, or a score for tokens in common."
    if any(cut := [found.counts[f"truncated in {side}"] for side in "AB"]):
        yield "Truncated: {:,} in A, and {:,} in B. A word counts where it was read.".format(*cut)
    if dry := found.counts["no flow"]:
        yield f"Nothing flows in {count(dry, 'text')}, so those have no shares or entropies."
    if other := found.counts["explained"]:
        yield (
            f"In {count(other, 'pair')} the sides explain different labels or answers, and so do "
            "their numbers; --label, or a given answer, would make that the same."
        )
    elif len(found.explained) > 1:
        yield MIXED_LABELS
    notes = (first_token_note(side.database, side.run) for side in (sides.a, sides.b))
    yield from islice(filter(None, notes), 1)
    if (a.triangular or b.triangular) and "positions" not in found.agreement:
        yield (
            "Position alone explains much of a decoder's flow. For a baseline, compare a run with "
            "the same one under --shuffle-words."
        )
