"""What figures and messages call the things that depend on a run's options."""

from attnflow.core.options.options import Options
from attnflow.core.options.values import MEAN_HEAD

TO_EXPLAIN = "These flows describe attention. To explain a prediction, use --preset explain."
CHAINS = (
    "A chain is not one head: chain 3 joins head 3 of every layer. For single heads, use --heads "
    "joint."
)


def model_name(options: Options) -> str:
    """For a heading, with any dtype other than float32."""
    return options.model if options.dtype == "float32" else f"{options.model} in {options.dtype}"


def capacity_name(options: Options) -> str:
    """Such as "raw attention"."""
    label = options.weighting.label
    if options.weighting.explains:
        return label
    return f"adjusted {label}" if options.residual or options.drops else f"raw {label}"


def head_name(options: Options, head: int) -> str:
    """The network that the SQL views number `head`."""
    if head != MEAN_HEAD:
        return f"chain {head}"
    return "the joint network" if options.joint else f"the {head_label(options, head)} of heads"


def head_label(options: Options, head: int) -> str:
    """A short `head_name`, for a table or an axis."""
    if head != MEAN_HEAD:
        return str(head)
    if options.joint:
        return "joint"
    return "sum" if options.weighting.conserved else "mean"
