"""What a reader of a run's circuits should know, for a terminal or a page."""

from collections.abc import Iterable, Iterator

from attnflow.core.circuits.faithfulness import NEAR, Faithfulness
from attnflow.db.read.circuits import FoundCircuits
from attnflow.helpers.text import count

_LARGE_MISS, _FEW_SENTENCES = 0.5, 10
_NOTHING = 1e-4  # A smaller faithfulness is rounding.


def describe_circuits(found: FoundCircuits, score_name: str) -> Iterator[str]:
    first = found.sizes[0]
    yield (
        f"The circuits were found on {count(found.n_finding, 'sentence')}, and measured on "
        f"{count(first.n_sentences, 'other')}. The score is {score_name}. A faithfulness of 1 is "
        f"the texts' mean score, {first.text_score:.3g}; and 0 is that of their counterfactuals in "
        f"the field {found.field!r}, {first.counterfactual_score:.3g}."
    )
    if first.interval:
        yield _advice(found)
    if over := _listed(each for each in found.sizes if "overshoot" in each.verdict):
        yield (
            f"With {over} edges the faithfulness is far above 1, which is a failure too: the "
            "circuit lacks parts that work against the answer."
        )
    if idle := _listed(x for x in found.sizes if x.interval and _is_idle(x)):
        yield f"With {idle} edges no whole path was found, so the circuit does nothing."


def doubts_about(found: FoundCircuits) -> Iterator[str]:
    """What makes all of a run's faithfulness unsure."""
    first = found.sizes[0]
    if is_few := first.n_sentences < _FEW_SENTENCES:
        yield (
            f"Only {count(first.n_sentences, 'sentence')} tested the circuits, which is too few to "
            "rely on. A search on 64 is usually enough."
        )
    if not first.interval:
        cause = (
            f"the counterfactuals raise the score in {found.n_rising:,} of "
            f"{count(first.n_sentences, 'sentence')}, and do not clearly move its mean"
        )
        if is_few and found.n_rising in (0, first.n_sentences) and first.faithfulness is not None:
            cause = "so few sentences do not show that the counterfactuals move the score"
        yield f"Faithfulness has no interval, and no circuit is recommended, because {cause}."


def _advice(found: FoundCircuits) -> str:
    if not found.recommended:
        return (
            f"No circuit is within {NEAR} of 1, so none is recommended. Try larger --edges, or "
            "more sentences, with --replace."
        )
    (best,) = (each for each in found.sizes if each.n_edges == found.recommended)
    advice = f"Recommended: {count(best.n_edges, 'edge')}, the smallest circuit within {NEAR} of 1."
    if any(abs(end - 1) > 2 * NEAR for end in best.interval or ()):
        advice += " Its interval is wide; more sentences would narrow it."
    if best.miss and best.miss > _LARGE_MISS:
        advice += " It is faithful on average, but misses single sentences by far."
    return advice


def _is_idle(circuit: Faithfulness) -> bool:
    return all(abs(end) < _NOTHING for end in circuit.interval or ())


def _listed(circuits: Iterable[Faithfulness]) -> str:
    return " or ".join(f"{each.n_edges:,}" for each in circuits)
