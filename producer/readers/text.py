"""Plain text: one sentence a line."""

from collections.abc import Iterable, Iterator

from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row


def read_text(lines: Iterable[str], source: str, reading: Reading) -> Iterator[Row]:
    """Blank lines are left out, except beside an --answer-file, whose lines they must match."""
    warned = False
    for number, line in enumerate(lines, 1):
        text = line.strip().removesuffix("\x1a")  # DOS ended files with Ctrl-Z.
        if "\r" in text and not warned:
            warned = True
            reading.warn(
                f"{source}, line {number}: a carriage return (CR) is read as part of the "
                "sentence, since the file's lines end in line feeds (LF). If a CR is meant to end "
                "a line, replace it with an LF."
            )
        if text or reading.answer_file:
            yield Row(text, number)
