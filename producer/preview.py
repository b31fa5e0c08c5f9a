"""--dry-run: how a corpus would be read, and an estimate of the run's size on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from attnflow.core.options.values import ANSWER_TARGET
from attnflow.core.text.records import Record, Tokenized
from attnflow.producer.corpus import Corpus
from attnflow.producer.disk_choices import DiskChoices
from attnflow.producer.disk_size import disk_bytes
from attnflow.producer.ingest import windows

if TYPE_CHECKING:
    from attnflow.attention.tokenizing.reader import Reader

_SHOWN = 5


@dataclass
class Preview:
    name: str
    first: list[tuple[Record, list[str]]] = field(default_factory=list)
    """The first records, with their tokens."""
    total: int = 0
    truncated: int = 0
    failed: int = 0
    failures: list[Record] = field(default_factory=list)
    """The first few records that would fail."""
    longest: Record | None = None
    longest_tokens: int = 0
    disk_bytes: int = 0
    targets: list[str | None] = field(default_factory=list)
    """For each of the first records, the text of its target; None if the whole text is."""
    other_disk_bytes: dict[str, int] = field(default_factory=dict)
    """What it would take instead, by options such as "--files DIR --store inputs"."""


def preview_corpus(
    corpus: Corpus,
    tokenizer: "Reader",
    name: str,
    kind: str,
    counting: Callable[[str, int, int | None], None],
) -> Preview:
    found, spec = Preview(name), tokenizer.info.network(tokenizer.settings)
    choices = DiskChoices(spec, kind)
    for window in windows(corpus.records()):
        choices.add(window, tokenized := tokenizer.tokenize(window))
        for record, pieces in zip(window, tokenized, strict=True):
            found.total += 1
            found.truncated += pieces.truncated
            found.failed += bool(pieces.error)
            found.disk_bytes += disk_bytes(spec, record, pieces, kind)
            if len(found.first) < _SHOWN:
                found.first.append((record, pieces.tokens))
                is_whole = tokenizer.settings.target in ("all", ANSWER_TARGET) or pieces.error
                found.targets.append(None if is_whole else _target_text(record, pieces))
            if pieces.error and len(found.failures) < _SHOWN:
                found.failures.append(record._replace(error=pieces.error))
            if len(pieces.tokens) > found.longest_tokens:
                found.longest, found.longest_tokens = record, len(pieces.tokens)
        counting("Tried", found.total, corpus.size)
    found.other_disk_bytes = choices.others(found.disk_bytes) if found.total else {}
    return found


def _target_text(record: Record, pieces: Tokenized) -> str:
    positions = pieces.encoding["target"].nonzero()[0]
    spans = [span for position in positions if (span := pieces.spans[position])]
    if len(spans) == len(positions) == positions[-1] - positions[0] + 1:
        return record.text[spans[0][0] : spans[-1][1]]
    return " ".join(pieces.tokens[position] for position in positions)
