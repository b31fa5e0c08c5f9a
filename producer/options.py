"""The options that say how a corpus is read."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from attnflow.errors import SettingsError
from attnflow.helpers.checks import flag, one_of, whole_number

log = logging.getLogger(__name__)

FORMATS = ("text", "csv", "tsv", "jsonl", "json", "parquet", "xlsx", "conllu")
QUOTINGS = ("csv", "none")
PLAIN_TEXT_FIELDS = ("text", "sentence")


class ReadingOptions(TypedDict, total=False):
    """docs/corpora.md explains each."""

    format: str | None
    text_field: str | Iterable[str] | None
    pair_field: str | None
    id_field: str | None
    target_field: str | None
    encoding: str | None
    delimiter: str | None
    quoting: str | None
    header: bool | None
    sheet: str | None
    limit: int | None
    sample: int | None
    seed: int | None


@dataclass
class Reading:
    format: str | None = None
    text_field: tuple[str, ...] = ()
    pair_field: str | None = None
    id_field: str | None = None
    target_field: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    header: bool = True
    sheet: str | None = None
    limit: int | None = None
    sample: int | None = None
    seed: int = 0
    _warned: set[str] = field(default_factory=set, init=False)

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """Check the reading options among others, and remove them."""
        taken = {name: options.pop(name, None) for name in ReadingOptions.__annotations__}
        given = {name: value for name, value in taken.items() if value is not None}
        if "seed" in given and "sample" not in given:
            raise SettingsError("--seed chooses a sample; give --sample N too.")
        return cls(**{name: _check(name, value) for name, value in given.items()})

    @property
    def text_names(self) -> set[str]:
        """What a text column may be called, in lower case."""
        return {name.strip().casefold() for name in self.text_field or PLAIN_TEXT_FIELDS}

    def warn(self, message: str) -> None:
        """Once, though a file is read twice."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _check(name: str, value: Any) -> Any:
    match name:
        case "format":
            return one_of(name, value, FORMATS)
        case "quoting":
            return one_of(name, value, QUOTINGS)
        case "limit" | "sample" | "seed":
            return whole_number(name, value, least=0 if name == "seed" else 1)
        case "header":
            return bool(value)
        case "text_field":
            names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            return tuple(dict.fromkeys(map(str, names)))
        case "delimiter":
            value = {"tab": "\t", "\\t": "\t"}.get(value, value)
            if not isinstance(value, str) or len(value) != 1 or value in '"\r\n':
                raise SettingsError(f"--delimiter is one character, or tab; not {value!r}.")
        case "encoding":
            try:
                b"\0\0\0\0".decode(value)
            except (LookupError, ValueError, TypeError) as error:
                raise SettingsError(
                    f"{flag(name)} is a name such as utf-8 or cp1252; not {value!r}."
                ) from error
    return str(value)
