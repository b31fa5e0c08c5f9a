"""Checking one option's value, with an error that names its flag."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from os import PathLike, fspath
from typing import Any

from attnflow.errors import SettingsError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def switch_flag(name: str, is_on: bool) -> str:
    return flag(name if is_on else f"no_{name}")


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingsError(f"{flag(name)} is one of {', '.join(choices)}; not {value!r}.")
    return value


def whole_number(name: str, value: Any, least: int = 1) -> int:
    number = natural(value)
    if number is None or number < least:
        raise SettingsError(f"{flag(name)} is a whole number from {least}; not {value!r}.")
    return number


def natural(value: Any) -> int | None:
    """A non-negative integer, given as a number or as digits; otherwise None."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 19:
        return int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**63:
        return int(value)
    return None


def name_or_path(name: str, value: Any) -> str:
    if not isinstance(value, str | PathLike) or not fspath(value):
        shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
        raise SettingsError(f"{flag(name)} is a name or a path; not {shown}.")
    return str(fspath(value))


def some_of(name: str, value: Any, choices: Sequence[str]) -> tuple[str, ...]:
    """Like `several_of`, but sorted in the order of `choices`."""
    return tuple(sorted(several_of(name, value, choices), key=choices.index))


def several_of(name: str, value: Any, choices: Sequence[str]) -> tuple[str, ...]:
    """Distinct `choices`, from a list or a comma-separated string, in the order given."""
    parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    listed = parts if isinstance(parts, Iterable) else [parts]
    return tuple(dict.fromkeys(one_of(name, part, choices) for part in listed))


def as_typed(value: object) -> str:
    """An option's value, as on a command line.

    >>> as_typed((0, 3)), as_typed(None), as_typed(0.0)
    ('0,3', 'none', '0.0')
    """
    parts = value if isinstance(value, tuple) else () if value is None else (value,)
    return ",".join(map(str, parts)) if parts else "none"
