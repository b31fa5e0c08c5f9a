"""An option is one field of a dataclass: its keyword, its flag, its check and its help."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import field, fields
from functools import partial
from typing import Any

from attnflow.helpers.checks import one_of, whole_number


def option(
    default: Any, check: Callable[[str, Any], Any], help: str | None = None, **flag: Any
) -> Any:
    """`check(name, value)` returns the value to keep. `flag` holds keywords for click."""
    return field(
        default=default, metadata={"check": check, "flag": help and {"help": help, **flag}}
    )


def choice(default: str | None, names: Collection[str], help: str) -> Any:
    return option(default, partial(one_of, choices=names), help, metavar="|".join(names))


def number(default: int | None, help: str, least: int = 1, metavar: str = "N") -> Any:
    return option(default, partial(whole_number, least=least), help, type=int, metavar=metavar)


def switch(default: bool, help: str, *, negated: bool = False) -> Any:
    """A boolean option. If it is on by default, or `negated`, it also gets a `--no-` flag."""
    negated = default or negated
    return option(default, lambda _, value: bool(value), help, is_flag=True, negated=negated)


def flags_of(options: Any) -> dict[str, Mapping[str, Any]]:
    """The options that a user may give."""
    return {each.name: flag for each in fields(options) if (flag := each.metadata.get("flag"))}


def take(options: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Pop a dataclass's options from `given`; return the checked values that are not None."""
    taken = [(each, given.pop(each.name, None)) for each in fields(options) if each.metadata]
    return {
        each.name: each.metadata["check"](each.name, value)
        for each, value in taken
        if value is not None
    }
