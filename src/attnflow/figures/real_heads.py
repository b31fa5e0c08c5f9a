"""What all figures of heads share: their names, and the maps of a joint network's real heads."""

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.options.settings import Settings
from attnflow.flow.sentence import SentenceFlows


def head_title(settings: Settings, head: int) -> str:
    """As on an axis: "head 3", or "mean"."""
    return "head " * (head >= 0) + settings.head_label(head)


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
    if not settings.weighting.explains and settings.drop == "none":
        tied = "layer 0" if settings.keys_first else "the last layer"
        notes.append(f"Every head's rows sum to 1, so the heads of {tied} always tie.")
        if settings.target != "all":
            notes.append("With one target, the last layer's heads and the cut's heads also tie.")
    return " ".join(notes)
