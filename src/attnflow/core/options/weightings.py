"""What each `--weights` needs and costs. Its function, of that name, is in `flow/weightings.py`."""

from typing import NamedTuple


class Weighting(NamedTuple):
    label: str  # What to call its capacities.
    memory: int  # On the device, in multiples of the attention's own size.
    explains: bool  # It comes from a backward pass through a prediction.
    signed: bool = False  # Negative weights count.
    conserved: bool = False  # The weights and the residual stream's part add up to the score.


# A backward pass keeps every layer's activations, and a gradient beside each attention weight.
WEIGHTINGS = {
    "attention": Weighting("attention", 1, explains=False),
    "gradient": Weighting("gradient weight", 4, explains=True),
    "signed": Weighting("positive weight", 4, explains=True, signed=True),
    "relevance": Weighting("positive relevance", 4, explains=True, signed=True, conserved=True),
}
