"""The variables that a user sets for a chat template.

Settings keep them as sorted `NAME=JSON` strings, so that equal options are equal however typed.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from attnflow.errors import SettingsError

# These are arguments of `apply_chat_template` itself, which attnflow has to set.
_RESERVED = {
    *("conversation", "messages", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "return_assistant_tokens_mask"),
}
_PYTHON_WORDS = {"true": True, "false": False, "none": None}


def check_template_options(_: str, given: Any) -> tuple[str, ...]:
    """From a mapping, or from `NAME=VALUE` strings. A value that is not JSON is text.

    >>> check_template_options("", ["thinking=False", "effort=low"])
    ('effort="low"', 'thinking=false')
    """
    if not isinstance(given, Mapping):
        several = isinstance(given, Iterable) and not isinstance(given, str)
        given = dict(map(_split, given if several else [given]))
    for name in given:
        if not str(name).isidentifier() or name in _RESERVED:
            raise SettingsError(f"--template-option cannot set {name!r}; name a template variable.")
    try:
        return tuple(sorted(f"{name}={json.dumps(value)}" for name, value in given.items()))
    except (TypeError, ValueError) as error:
        raise SettingsError(f"A --template-option must be JSON or text: {error}.") from None


def template_variables(options: Iterable[str]) -> dict[str, Any]:
    return dict(map(_split, options))


def _split(typed: Any) -> tuple[str, Any]:
    name, equals, value = str(typed).partition("=")
    if not equals:
        raise SettingsError(f"--template-option is NAME=VALUE; not {typed!r}.")
    try:
        return name.strip(), json.loads(value)
    except (ValueError, RecursionError):
        return name.strip(), _PYTHON_WORDS.get(value.strip().lower(), value)
