"""Plain text: one sentence a line."""

from collections.abc import Iterable, Iterator

from attnflow.producer.readers.row import Row


def read_text(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if text := line.strip().removesuffix("\x1a"):  # DOS ended files with Ctrl-Z.
            yield Row(text, number)
