"""python -m benchmarks CORPUS [NAME...]"""

from importlib import import_module
from pathlib import Path

import click

from attnflow.errors import InputError
from attnflow.producer.corpus import open_corpus

NAMES = (
    "solver",
    "run",
    "replay",
    "worker",
    "growth",
    "dispatcher",
    "ceiling",
    "ingest",
    "queries",
    "files",
    "million",
    "explore",
    "scores",
    "explain",
    "answers",
    "long",
    "documents",
    "dtypes",
    "findings",
)
# With fewer, the noise in a command's start-up would drown its work.
_LEAST_SENTENCES = 1000


@click.command()
@click.argument("corpus", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(corpus: Path, names: tuple[str, ...]) -> None:
    """Run the benchmarks, or those named, on a corpus."""
    try:
        with open_corpus(corpus) as opened:
            texts = (record.text for record in opened.records() if not record.error)
            lines = [" ".join(text.splitlines()) for text in texts]
    except InputError as error:
        raise click.UsageError(str(error)) from None
    if not lines:
        raise click.UsageError(f"{corpus} has no sentence that can be read.")
    if (times := -(-_LEAST_SENTENCES // len(lines))) > 1:
        print(f"The corpus is too short to time, so it is taken {times} times over.")
    for name in names or NAMES:
        import_module(f"benchmarks.{name}").main(lines * times)


if __name__ == "__main__":
    main()
