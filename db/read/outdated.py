"""A run that was begun with other mathematics: it is never continued, but it can be repeated."""

import shlex
from collections.abc import Iterator

from sqlalchemy import Connection, func, select

from attnflow.core.options.declaring import flags_of
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import ANSWER_TARGET, FIELD_TARGET
from attnflow.core.text.spans import NAMED
from attnflow.db.runs import RunSpec, read_run
from attnflow.db.schema.tables import sentences
from attnflow.errors import RunConflictError
from attnflow.helpers.checks import as_typed, flag, switch_flag
from attnflow.version import MATHS_VERSION

_MOST_FILES = 5
_LEFT_TO_THE_MODEL = ("drop", "start_token", "target")  # So they are always given.
# The settings that say that a field of the corpus was read. A run does not store that field's name.
_FROM_FIELDS = {
    ("target", FIELD_TARGET): "--target-field",
    ("target", ANSWER_TARGET): "--answer-field",
    ("spans", NAMED): "--spans-field",
}


def refuse_to_continue(connection: Connection, run: RunSpec) -> None:
    """Raise an error if the run has older mathematics, and sentences without results."""
    row = read_run(connection, run.id)
    if run.maths_version < MATHS_VERSION and (row.reading or row.done < row.total):
        raise RunConflictError(why_not_continued(connection, run))


def why_not_continued(connection: Connection, run: RunSpec, command: str | None = None) -> str:
    """`command` repeats the run. By default it is put together from what the run has stored."""
    if run.refusal or run.maths_version > MATHS_VERSION:
        return run.refusal or f"The run {run.name} was begun by a newer attnflow; upgrade."
    start = (
        f"The run {run.name} was begun by an attnflow whose mathematics has been corrected since, "
        "so it cannot be continued. Its results stay readable. To repeat it"
    )
    if command:
        return f"{start}, use: {command}"
    words = ["attnflow", "run", *_files(connection, run), *_flags(run.settings)]
    command = shlex.join([*words, "--name", new_name(run.name)])
    return (
        f"{start}, add the options that chose your corpus's fields (such as --text-field, "
        f"--pair-field or --label-field) to: {command}"
    )


def new_name(name: str) -> str:
    return f"{name}-again"


def _files(connection: Connection, run: RunSpec) -> list[str]:
    source = sentences.c.source
    named = select(source).filter_by(run_id=run.id).group_by(source)
    files = connection.scalars(named.order_by(func.min(sentences.c.sentence))).all()
    return [*files] if 0 < len(files) <= _MOST_FILES and all(files) else ["CORPUS"]


def _flags(settings: Settings) -> Iterator[str]:
    defaults = Settings()
    for name, details in flags_of(Settings).items():
        value = getattr(settings, name)
        if value == getattr(defaults, name) and name not in _LEFT_TO_THE_MODEL:
            continue
        if name == "target" and (settings.generate or settings.answer):  # Those imply it.
            continue
        if (name, value) in _FROM_FIELDS:
            yield from (_FROM_FIELDS[name, value], "FIELD")
        elif isinstance(value, bool):
            yield switch_flag(name, value)
        elif details.get("multiple"):
            yield from (word for each in value for word in (flag(name), each))
        else:
            yield from (flag(name), as_typed(value))
