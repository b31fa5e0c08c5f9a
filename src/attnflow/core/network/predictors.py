"""The positions that a model predicts from, when gradients explain its prediction."""

import numpy as np

from attnflow.core.arrays import Bools
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Encoding

NO_MASK = (
    "it has no mask token for the model to predict; put in the model's own, such as [MASK] or "
    "<mask>, or name a --target. To explain an answer, choose a --model that writes text"
)


def predictors(encodings: Encoding, settings: Settings) -> Bools:
    """A mask (..., token) of the positions that predict; all False for plain attention."""
    if settings.predictor in ("target", "mask"):
        return np.array(encodings[settings.predictor])
    flags = np.full(encodings.shape, settings.predictor == "all")
    if settings.predictor in ("first", "last"):
        flags[..., 0 if settings.predictor == "first" else -1] = True
    return flags


def missing_prediction(encoding: Encoding, settings: Settings) -> str | None:
    """The reason, if a sentence has no prediction to explain."""
    if not settings.weighting.explains:
        return None
    flags = predictors(encoding, settings)
    if not flags.any():
        return NO_MASK
    if not (flags & encoding["kept"]).any():
        return f"--drop {settings.drop} removes the token that the model predicts from"
    return None
