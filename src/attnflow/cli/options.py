"""Options that several commands share. Their values are checked by the API, not here."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from click import FloatRange, IntRange, option

from attnflow.core.options.declaring import flags_of
from attnflow.core.options.presets import PRESETS
from attnflow.core.options.settings import Settings
from attnflow.helpers.checks import flag
from attnflow.producer.options import Reading, Storing

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def declared(options: Any, *only: str, but: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Add a flag for each field of a dataclass of options. A flag that is not given is None."""

    def flag_for(name: str, negated: bool = False, **details: Any) -> Any:
        names = flag(name) + (f"/{flag(f'no_{name}')}" if negated else "")
        return option(names, name, default=None, **details)

    flags = flags_of(options)
    return together(*(flag_for(name, **flags[name]) for name in only or flags if name not in but))


def listening(what: str, port: int, login: str) -> Callable[[Command], Command]:
    ports: Any = {"type": IntRange(1, 65535), "default": port, "metavar": "N"}
    where = f"{what}'s address. Any but loopback needs {login}=user:password."
    return together(
        option("--port", show_default=True, help=f"{what}'s port.", **ports),
        option("--address", default="127.0.0.1", show_default=True, help=where),
    )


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
    envvar="ATTNFLOW_DEVICE",
    show_envvar=True,
    metavar="auto|cpu|cuda:N|mps",
    help="Where the model runs; cuda:0,cuda:1 spreads it.  [default: CUDA, then MPS, then CPU]",
)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")

broker = option(
    "--broker",
    envvar="ATTNFLOW_BROKER",
    show_envvar=True,
    metavar="URL",
    help="Redis.  [default: that of your `up`, or else redis://127.0.0.1:6379/0]",
)
servers = together(db, broker)
tensor_store = option(
    "--tensor-store",
    envvar="ATTNFLOW_TENSOR_STORE",
    show_envvar=True,
    metavar="URL,URL|FOLDER",
    help="Redis servers or a shared folder, for the tensors.  [default: the broker]",
)
tensor_budget = declared(Storing, "tensor_budget")
timeout = option(
    "--timeout", type=FloatRange(0), metavar="SECONDS", help="Give up waiting, with status 1."
)

_STORED = ("store", "top_edges", "top_scores")
flows = together(
    option(
        "--preset",
        metavar="|".join(PRESETS),
        help="explain: the words behind a prediction; cite: the sentences behind an answer; "
        "heads: each chain's flow of plain attention; the others are published methods. Options "
        "override it.  [default: heads]",
    ),
    declared(Settings, but=_STORED),
)
corpus = together(
    option("--dry-run", is_flag=True, help="Show how the corpus is read, and store nothing."),
    declared(Settings, *_STORED),
    declared(Storing),
    declared(Reading),
)


section = together(
    option("--section", metavar="NAME", help="Save only this section; the page gives its name."),
    option("--size", metavar="WxH", help="The size of that section's chart, in inches."),
)
allow_host = option(
    "--allow-host", multiple=True, metavar="NAME", help="Another name that leads to this machine."
)


counterfactual_field = option(
    "--counterfactual-field",
    required=True,
    metavar="NAME",
    help="The field of the run's corpus with each sentence's other text, of as many tokens.",
)
experiment = together(
    option("--sample", type=int, metavar="N", help="Only N sentences, at random."),
    option(
        "--seed",
        type=int,
        default=0,
        metavar="S",
        help="For the random choice of sentences.  [default: 0]",
    ),
    option("--replace", is_flag=True, help="Drop the run's stored results of this kind."),
    option(
        "--submit", is_flag=True, help="Use the cluster. After `wait`, repeat this for the results."
    ),
)
