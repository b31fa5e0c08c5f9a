"""The options that decide a run's numbers, and what it stores."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, Self, TypedDict

from attnflow.errors import SettingsError

DEFAULT_MODEL = "distilbert/distilbert-base-cased"
MEAN_HEAD = -1

DIRECTIONS = ("key-to-query", "query-to-key")
DROPS = ("none", "special", "first")
TARGETS = ("all", "first", "last", "mask")
FIELD_TARGET = "field"  # Each sentence brings its own; --target-field implies it.
STORES = ("heads", "tokens", "edges")
PRESETS: dict[str, dict[str, Any]] = {
    "heads": {},
    "paper": {"direction": "query-to-key"},
}


class Options(TypedDict, total=False):
    """The keywords of `analyze`, `run` and `submit`; docs/options.md explains each."""

    revision: str | None
    max_tokens: int | None
    preset: str | None
    heads: str | int | Iterable[int] | None
    direction: str | None
    drop: str | None
    residual: float | None
    target: str | int | None


@dataclass(frozen=True)
class Settings:
    """Checked options. `revision` and `max_tokens` are None until the model is known."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    max_tokens: int | None = None
    heads: str | tuple[int, ...] = "each"
    direction: str = "key-to-query"
    drop: str = "none"
    residual: float = 0.0
    target: str | int = "all"
    weights: str = "attention"
    store: str = "tokens"
    top_edges: int | None = None

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Options that are None take the preset's value, or the default."""
        given = {name: value for name, value in options.items() if value is not None}
        preset = one_of("preset", given.pop("preset", "heads"), PRESETS)
        if unknown := sorted(given.keys() - _PARSERS.keys()):
            known = ", ".join(["preset", *_PARSERS])
            raise SettingsError(f"There is no option {unknown[0]!r}; the options are {known}.")
        implied = {"store": "edges"} if "top_edges" in given else {}
        chosen = PRESETS[preset] | implied | given
        settings = cls(**{name: _PARSERS[name](value) for name, value in chosen.items()})
        settings._check_together()
        return settings

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def keys_first(self) -> bool:
        """Whether a layer's edges run from its keys to its queries."""
        return self.direction == "key-to-query"

    def head_ids(self, n_heads: int) -> tuple[int, ...]:
        """The heads whose networks are solved, in a model with `n_heads`."""
        if isinstance(self.heads, str):
            return tuple(range(n_heads)) if self.heads == "each" else (MEAN_HEAD,)
        if self.heads[-1] >= n_heads:
            raise SettingsError(
                f"{self.model} has no head {self.heads[-1]}; choose from 0 to {n_heads - 1}."
            )
        return self.heads

    def differences(self, other: Self) -> list[str]:
        """How these settings differ from others, as 'residual 0.0, not 0.5'."""
        pairs = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return [
            f"{flag(name)} {mine}, not {theirs}" for name, mine, theirs in pairs if mine != theirs
        ]

    def _check_together(self) -> None:
        if not self.keys_first and self.target != "all":
            raise SettingsError(
                "Query-to-key flow ends at the last layer's keys, where a target means nothing; "
                "use --target all or --direction key-to-query."
            )
        if self.drop == "first" and self.target in ("first", 0):
            raise SettingsError("--drop first removes the target; choose another --target.")
        if self.top_edges is not None and self.store != "edges":
            raise SettingsError(
                "--top-edges stores edges; leave out --store, or use --store edges."
            )


def head_name(head: int) -> str:
    return "the mean of heads" if head == MEAN_HEAD else f"head {head}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingsError(f"{flag(name)} is one of {', '.join(choices)}; not {value!r}.")
    return value


def whole_number(name: str, value: Any, least: int = 1) -> int:
    number = _natural(value)
    if number is None or number < least:
        raise SettingsError(f"{flag(name)} is a whole number from {least}; not {value!r}.")
    return number


def _natural(value: Any) -> int | None:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 19:
        return int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**63:
        return int(value)
    return None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | PathLike) or not fspath(value):
        shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
        raise SettingsError(f"{flag(name)} is a name or a path; not {shown}.")
    return str(fspath(value))


def _heads(value: Any) -> str | tuple[int, ...]:
    if isinstance(value, str) and value in ("each", "mean"):
        return value
    parts = value.split(",") if isinstance(value, str) else value
    heads = [_natural(part) for part in (parts if isinstance(parts, Iterable) else [parts])]
    if not heads or None in heads:
        raise SettingsError(f"--heads is each, mean or a list such as 0,3,7; not {value!r}.")
    return tuple(sorted({head for head in heads if head is not None}))


def _residual(value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise SettingsError(f"--residual is a number from 0 to 1; not {value!r}.")
    return abs(float(value))


def _target(value: Any) -> str | int:
    position = _natural(value)
    if position is None and not (isinstance(value, str) and value in (*TARGETS, FIELD_TARGET)):
        raise SettingsError(
            f"--target is one of {', '.join(TARGETS)}, or a position from 0; not {value!r}."
        )
    return str(value) if position is None else position


_PARSERS: Mapping[str, Any] = {
    "model": lambda value: _text("model", value),
    "revision": lambda value: _text("revision", value),
    "max_tokens": lambda value: whole_number("max_tokens", value),
    "heads": _heads,
    "direction": lambda value: one_of("direction", value, DIRECTIONS),
    "drop": lambda value: one_of("drop", value, DROPS),
    "residual": _residual,
    "target": _target,
    "weights": lambda value: one_of("weights", value, ("attention",)),
    "store": lambda value: one_of("store", value, STORES),
    "top_edges": lambda value: whole_number("top_edges", value),
}
