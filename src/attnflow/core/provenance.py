"""How a result was made: the command or call, and the software and devices that computed it."""

import json
import platform
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import pairwise
from os import PathLike, fspath
from typing import Any, NamedTuple, Self

from attnflow.helpers.urls import redact
from attnflow.version import VERSION

# The command line's arguments, while it runs.
ARGUMENTS: ContextVar[Sequence[str] | None] = ContextVar("arguments", default=None)
_MOST = 20  # A run that is resumed or appended to for months keeps the first of each.


class Provenance(NamedTuple):
    commands: tuple[str, ...] = ()
    computed_with: tuple[dict[str, str], ...] = ()
    task: str | None = None  # The kind of the model's prediction; "" if it makes none.

    @classmethod
    def from_json(cls, text: str | None) -> Self:
        given = json.loads(text or "{}")
        lists = (tuple(given.get(name, ())) for name in ("commands", "computed_with"))
        return cls(next(lists), next(lists), given.get("task"))

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    def joined(self, other: "Provenance") -> "Provenance":
        task = self.task if other.task is None else other.task
        commands = _with_new(self.commands, other.commands)
        return Provenance(commands, _with_new(self.computed_with, other.computed_with), task)

    def facts(self) -> Iterator[tuple[str, str]]:
        yield from (("command", each) for each in self.commands)
        for each in self.computed_with:
            yield "computed with", ", ".join(f"{name} {value}" for name, value in each.items())
        if not (self.commands or self.computed_with):
            yield "provenance", "not recorded by the attnflow that made this run"


def software(device: str) -> dict[str, str]:
    """Of this process, which has a model loaded."""
    versions = {name: str(sys.modules[name].__version__) for name in ("torch", "transformers")}
    return {"attnflow": VERSION, **versions, "python": platform.python_version(), "device": device}


def describe_call(
    function: str,
    corpus: Any,
    options: Mapping[str, Any],
    renamed: str | None = None,
    of: str = "attnflow",
) -> str:
    """The command, or else the call, as given or for a `renamed` run. Neither has a password.

    >>> describe_call("run", ["Hi", "Yo"], {"model": "gpt2", "drop": None})
    "attnflow.run(<list>, model='gpt2')"
    """
    if (arguments := ARGUMENTS.get()) is not None:
        arguments = _with_name(arguments, renamed) if renamed else arguments
        call = shlex.join(["attnflow", *map(redact, arguments)])
    else:
        options = {**options, "name": renamed} if renamed else options
        given = [_shown(corpus) if _is_paths(corpus) else f"<{type(corpus).__name__}>"]
        given += [f"{name}={_shown(each)}" for name, each in options.items() if each is not None]
        call = f"{of}.{function}({', '.join(given)})"
    return call.encode(errors="backslashreplace").decode()


def _with_name(arguments: Sequence[str], name: str) -> list[str]:
    """
    >>> _with_name(["run", "--name", "old", "a.txt"], "new")
    ['run', 'a.txt', '--name', 'new']
    """
    pairs = pairwise(["", *arguments])
    others = [b for a, b in pairs if "--name" not in (a, b.partition("=")[0])]
    return [*others, "--name", name]


def _with_new(known: tuple[Any, ...], more: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*known, *(each for each in more if each not in known))[:_MOST]


def _is_paths(corpus: Any) -> bool:
    several = isinstance(corpus, list) and all(isinstance(each, PathLike) for each in corpus)
    return several or isinstance(corpus, str | PathLike)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(redact(str(fspath(value))) if isinstance(value, str | PathLike) else value)
