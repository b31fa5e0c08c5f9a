"""Options that several commands share. Their values are checked by the API, not here."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from click import FloatRange, option

from attnflow.core import settings
from attnflow.producer.options import FORMATS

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
    envvar="ATTNFLOW_DEVICE",
    show_envvar=True,
    metavar="auto|cpu|cuda:N|mps",
    help="Where the model runs.  [default: CUDA, then MPS, then CPU]",
)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")

broker = option(
    "--broker",
    envvar="ATTNFLOW_BROKER",
    show_envvar=True,
    metavar="URL",
    help="Redis.  [default: redis://127.0.0.1:6379/0]",
)
servers = together(db, broker)
tensor_budget = option(
    "--tensor-budget",
    metavar="SIZE",
    help="The most tensors between the stages, for all the database's runs.  [at first: 1GiB]",
)
timeout = option(
    "--timeout", type=FloatRange(0), metavar="SECONDS", help="Give up waiting, with status 1."
)
model = option(
    "--model",
    default=settings.DEFAULT_MODEL,
    show_default=True,
    metavar="ID|FOLDER",
    help="A Hugging Face model.",
)

storage = together(
    option(
        "--target-field",
        metavar="NAME",
        help="Each sentence's target: a word's index, or START:END.",
    ),
    option("--append", is_flag=True, help="Add these sentences to the run --name."),
    option("--dry-run", is_flag=True, help="Show how the corpus is read, and store nothing."),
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
    tensor_budget,
)

reading = together(
    option(
        "--format",
        metavar="NAME",
        help=f"{', '.join(FORMATS)}.  [default: detected]",
    ),
    option(
        "--text-field",
        multiple=True,
        metavar="NAME",
        help="Repeat it for several sentences from each record.",
    ),
    option("--pair-field", metavar="NAME", help="The second sentence of a pair."),
    option("--id-field", metavar="NAME", help="Stored as external_id.  [default: id]"),
    option("--encoding", metavar="NAME", help="The files' text encoding.  [default: detected]"),
    option(
        "--delimiter", metavar="MARK|tab", help="What divides a table's cells.  [default: detected]"
    ),
    option("--quoting", metavar="csv|none", help="Whether quotes enclose cells, or are text."),
    option(
        "--header/--no-header", default=None, help="Without a header, columns are named 1, 2, ..."
    ),
    option("--sheet", metavar="NAME", help="A workbook's sheet."),
    option("--limit", type=int, metavar="N", help="Take only the first N records."),
    option("--sample", type=int, metavar="N", help="Take N records at random."),
    option("--seed", type=int, metavar="S", help="For --sample.  [default: 0]"),
)
