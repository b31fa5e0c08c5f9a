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
from attnflow.helpers.checks import as_typed, flag
from attnflow.version import MATHS_VERSION

_MOST_FILES = 5
_LEFT_TO_THE_MODEL = ("drop", "start_token", "target")  # So they are always given.
_IMPLIED_BY_THE_CORPUS = (("target", FIELD_TARGET), ("target", ANSWER_TARGET), ("spans", NAMED))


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
    return f"{start}, add any options that read the corpus, such as --text-field, to: {command}"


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
        is_default = value == getattr(defaults, name) and name not in _LEFT_TO_THE_MODEL
        if is_default or (name, value) in _IMPLIED_BY_THE_CORPUS:
            continue
        if details.get("is_flag"):
            yield flag(name if value else f"no_{name}")
            continue
        for each in value if details.get("multiple") else [value]:
            yield from (flag(name), as_typed(each))
