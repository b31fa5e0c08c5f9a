"""--dry-run: how a corpus would be read, and an estimate of the run's size on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import ANSWER_TARGET, Settings
from attnflow.core.text.records import Record, Tokenized
from attnflow.producer.corpus import Corpus
from attnflow.producer.ingest import windows

if TYPE_CHECKING:
    from attnflow.attention.tokenizing.tokenizer import Tokenizer

_SHOWN = 5
# Measured bytes on disk, indexes and slack included: for a number in an array, for a head's rows,
# and for the row of a token or word.
_BYTES = {"sqlite": (12.3, 110, 26), "postgresql": (4.2, 150, 90)}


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


def preview_corpus(
    corpus: Corpus,
    tokenizer: "Tokenizer",
    name: str,
    dialect: str,
    counting: Callable[[str, int, int | None], None],
) -> Preview:
    found = Preview(name)
    for window in windows(corpus.records()):
        for record, pieces in zip(window, tokenizer.tokenize(window), strict=True):
            found.total += 1
            found.truncated += pieces.truncated
            found.failed += bool(pieces.error)
            found.disk_bytes += _disk_bytes(record, pieces, tokenizer, dialect)
            if len(found.first) < _SHOWN:
                found.first.append((record, pieces.tokens))
                is_whole = tokenizer.settings.target in ("all", ANSWER_TARGET) or pieces.error
                found.targets.append(None if is_whole else _target_text(record, pieces))
            if pieces.error and len(found.failures) < _SHOWN:
                found.failures.append(record._replace(error=pieces.error))
            if len(pieces.tokens) > found.longest_tokens:
                found.longest, found.longest_tokens = record, len(pieces.tokens)
        counting("Tried", found.total, corpus.size)
    return found


def _target_text(record: Record, pieces: Tokenized) -> str:
    positions = pieces.encoding["target"].nonzero()[0]
    spans = [span for position in positions if (span := pieces.spans[position])]
    if len(spans) == len(positions) == positions[-1] - positions[0] + 1:
        return record.text[spans[0][0] : spans[-1][1]]
    return " ".join(pieces.tokens[position] for position in positions)


def _score_numbers(
    pieces: Tokenized, settings: Settings, length: int, n_steps: int, dialect: str
) -> int:
    """How many numbers the scores take. In SQLite's JSON, a position counts as less than one."""
    n_spans, targets = len(pieces.text_spans), pieces.encoding["target"]
    n_targets = len({*pieces.encoding["span"][targets]}) if settings.pooled else int(targets.sum())
    n_nodes, cells = n_spans, 0
    if n_spans and n_steps:
        cells += n_spans * (1 + int(pieces.encoding["answer_span"][-1]))
    if not settings.pooled:
        most = settings.top_scores or length
        n_words = len(pieces.answer.words) if pieces.answer else n_steps * 3 // 4
        n_nodes += length
        cells += sum(min(length - step - 1, most) for step in range(n_steps))
        cells += n_words * min(len(pieces.words), most)
    for_node, for_cell = (2.2, 1.7) if dialect == "sqlite" else (4, 3)
    numbers = 0.0
    for score in map(SCORES.__getitem__, settings.scores):
        numbers += for_node * n_nodes * (n_targets if score.by_target and not n_steps else 1)
        numbers += for_cell * cells * (score.by_target or settings.weighting.explains)
    return round(numbers)


def _disk_bytes(record: Record, pieces: Tokenized, tokenizer: "Tokenizer", dialect: str) -> int:
    for_number, for_head, for_row = _BYTES[dialect]
    settings, n_layers, length = tokenizer.settings, tokenizer.info.n_layers, len(pieces.tokens)
    n_spans = len(pieces.text_spans)
    texts = (record.text, record.meta, record.source, *(word.tags for word in pieces.words))
    size = sum(map(len, filter(None, texts))) + pieces.encoding.nbytes
    size += for_row * (3 + length + len(pieces.words) + n_spans)
    if pieces.error:
        return size
    to_come = settings.generate or 0
    n_steps = len(pieces.answer.ids) if pieces.answer else to_come
    size += for_row * (n_steps + to_come)
    length += to_come
    for_real_head = 3 + settings.weighting.conserved * (1 + n_spans)
    numbers = n_layers * (6 + for_real_head * tokenizer.info.n_heads * settings.joint)
    numbers += _score_numbers(pieces, settings, length, n_steps, dialect)
    if settings.store != "heads":
        numbers += 2 * (n_layers + 1) * (n_spans + length * (not settings.pooled))
    if settings.store == "edges":
        pairs = tokenizer.info.layout.n_pairs(n_spans if settings.pooled else length)
        for_edge = 3 if dialect == "sqlite" else 4  # In JSON, positions are shorter than weights.
        # Only the predicting span has edges in the last layer of an explanation.
        n_full = n_layers - (settings.pooled and settings.weighting.explains)
        numbers += for_edge * n_full * min(pairs, settings.top_edges or pairs)
    return size + round(len(tokenizer.heads) * (for_head + for_number * numbers))
