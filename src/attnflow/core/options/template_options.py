"""The variables that a user sets for a chat template, or for an image processor.

Settings keep them as sorted `NAME=JSON` strings, so that equal options are equal however typed.
"""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from attnflow.errors import SettingsError
from attnflow.helpers.checks import flag

# These are arguments of `apply_chat_template` itself, which attnflow has to set.
_RESERVED = {
    *("conversation", "messages", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "return_assistant_tokens_mask"),
}
_PYTHON_WORDS = {"true": True, "false": False, "none": None}


def check_template_options(option: str, given: Any) -> tuple[str, ...]:
    """From a mapping, or from `NAME=VALUE` strings. A value that is not JSON is text.

    >>> check_template_options("template_option", ["thinking=False", "effort=low"])
    ('effort="low"', 'thinking=false')
    """
    if not isinstance(given, Mapping):
        several = isinstance(given, Iterable) and not isinstance(given, str)
        given = dict(map(partial(_split, option), given if several else [given]))
    for name in given:
        if not str(name).isidentifier() or name in _RESERVED:
            raise SettingsError(f"{flag(option)} cannot set {name!r}; name one of its variables.")
    try:
        return tuple(sorted(f"{name}={json.dumps(value)}" for name, value in given.items()))
    except (TypeError, ValueError) as error:
        raise SettingsError(f"A {flag(option)} must be JSON or text: {error}.") from None


def template_variables(options: Iterable[str]) -> dict[str, Any]:
    return dict(map(partial(_split, "option"), options))


def _split(option: str, typed: Any) -> tuple[str, Any]:
    name, equals, value = str(typed).partition("=")
    if not equals:
        raise SettingsError(f"{flag(option)} is NAME=VALUE; not {typed!r}.")
    try:
        return name.strip(), json.loads(value)
    except (ValueError, RecursionError):
        return name.strip(), _PYTHON_WORDS.get(value.strip().lower(), value)
