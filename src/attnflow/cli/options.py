"""Options that several commands share. Their values are checked by the API, not here."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from click import option

from attnflow import settings

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def choices(names: Iterable[str]) -> str:
    return "|".join(names)


db = option(
    "--db",
    envvar="ATTNFLOW_DB",
    show_envvar=True,
    metavar="PATH|URL",
    help="A SQLite file or a PostgreSQL URL.  [default: attnflow.db]",
)
device = option(
    "--device",
    default="auto",
    metavar="auto|cpu|cuda:N|mps",
    help="Where the model runs.  [default: CUDA, then MPS, then CPU]",
)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")

flows = together(
    option(
        "--model",
        default=settings.DEFAULT_MODEL,
        show_default=True,
        metavar="ID|FOLDER",
        help="A Hugging Face model.",
    ),
    option("--revision", help="A branch, tag or commit of the model."),
    option(
        "--max-tokens",
        type=int,
        metavar="N",
        help="Cut longer text.  [default: the model's limit, at most 512]",
    ),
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
)

storage = together(
    option("--name", help="The run's name.  [default: the file's stem and a hash]"),
    option(
        "--store",
        metavar=choices(settings.STORES),
        help="The finest detail to keep.  [default: tokens]",
    ),
    option(
        "--top-edges",
        type=int,
        metavar="K",
        help="Store the K edges with most flow in each layer of each head.",
    ),
    option("--batch-tokens", type=int, metavar="N", help="The most tokens in a batch."),
)

reading = together(
    option("--encoding", help="The files' text encoding.  [default: detected]"),
)
