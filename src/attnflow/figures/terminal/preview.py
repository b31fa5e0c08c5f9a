"""What `--dry-run` prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import count, place, printable

if TYPE_CHECKING:
    from attnflow.producer.preview import Preview

_WIDTH = 200


def describe_preview(preview: "Preview") -> str:
    return "\n".join(
        printable(line if len(line) <= _WIDTH else line[:_WIDTH] + "...")
        for line in _lines(preview)
    )


def _lines(preview: "Preview") -> Iterator[str]:
    for index, (record, tokens) in enumerate(preview.first):
        yield f"Sentence {index}{place(record.source, record.line)}"
        shown = {
            "field": record.field,
            "id": record.external_id,
            "text": record.text,
            "tokens": " ".join(tokens) or None,
            "target": preview.targets[index],
            "label": record.label,
            "versus": record.versus,
            "answer": record.answer,
            "meta": record.meta,
        }
        yield from (f"  {name:7}{value}" for name, value in shown.items() if value is not None)
    yield ""
    yield (
        f"{count(preview.total, 'sentence')}: {preview.truncated:,} would be truncated, "
        f"{preview.failed:,} would fail."
    )
    for record in preview.failures:
        field = f", {record.field}" if record.field else ""
        yield f"  Record {record.record}{field}{place(record.source, record.line)}: {record.error}"
    if longest := preview.longest:
        yield (
            f"The longest has {preview.longest_tokens:,} "
            f"tokens{place(longest.source, longest.line)}: {longest.text}"
        )
    yield f"The run {preview.name} would take about {format_size(preview.disk_bytes)} on disk."
    for options, size in preview.other_disk_bytes.items():
        yield f"  {format_size(size):>9} with {options}"
    yield "Nothing was stored."
