"""A run's status in words."""

from typing import TYPE_CHECKING

from attnflow.core.options.wording import TO_EXPLAIN
from attnflow.helpers.text import count, duration, place, printable

if TYPE_CHECKING:
    from attnflow.db.read.status import Status


def pace(status: "Status") -> str:
    """As in '1,200 of 2,001 sentences, 85 a second, 9s left'."""
    parts = [f"{status.done:,} of {count(status.total, 'sentence')}"]
    if status.heads_solved:
        parts.append(f"{count(status.heads_solved, 'network')} solved in the rest")
    if status.failed:
        parts.append(f"{status.failed:,} failed")
    if status.rate and not status.waiting_for:
        parts.append(
            f"{status.rate:,.0f} a second" if status.rate >= 10 else f"{status.rate:.2g} a second"
        )
    if status.seconds_left is not None:
        parts.append(f"{duration(status.seconds_left)} left")
    return ", ".join(parts)


def truncation(status: "Status") -> str:
    return (
        f"{count(status.truncated, 'sentence')} truncated, so the model did not read the end; "
        "the column sentences.n_unread_tokens says how much"
    )


def how_to_explain(task: str | None) -> str:
    """For a run of plain attention. `task` is that of its provenance."""
    if task == "":
        return "These flows describe attention, and explain no prediction."
    if task == "image and text":
        return (
            "These flows describe attention. To explain an image's similarity to a text, use "
            "--preset explain with that text as --label."
        )
    return TO_EXPLAIN


def describe(status: "Status") -> str:
    lines = [f"{status.run} ({status.model}): {status.state}, {pace(status)}"]
    if status.caveat:
        lines.append(f"  {status.caveat}")
    if status.truncated:
        lines.append(f"  {truncation(status)}")
    if status.unfinished_search:
        lines.append(f"  {status.unfinished_search}")
    if (limit := status.limited_by) and not status.waiting_for:
        stage = "reading" if limit.stage == "reading" else f"the {limit.stage}"
        lines.append(f"  Limited by {stage}, {limit.share:.0%} of the time: {limit.remedy}")
    lines += [f"  Waiting: {reason}" for reason in status.waiting_for]
    for failure in status.failures:
        where = place(failure.source, failure.line)
        lines.append(f"  Sentence {failure.sentence}{where} failed: {failure.error}")
    if (more := status.failed - len(status.failures)) > 0:
        lines.append(f"  ... and {more:,} more; the view `sentences` gives each one's error")
    experiments = (line for each in status.experiments for line in describe(each).split("\n"))
    return "\n".join([*map(printable, lines), *(f"  {line}" for line in experiments)])
