"""The options that decide the numbers, for `show`, `run` and `submit`."""

from click import option

from attnflow.cli.options import choices, model, together
from attnflow.core import settings

loading = together(
    option("--revision", help="A branch, tag or commit of the model."),
    option(
        "--max-tokens",
        type=int,
        metavar="N",
        help="Cut longer text.  [default: the model's limit, at most 512]",
    ),
)
flows = together(
    model,
    loading,
    option(
        "--preset",
        metavar=choices(settings.PRESETS),
        help="A set of the options below, which override it.",
    ),
    option(
        "--heads",
        metavar="each|mean|0,3,7",
        help="A network for each head, for their mean, or for some.",
    ),
    option("--direction", metavar=choices(settings.DIRECTIONS), help="Which way the edges point."),
    option("--drop", metavar=choices(settings.DROPS), help="Remove these tokens, and renormalise."),
    option("--residual", type=float, metavar="R", help="Use (1 - R) * attention + R * identity."),
    option(
        "--target",
        metavar=choices([*settings.TARGETS, "N"]),
        help="The last level's nodes that reach the sink.",
    ),
    option(
        "--weights",
        metavar=choices(settings.WEIGHTS),
        help="Attention; or that times the prediction's gradient, cut off at 0 or signed.",
    ),
    option(
        "--label",
        metavar="CLASS",
        help="The class that gradients explain.  [default: the predicted one]",
    ),
    option(
        "--scores",
        metavar="A,B|none",
        help=f"Numbers for each input token: {', '.join(settings.SCORES)}.",
    ),
    option(
        "--samples",
        type=int,
        metavar="N",
        help="Orders to draw for Shapley values above 12 tokens.  "
        f"[default: {settings.DEFAULT_SAMPLES}]",
    ),
    option(
        "--solver",
        metavar=choices(settings.SOLVERS),
        help="The flow closest to the attention, or the paper's: SciPy's Dinic.",
    ),
)
