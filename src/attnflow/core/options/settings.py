"""A run's settings: the user's options, checked together, and what its model adds to them."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

from attnflow.core.images.families import GIVEN, PATCHES, PROMPTS
from attnflow.core.options.declaring import flags_of, option, take
from attnflow.core.options.options import Options
from attnflow.core.options.presets import PRESETS
from attnflow.core.options.rules import check_together
from attnflow.core.options.values import (
    ANSWER_TARGET,
    MEAN_HEAD,
    PREDICTING_TARGET,
    TARGETS,
    check_token_ids,
)
from attnflow.errors import SettingsError
from attnflow.helpers.checks import as_typed, flag, name_or_path, one_of, switch_flag, whole_number


@dataclass(frozen=True)
class Settings(Options):
    """Loading the model fills in the fields below. It also settles the options that were left to
    it: the revisions, `base_model`, `max_tokens`, `drop`, `start_token` and a placeholder `target`.
    """

    # With weights that explain a prediction, the positions that the model predicts from.
    predictor: str | None = option(None, partial(one_of, choices=(*TARGETS, "target")))
    chat_template: str | None = option(None, name_or_path)  # Its hash.
    encoder_layers: int | None = option(None, whole_number)  # Only if a decoder runs too.
    # The ids that end a generated answer.
    stop_tokens: tuple[int, ...] | None = option(None, check_token_ids)
    # What the spans of the --context-field have as their `field`. Reading a corpus fills it in.
    context_field: str | None = option(None, lambda _, value: str(value))
    # How the model reads the records' images, if they have any. See `core/images/families.py`.
    images: str | None = option(None, partial(one_of, choices=(GIVEN, PATCHES, PROMPTS)))

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Options that are None take the preset's value, or the default."""
        given = {name: value for name, value in options.items() if value is not None}
        preset = one_of("preset", given.pop("preset", "heads"), PRESETS)
        implied = {"store": "edges"} if "top_edges" in given else {}
        if given.keys() & {"generate", "answer"}:
            given.setdefault("target", ANSWER_TARGET)
        by_model: dict[str, Any] = {"drop": None, "start_token": None}
        settings = cls(**by_model | take(cls, chosen := PRESETS[preset] | implied | given))
        if chosen:
            known = ", ".join(["preset", *flags_of(cls)])
            raise SettingsError(f"There is no option {min(chosen)!r}; the options are {known}.")
        if (settings.nodes == "spans" or preset == "cite") and not settings.spans:
            settings = replace(settings, spans="sentences")
        default_target = "target" not in PRESETS[preset] | given and settings.keys_first
        if default_target and settings.weighting.explains and settings.residual:
            settings = replace(settings, target=PREDICTING_TARGET)
        check_together(settings)
        return settings

    @property
    def of_patches(self) -> bool:
        """Whether the tokens are the patches of an image."""
        return self.images == PATCHES

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def with_options(self, **options: Any) -> Self:
        """A changed copy, checked again."""
        return self.from_options(**self.to_dict() | options)

    def predicting_from(self, predictor: str) -> Self:
        """Resolve `PREDICTING_TARGET`, for a model that predicts from `predictor`."""
        if self.target != PREDICTING_TARGET:
            return self
        return self.with_options(target="last" if predictor == "last" else "all")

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
        """What these have and the others do not, as '--residual 0.0, not 0.5' or '--chat'."""
        found = []
        for name, mine in self.to_dict().items():
            if mine == (theirs := getattr(other, name)):
                continue
            if isinstance(mine, bool):  # A switch takes no value, and may have no opposite.
                has_opposite = flags_of(self)[name]["negated"]
                found.append(
                    switch_flag(name, mine) if mine or has_opposite else f"no {flag(name)}"
                )
            else:
                found.append(f"{flag(name)} {as_typed(mine)}, not {as_typed(theirs)}")
        return found
