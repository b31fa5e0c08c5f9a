"""What all figures of heads share: their names, and the maps of a joint network's real heads."""

from collections.abc import Iterator

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.options.settings import Settings
from attnflow.core.options.wording import CHAINS, head_label
from attnflow.flow.sentence import SentenceFlows

FIXED_ATTENTION = (
    "A head's flow counts only its positive relevance. Relevance also misses heads that steer "
    "other heads' attention; `attnflow patch` finds those."
)
_LISTED = 6


def network_kind(settings: Settings) -> str:
    """The heading over the `head_label` of each network."""
    return "chain" if settings.chained else "heads"


def heads_heading(settings: Settings) -> tuple[str, str]:
    """The title of a section with a row for each network, and a note on what a chain is."""
    return ("Chains of heads", CHAINS) if settings.chained else ("Heads", "")


def head_title(settings: Settings, head: int) -> str:
    """As on an axis: "chain 3", or "mean"."""
    return "chain " * (head >= 0) + head_label(settings, head)


def head_maps(analysis: SentenceFlows) -> dict[str, Floats]:
    """Arrays (layer, head), by title. There are none unless the network is joint."""
    if (shared := analysis.layer_head_flows) is None:
        return {}
    with np.errstate(invalid="ignore"):
        flow = shared.flow / analysis.max_flow[0]
    return {"share of its layer's flow": flow, "share of the cut": shared.cut_share}


def how_to_read(settings: Settings) -> str:
    """Warns of the patterns in the maps that follow from the settings, not from the model."""
    notes = ["The residual takes the rest of the flow and of the cut."] * bool(settings.residual)
    if not settings.weighting.explains and not settings.drops:
        tied = "layer 0" if settings.keys_first else "the last layer"
        notes.append(f"Every head's rows sum to 1, so the heads of {tied} always tie.")
        if settings.target != "all":
            notes.append("With one target, the last layer's heads and the cut's heads also tie.")
    if settings.weighting.conserved:
        notes.append(FIXED_ATTENTION)
    return " ".join(notes)


def signed_heads(analysis: SentenceFlows) -> Iterator[str]:
    """The real heads with most relevance of each sign, as LAYER.HEAD."""
    if (relevance := analysis.layer_head_relevance) is None:
        return
    for side, sign in (("for", 1), ("against", -1)):
        order = np.argsort(-sign * relevance, axis=None, kind="stable")[:_LISTED]
        places = np.transpose(np.unravel_index(order, relevance.shape)).tolist()
        listed = (
            f"{a}.{b} {relevance[a, b]:+.2g}" for a, b in places if sign * relevance[a, b] > 0
        )
        yield f"Heads with most relevance {side}: {', '.join(listed) or 'none'}"
