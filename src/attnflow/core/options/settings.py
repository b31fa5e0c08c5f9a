"""The options that decide a run's numbers, and what it stores."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any, Self

from attnflow.core.options.declaring import choice, flags_of, number, option, switch, take
from attnflow.core.options.scores import DEFAULT_SAMPLES, LEAST_SAMPLES, SCORES
from attnflow.core.options.template_options import check_template_options
from attnflow.core.options.weightings import WEIGHTINGS, Weighting
from attnflow.core.text.records import UNSTORABLE, text_fault
from attnflow.core.text.spans import KINDS, NAMED
from attnflow.errors import SettingsError
from attnflow.helpers.checks import (
    as_typed,
    flag,
    name_or_path,
    natural,
    one_of,
    some_of,
    whole_number,
)

DEFAULT_MODEL = "distilbert/distilbert-base-cased"
MEAN_HEAD = -1
CHAINS = (
    "A chain is not one head: chain 3 joins head 3 of every layer. For single heads, use --heads "
    "joint."
)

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
    "explain": {"heads": "mean", "weights": "relevance", "scores": ("relevance", "relevance-flow")},
}
PRESETS["cite"] = PRESETS["explain"] | {"nodes": "spans"}
# The options that identify a model and one of its predictions.
PREDICTION_OPTIONS = (
    *("revision", "base_model", "base_revision", "dtype", "max_tokens", "special_tokens"),
    *("target", "label", "versus", "label_ids", "chat", "generate", "answer"),
    *("start_token", "template_option", "source_lang", "target_lang"),
)


def _heads(name: str, value: Any) -> str | tuple[int, ...]:
    if isinstance(value, str) and value in ("each", "mean", "joint"):
        return value
    parts = value.split(",") if isinstance(value, str) else value
    heads = [natural(part) for part in (parts if isinstance(parts, Iterable) else [parts])]
    if not heads or None in heads:
        raise SettingsError(f"--heads is each, mean, joint or a list such as 0,3,7; not {value!r}.")
    return tuple(sorted({head for head in heads if head is not None}))


def _residual(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise SettingsError(f"--residual is a number from 0 to 1; not {value!r}.")
    return abs(float(value))


def _target(name: str, value: Any) -> str | int:
    position = natural(value)
    names = (*TARGETS, FIELD_TARGET, ANSWER_TARGET, END_TARGET, PREDICTING_TARGET)
    if position is None and not (isinstance(value, str) and value in names):
        raise SettingsError(
            f"--target is one of {', '.join(TARGETS)}, or a position from 0; not {value!r}."
        )
    return str(value) if position is None else position


def _label(name: str, value: Any) -> str:
    """A set of labels is kept as the text of a JSON array."""
    if isinstance(value, list | tuple) and value:
        labels = [_label(name, each) for each in value]
        return labels[0] if len(labels) == 1 else json.dumps(labels, ensure_ascii=False)
    typed = isinstance(value, str) and value and not UNSTORABLE.search(value)
    if not typed and natural(value) is None:
        raise SettingsError(
            f"{flag(name)} is a word, or the name or the number of a class; not {value!r}."
        )
    return str(value)


def _answer(name: str, value: Any) -> str:
    if fault := text_fault(value):
        raise SettingsError(f"--answer is the text that follows the prompt; {fault}.")
    return str(value)


def _language(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise SettingsError(f"{flag(name)} is a code such as de or deu_Latn; not {value!r}.")
    return value.strip()


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(sorted({whole_number(name, each, 0) for each in value}))


def _scores(name: str, value: Any) -> tuple[str, ...]:
    return () if str(value) == "none" else some_of(name, value, list(SCORES))


@dataclass(frozen=True)
class Settings:
    """Checked options. Loading the model fills in the revisions, `base_model`, `max_tokens`, the
    fields that have no help text, and `drop` and `start_token` unless they were given.
    """

    model: str = option(
        DEFAULT_MODEL,
        name_or_path,
        f"A Hugging Face model.  [default: {DEFAULT_MODEL}]",
        metavar="ID|FOLDER",
    )
    revision: str | None = option(None, name_or_path, "A branch, tag or commit of the model.")
    base_model: str | None = option(
        None,
        name_or_path,
        "The base model of a LoRA adapter.  [default: the one that the adapter names]",
        metavar="ID|FOLDER",
    )
    base_revision: str | None = option(None, name_or_path, "The base model's revision.")
    dtype: str = choice("float32", DTYPES, "The model's precision.  [default: float32]")
    max_tokens: int | None = number(
        None,
        "Cut longer text, or fail it if it is a prompt or is explained.  [default: the model's "
        "limit; at most 512, or 2,048 for those; with --nodes spans, only the model's]",
    )
    heads: str | tuple[int, ...] = option(
        "each",
        _heads,
        "A network for each chain of heads with one index, for the heads' mean, for all heads in "
        "parallel, or for some chains.",
        metavar="each|mean|joint|0,3,7",
    )
    direction: str = choice("key-to-query", DIRECTIONS, "Which way the edges point.")
    drop: str | None = choice(
        "none",
        ("none", "special", "first"),
        "Remove these tokens, and renormalise.  [default: a decoder's start token under plain "
        "attention, and otherwise none]",
    )
    residual: float = option(
        0.0, _residual, "Use (1 - R) * attention + R * identity.", type=float, metavar="R"
    )
    target: str | int = option(
        "all",
        _target,
        "The last level's nodes that reach the sink.",
        metavar="|".join([*TARGETS, "N"]),
    )
    weights: str = choice(
        "attention",
        WEIGHTINGS,
        "Attention; that times the prediction's gradient, cut off at 0 or signed; or each edge's "
        "part of the prediction.",
    )
    label: str | None = option(
        None,
        _label,
        "The class, word or answer to explain.  [default: the predicted one]",
        metavar="TEXT",
    )
    # With weights that explain a prediction, the positions that the model predicts from.
    predictor: str | None = option(None, partial(one_of, choices=(*TARGETS, "target")))
    scores: tuple[str, ...] = option(
        (), _scores, f"Numbers for each input token: {', '.join(SCORES)}.", metavar="A,B|none"
    )
    samples: int = number(
        DEFAULT_SAMPLES,
        f"Orders to draw for Shapley values above 12 tokens.  [default: {DEFAULT_SAMPLES}]",
        LEAST_SAMPLES,
    )
    solver: str = choice(
        "closest",
        ("closest", "dinic"),
        "The flow closest to the attention, or the paper's: SciPy's Dinic.",
    )
    store: str = choice(
        "tokens", ("heads", "tokens", "edges"), "The finest detail to keep.  [default: tokens]"
    )
    top_edges: int | None = number(
        None, "Store the K edges with most flow in each layer of each head.", metavar="K"
    )
    special_tokens: bool = switch(
        True,
        "Whether the tokenizer adds its own, such as [CLS] or a start token.  [default: it does]",
    )
    versus: str | None = option(
        None, _label, "What to compare the label with.  [default: all else]", metavar="TEXT"
    )
    chat: bool = switch(False, "Apply the model's chat template, to a text or a list of messages.")
    chat_template: str | None = option(None, name_or_path)  # Its hash.
    generate: int | None = number(None, "Let the model answer greedily, in at most N tokens.")
    answer: str | None = option(None, _answer, "The answer to explain.", metavar="TEXT")
    top_scores: int | None = number(
        None, "Store the K largest scores of each answer token and word.", metavar="K"
    )
    encoder_layers: int | None = option(None, whole_number)  # Only if a decoder runs too.
    start_token: bool | None = switch(
        False,
        "Put a start token before a decoder's text.  [default: if its tokenizer adds none, except "
        "for a chat, a classifier or an embedding model]",
        negated=True,
    )
    template_option: tuple[str, ...] = option(
        (),
        check_template_options,
        "A variable of the chat template, such as enable_thinking=false. Repeat it for several.",
        multiple=True,
        metavar="NAME=VALUE",
    )
    source_lang: str | None = option(
        None, _language, "The language that a multilingual translator reads.", metavar="CODE"
    )
    target_lang: str | None = option(
        None, _language, "The language that the translator writes.", metavar="CODE"
    )
    # The ids that end a generated answer.
    stop_tokens: tuple[int, ...] | None = option(None, _token_ids)
    spans: str | None = option(
        None,
        partial(one_of, choices=(*KINDS, NAMED)),
        "Divide each text into these parts, and give flows and scores for each.",
        metavar="|".join(KINDS),
    )
    nodes: str = choice(
        "tokens", ("tokens", "spans"), "What a network's nodes are. Spans suit long documents."
    )
    label_ids: bool = switch(False, "The labels are token ids, as in published patching data.")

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
        if (settings.pooled or preset == "cite") and not settings.spans:
            settings = replace(settings, spans="sentences")
        default_target = "target" not in PRESETS[preset] | given and settings.keys_first
        if default_target and settings.weighting.explains and settings.residual:
            settings = replace(settings, target=PREDICTING_TARGET)
        settings._check_together()
        return settings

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

    @property
    def keys_first(self) -> bool:
        """Whether a layer's edges run from its keys to its queries."""
        return self.direction == "key-to-query"

    @property
    def drops(self) -> bool:
        """Whether some tokens are left out of the network."""
        return self.drop not in (None, "none")

    @property
    def joint(self) -> bool:
        """Whether the real heads are the parallel edges of one network."""
        return self.heads == "joint"

    @property
    def chained(self) -> bool:
        """Whether each network chains the heads of one index, through all the layers."""
        return self.heads not in ("mean", "joint")

    @property
    def pooled(self) -> bool:
        """Whether the nodes are spans, whose edges are the sums of their tokens' edges."""
        return self.nodes == "spans"

    @property
    def splits_relevance(self) -> bool:
        """Whether each network has the relevance of only one head index."""
        return self.weighting.conserved and self.chained

    @property
    def answers(self) -> bool:
        """Whether each text is a prompt, whose answer is explained."""
        return self.target == ANSWER_TARGET

    @property
    def needs_task_head(self) -> bool:
        """Whether the model's trained head must run."""
        return self.answers or self.weighting.explains

    @property
    def weighting(self) -> Weighting:
        return WEIGHTINGS[self.weights]

    @property
    def signed_score(self) -> str | None:
        """The score that a text is shaded by."""
        return next((name for name in self.scores if SCORES[name].signed), None)

    @property
    def capacity_name(self) -> str:
        """What figures call the capacities, such as "raw attention"."""
        state = "adjusted " if self.residual or self.drops else "raw "
        return ("" if self.weighting.explains else state) + self.weighting.label

    @property
    def model_name(self) -> str:
        """The model's name for a heading, with any dtype other than float32."""
        return self.model if self.dtype == "float32" else f"{self.model} in {self.dtype}"

    def head_ids(self, n_heads: int) -> tuple[int, ...]:
        """The heads whose networks are solved, in a model with `n_heads`."""
        if isinstance(self.heads, str):
            return tuple(range(n_heads)) if self.heads == "each" else (MEAN_HEAD,)
        if self.heads[-1] >= n_heads:
            raise SettingsError(
                f"{self.model} has no head {self.heads[-1]}; choose from 0 to {n_heads - 1}."
            )
        return self.heads

    def head_name(self, head: int) -> str:
        """What to call the network that the SQL views number `head`."""
        if head != MEAN_HEAD:
            return f"chain {head}"
        merged = "the sum of heads" if self.weighting.conserved else "the mean of heads"
        return "the joint network" if self.joint else merged

    def head_label(self, head: int) -> str:
        """A short `head_name`, for a table or an axis."""
        merged = "sum" if self.weighting.conserved and not self.joint else self.heads
        return str(merged if head == MEAN_HEAD else head)

    def differences(self, other: Self) -> list[str]:
        """How these settings differ from others, as 'residual 0.0, not 0.5'."""
        pairs = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return [
            f"{flag(name)} {as_typed(mine)}, not {as_typed(theirs)}"
            for name, mine, theirs in pairs
            if mine != theirs
        ]

    def require_explaining(self, **given: Any) -> None:
        """Refuse options that say what to explain, if nothing is explained."""
        for name, value in given.items():
            if value is not None and not self.weighting.explains:
                raise SettingsError(
                    f"{flag(name)} says what to explain; add --preset explain, or --weights "
                    "gradient."
                )

    def _check_together(self) -> None:
        self._check_scores()
        self._check_explaining()
        self._check_answers()
        self._check_spans()
        if not self.keys_first and self.target != "all":
            raise SettingsError(
                "Query-to-key flow ends at the last layer's keys, where a target means nothing; "
                "use --target all or --direction key-to-query."
            )
        if self.drop == "first" and self.target in ("first", 0):
            raise SettingsError("--drop first removes the target; choose another --target.")
        if self.template_option and not self.chat:
            raise SettingsError("--template-option is for the chat template; add --chat.")
        if self.joint and self.solver != "closest":
            raise SettingsError(
                "Only the closest flow says how parallel heads share an edge; leave out --solver, "
                "or use --heads mean."
            )
        if self.top_edges is not None and self.store != "edges":
            raise SettingsError(
                "--top-edges stores edges; leave out --store, or use --store edges."
            )

    def _check_explaining(self) -> None:
        self.require_explaining(label=self.label, versus=self.versus)
        if self.label is not None and self.label == self.versus:
            raise SettingsError(f"--label and --versus are both {self.label!r}; change either.")
        if self.weighting.conserved and self.residual:
            raise SettingsError("Relevance has the residual's true share; leave out --residual.")
        if self.weighting.conserved and not self.keys_first:
            raise SettingsError(
                "Relevance flows from the input to the prediction; use --direction key-to-query."
            )

    def _check_answers(self) -> None:
        if self.generate and self.answer:
            raise SettingsError("Give --generate, or --answer, but not both.")
        if (self.generate or self.answer) and not self.answers:
            raise SettingsError("With an answer, the answer is the target; give no other target.")
        if self.answers and (self.label or self.versus):
            raise SettingsError("The answer is what is explained; leave out --label and --versus.")
        if self.answers and not self.keys_first:
            raise SettingsError("Flow runs from a prompt to its answer; use key-to-query.")
        if self.target_lang and not self.answers:
            raise SettingsError("--target-lang needs an answer; give one, or --generate N.")
        if self.top_scores and not (self.answers and self.scores):
            raise SettingsError(
                "--top-scores is for an answer's scores; give --generate or an answer, and a "
                "preset with scores, such as explain."
            )

    def _check_spans(self) -> None:
        if self.spans == "messages" and not self.chat:
            raise SettingsError("--spans messages divides a conversation; add --chat.")
        if not self.pooled:
            return
        if self.weights not in ("attention", "relevance"):
            raise SettingsError(
                "--nodes spans takes --weights attention or relevance. To read other scores by "
                "span, give only --spans."
            )
        if self.encoder_layers:
            raise SettingsError(
                "An encoder-decoder has no network of spans; use --preset explain with --spans."
            )
        if self.top_scores:
            raise SettingsError("--top-scores is for tokens and words; leave it out with spans.")
        if corrected := [name for name in self.scores if SCORES[name].needs_decoder]:
            raise SettingsError(
                f"The score {corrected[0]} corrects for a token's position; use --nodes tokens."
            )

    def _check_scores(self) -> None:
        for score in self.scores:
            if SCORES[score].needs_keys_first and not self.keys_first:
                raise SettingsError(
                    f"The score {score} follows information from the input, which query-to-key "
                    "edges do not; use --direction key-to-query, or other --scores."
                )
            if (needed := SCORES[score].weights or self.weights) != self.weights:
                raise SettingsError(
                    f"The score {score} needs --weights {needed}; use that, or other --scores."
                )
            if SCORES[score].needs_closest_flow and self.solver != "closest":
                raise SettingsError(
                    f"The score {score} is defined on the closest flow; leave out --solver, or "
                    "choose other --scores."
                )
        if self.samples != DEFAULT_SAMPLES and "shapley" not in self.scores:
            raise SettingsError("--samples is for Shapley values; add --scores shapley.")
