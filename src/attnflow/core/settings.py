"""The options that decide a run's numbers, and what it stores."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, Self, TypedDict

from attnflow.errors import SettingsError
from attnflow.helpers.checks import flag, name_or_path, natural, one_of, some_of, whole_number

DEFAULT_MODEL = "distilbert/distilbert-base-cased"
MEAN_HEAD = -1

DIRECTIONS = ("key-to-query", "query-to-key")
DROPS = ("none", "special", "first")
TARGETS = ("all", "first", "last", "mask")
FIELD_TARGET = "field"  # Each sentence brings its own; --target-field implies it.
END_TARGET = "end"  # Until the model is known: then `last` in a decoder, and `first` otherwise.
WEIGHTS = ("attention", "gradient", "signed")
SOLVERS = ("closest", "dinic")
CORRECTED_SCORES = ("pair-flow-corrected", "rollout-corrected")
PAIR_SCORES = ("pair-flow", "rollout", *CORRECTED_SCORES)
# The weights that each of these needs.
GRADIENT_SCORES = {
    "gradient-flow": "gradient",
    "gradient-rollout": "gradient",
    "net-flow": "signed",
    "net-attention": "signed",
}
SCORES = ("shapley", "leave-one-out", "solo", *PAIR_SCORES, *GRADIENT_SCORES)
DEFAULT_SAMPLES = 200
LEAST_SAMPLES = 10
STORES = ("heads", "tokens", "edges")
PRESETS: dict[str, dict[str, Any]] = {
    "heads": {},
    "paper": {"direction": "query-to-key"},
    "abnar": {
        "heads": "mean",
        "residual": 0.5,
        "target": END_TARGET,
        "scores": ("pair-flow", "rollout"),
    },
    "gradient": {"heads": "mean", "weights": "gradient", "scores": ("gradient-flow",)},
    "signed": {
        "heads": "mean",
        "weights": "signed",
        "residual": 0.5,
        "scores": ("net-flow", "net-attention"),
    },
}


class Options(TypedDict, total=False):
    """The keywords of `analyze`, `run` and `submit`; docs/commands.md explains each."""

    revision: str | None
    max_tokens: int | None
    preset: str | None
    heads: str | int | Iterable[int] | None
    direction: str | None
    drop: str | None
    residual: float | None
    target: str | int | None
    weights: str | None
    label: str | int | None
    scores: str | Iterable[str] | None
    samples: int | None
    solver: str | None


@dataclass(frozen=True)
class Settings:
    """Checked options. The model settles `revision`, `max_tokens` and `predictor`."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    max_tokens: int | None = None
    heads: str | tuple[int, ...] = "each"
    direction: str = "key-to-query"
    drop: str = "none"
    residual: float = 0.0
    target: str | int = "all"
    weights: str = "attention"
    label: str | None = None
    # With gradient weights, the positions that the model predicts from. No option: the model
    # decides it.
    predictor: str | None = None
    scores: tuple[str, ...] = ()
    samples: int = DEFAULT_SAMPLES
    solver: str = "closest"
    store: str = "tokens"
    top_edges: int | None = None

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Options that are None take the preset's value, or the default."""
        given = {name: value for name, value in options.items() if value is not None}
        preset = one_of("preset", given.pop("preset", "heads"), PRESETS)
        if unknown := sorted(given.keys() - _PARSERS.keys()):
            known = ", ".join(name for name in ("preset", *_PARSERS) if name != "predictor")
            raise SettingsError(f"There is no option {unknown[0]!r}; the options are {known}.")
        implied = {"store": "edges"} if "top_edges" in given else {}
        chosen = PRESETS[preset] | implied | given
        settings = cls(**{name: _PARSERS[name](value) for name, value in chosen.items()})
        settings._check_together()
        return settings

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def with_options(self, **options: Any) -> Self:
        """A changed copy, checked again."""
        return self.from_options(**self.to_dict() | options)

    @property
    def keys_first(self) -> bool:
        """Whether a layer's edges run from its keys to its queries."""
        return self.direction == "key-to-query"

    @property
    def capacity_name(self) -> str:
        """What to call the capacities, beside the flow."""
        if self.weights != "attention":
            return "gradient weight" if self.weights == "gradient" else "positive weight"
        return "adjusted attention" if self.residual or self.drop != "none" else "raw attention"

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
        self._check_scores()
        if self.label is not None and self.weights == "attention":
            raise SettingsError("--label names the class to explain; add --weights gradient.")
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

    def _check_scores(self) -> None:
        for score in self.scores:
            if score in PAIR_SCORES and not self.keys_first:
                raise SettingsError(
                    f"The score {score} follows information from the input, which query-to-key "
                    "edges do not; use --direction key-to-query, or other --scores."
                )
            if (needed := GRADIENT_SCORES.get(score, self.weights)) != self.weights:
                raise SettingsError(
                    f"The score {score} needs --weights {needed}; use that, or other --scores."
                )
            if score in ("gradient-flow", "net-flow") and self.solver != "closest":
                raise SettingsError(
                    f"The score {score} is defined on the closest flow; leave out --solver, or "
                    "choose other --scores."
                )
        if self.samples != DEFAULT_SAMPLES and "shapley" not in self.scores:
            raise SettingsError("--samples is for Shapley values; add --scores shapley.")


def head_name(head: int) -> str:
    return "the mean of heads" if head == MEAN_HEAD else f"head {head}"


def _heads(value: Any) -> str | tuple[int, ...]:
    if isinstance(value, str) and value in ("each", "mean"):
        return value
    parts = value.split(",") if isinstance(value, str) else value
    heads = [natural(part) for part in (parts if isinstance(parts, Iterable) else [parts])]
    if not heads or None in heads:
        raise SettingsError(f"--heads is each, mean or a list such as 0,3,7; not {value!r}.")
    return tuple(sorted({head for head in heads if head is not None}))


def _residual(value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise SettingsError(f"--residual is a number from 0 to 1; not {value!r}.")
    return abs(float(value))


def _target(value: Any) -> str | int:
    position = natural(value)
    names = (*TARGETS, FIELD_TARGET, END_TARGET)
    if position is None and not (isinstance(value, str) and value in names):
        raise SettingsError(
            f"--target is one of {', '.join(TARGETS)}, or a position from 0; not {value!r}."
        )
    return str(value) if position is None else position


def _label(value: Any) -> str:
    if not (isinstance(value, str) and value) and natural(value) is None:
        raise SettingsError(f"--label is the name or the number of a class; not {value!r}.")
    return str(value)


_PARSERS: Mapping[str, Any] = {
    "model": lambda value: name_or_path("model", value),
    "revision": lambda value: name_or_path("revision", value),
    "max_tokens": lambda value: whole_number("max_tokens", value),
    "heads": _heads,
    "direction": lambda value: one_of("direction", value, DIRECTIONS),
    "drop": lambda value: one_of("drop", value, DROPS),
    "residual": _residual,
    "target": _target,
    "weights": lambda value: one_of("weights", value, WEIGHTS),
    "label": _label,
    "predictor": lambda value: one_of("predictor", value, (*TARGETS, "target")),
    "scores": lambda value: () if str(value) == "none" else some_of("scores", value, SCORES),
    "samples": lambda value: whole_number("samples", value, LEAST_SAMPLES),
    "solver": lambda value: one_of("solver", value, SOLVERS),
    "store": lambda value: one_of("store", value, STORES),
    "top_edges": lambda value: whole_number("top_edges", value),
}
