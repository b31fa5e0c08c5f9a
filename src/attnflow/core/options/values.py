"""The values that single options take, and the checks that bring a typed value into one form."""

import json
from collections.abc import Iterable
from numbers import Real
from typing import Any

from attnflow.core.options.scores import SCORES
from attnflow.core.text.records import UNSTORABLE, text_fault
from attnflow.errors import SettingsError
from attnflow.helpers.checks import flag, natural, some_of, whole_number

DEFAULT_MODEL = "distilbert/distilbert-base-cased"
MEAN_HEAD = -1

# Each dtype that a model may run in, with its machine epsilon.
DTYPES = {"float32": 2.0**-23, "bfloat16": 2.0**-7, "float16": 2.0**-10}
DIRECTIONS = ("key-to-query", "query-to-key")
TARGETS = ("all", "first", "last", "mask")
FIELD_TARGET = "field"  # Each sentence brings its own; --target-field implies it.
ANSWER_TARGET = "answer"  # The positions that predict an answer's tokens; an answer implies it.
END_TARGET = "end"  # A placeholder: becomes `last` for a decoder, and `first` otherwise.
# The default target with gradient weights and a residual. A placeholder: it becomes `last` if the
# model predicts from there, and `all` otherwise. Under `all`, a decoder's earlier positions would
# send their residuals straight to the sink, and drown the flow that explains the prediction.
PREDICTING_TARGET = "predicting"


def check_heads(name: str, value: Any) -> str | tuple[int, ...]:
    if isinstance(value, str) and value in ("each", "mean", "joint"):
        return value
    parts = value.split(",") if isinstance(value, str) else value
    heads = [natural(part) for part in (parts if isinstance(parts, Iterable) else [parts])]
    if not heads or None in heads:
        raise SettingsError(f"--heads is each, mean, joint or a list such as 0,3,7; not {value!r}.")
    return tuple(sorted({head for head in heads if head is not None}))


def check_residual(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise SettingsError(f"--residual is a number from 0 to 1; not {value!r}.")
    return abs(float(value))


def check_target(name: str, value: Any) -> str | int:
    position = natural(value)
    names = (*TARGETS, FIELD_TARGET, ANSWER_TARGET, END_TARGET, PREDICTING_TARGET)
    if position is None and not (isinstance(value, str) and value in names):
        raise SettingsError(
            f"--target is one of {', '.join(TARGETS)}, or a position from 0; not {value!r}."
        )
    return str(value) if position is None else position


def check_label(name: str, value: Any) -> str:
    """A set of labels is kept as the text of a JSON array."""
    if isinstance(value, list | tuple) and value:
        labels = [check_label(name, each) for each in value]
        return labels[0] if len(labels) == 1 else json.dumps(labels, ensure_ascii=False)
    typed = isinstance(value, str) and value and not UNSTORABLE.search(value)
    if not typed and natural(value) is None:
        raise SettingsError(
            f"{flag(name)} is a word, or the name or the number of a class; not {value!r}."
        )
    return str(value)


def check_answer(name: str, value: Any) -> str:
    if fault := text_fault(value):
        raise SettingsError(f"--answer is the text that follows the prompt; {fault}.")
    return str(value)


def check_language(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise SettingsError(f"{flag(name)} is a code such as de or deu_Latn; not {value!r}.")
    return value.strip()


def check_token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(sorted({whole_number(name, each, 0) for each in value}))


def check_scores(name: str, value: Any) -> tuple[str, ...]:
    return () if str(value) == "none" else some_of(name, value, list(SCORES))
