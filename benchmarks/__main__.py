"""python -m benchmarks CORPUS [NAME...]"""

from importlib import import_module
from pathlib import Path

import click

NAMES = (
    "solver",
    "run",
    "worker",
    "growth",
    "dispatcher",
    "ingest",
    "queries",
    "scores",
    "findings",
)


@click.command()
@click.argument("corpus", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(corpus: Path, names: tuple[str, ...]) -> None:
    """Run the benchmarks, or those named, on a text file with one sentence a line."""
    for name in names or NAMES:
        import_module(f"benchmarks.{name}").main(corpus.resolve())


if __name__ == "__main__":
    main()
