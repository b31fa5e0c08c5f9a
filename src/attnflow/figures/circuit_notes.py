"""What a reader of a run's circuits should know, for a terminal or a page."""

from attnflow.core.circuits.faithfulness import NEAR
from attnflow.db.read.circuits import FoundCircuits
from attnflow.helpers.text import count

_LARGE_MISS = 0.5


def describe_circuits(found: FoundCircuits, score_name: str) -> list[str]:
    first = found.sizes[0]
    notes = [
        f"The circuits were found on {count(found.n_finding, 'sentence')}, and measured on "
        f"{count(first.n_sentences, 'other')}. The score is {score_name}. It is "
        f"{first.text_score:.3g} on those texts, and {first.counterfactual_score:.3g} on their "
        f"counterfactuals, {found.field}: a faithfulness of 1 and of 0.",
        _advice(found),
    ]
    if over := [f"{each.n_edges:,}" for each in found.sizes if each.verdict == "overshoots"]:
        notes.append(
            f"With {', '.join(over)} edges the circuit overshoots, which is a failure too: it "
            "lacks parts that work against the answer."
        )
    return notes


def _advice(found: FoundCircuits) -> str:
    if not found.sizes[0].interval:
        return (
            "The counterfactuals do not clearly move the mean score, so faithfulness has no "
            "interval and no circuit is recommended. Use more sentences, or counterfactuals that "
            "all move the score the same way."
        )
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
