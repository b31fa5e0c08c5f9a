"""Reading a corpus, with no model."""

from pathlib import Path

from attnflow.producer.corpus import open_corpus
from attnflow.producer.options import Reading


def records(source, **options):
    with open_corpus(source, Reading.take_from(options)) as corpus:
        return list(corpus.records())


def read(name, data, **options):
    """Save a file in the current folder, and read it."""
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return records(name, **options)


def texts(found):
    """None stands for a failed record."""
    return [None if record.error else record.text for record in found]
